"""What follows from the settings alone: whether they are valid, where tiles lie, what they cost. No torch."""

from collections.abc import Iterator, Sequence
from itertools import groupby, product
from math import ceil, log2, prod
from numbers import Integral, Real
from sys import maxsize
from typing import Any

BACKENDS = ("auto", "reference", "torch", "triton", "vsa")
SELECTORS = ("mean", "minmax", "recent", "oracle")
TRITON_STEP = 64  # the keys that the forward kernel takes at a time


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _show(shape: object) -> str:
    """Write a shape as it is typed on the command line."""
    if isinstance(shape, Sequence) and not isinstance(shape, str):
        return f"[{','.join(map(repr, shape))}]"
    return repr(shape)


def check_shape(name: str, shape: object, *, example: str) -> None:
    if not (isinstance(shape, Sequence) and len(shape) == 3 and all(map(is_count, shape))):
        raise ValueError(
            f"{name}={_show(shape)} is not three positive integers.\n"
            f"Give its depth, rows and columns, such as {example}."
        )


def check_tokens(tokens: int, grid: Sequence[int], teacher_forcing: bool) -> None:
    expected = (2 if teacher_forcing else 1) * prod(grid)
    if tokens != expected:
        holder = f"teacher forcing on grid={list(grid)}" if teacher_forcing else f"grid={list(grid)}"
        raise ValueError(
            f"The input has {tokens} tokens but {holder} has {expected}.\n"
            "Pass the grid that the tokens lie on."
        )


def check_grid(grid: Sequence[int], prefix: int = 0) -> None:
    check_shape("grid", grid, example="[16,22,40]")
    if prefix != 0 and not is_count(prefix):
        raise ValueError(
            f"prefix={prefix!r} is no number of tokens.\nCount those before the grid, such as 1 for a CLS."
        )


def check_backend_name(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"ltm.backend={name} is not a back end.\nUse one of {', '.join(BACKENDS)}.")


def check_selector(select: object) -> None:
    parts = select.replace(":", ".", 1).split(".") if isinstance(select, str) else []
    is_path = len(parts) > 1 and all(part.isidentifier() for part in parts)
    if not (callable(select) or select in SELECTORS or is_path):
        raise ValueError(
            f"ltm.select={select} is not a selector.\n"
            f"Use one of {', '.join(SELECTORS)}, or the import path of a function, such as mine.cosine."
        )


def check_settings(
    *,
    tile: Sequence[int],
    topk: int,
    chunk: int | None = None,
    teacher_forcing: bool = False,
    backend: str = "auto",
    select: object = "mean",
) -> None:
    """Raise a ValueError that names the fix if these settings cannot work on any grid."""
    check_shape("ltm.tile", tile, example="[1,8,8]")
    check_backend_name(backend)
    check_selector(select)
    if not is_count(topk):
        raise ValueError(
            f"ltm.topk={topk!r} is not a positive integer.\nEach query tile must keep at least 1 key tile."
        )
    if chunk is None:
        if teacher_forcing:
            raise ValueError("Teacher forcing needs a chunk.\nGive the frames in one, such as chunk=1.")
        return
    if not is_count(chunk):
        raise ValueError(f"chunk={chunk!r} is not a positive integer.\nGive the number of frames in a chunk.")
    if chunk % tile[0]:
        depths = " or ".join(str(depth) for depth in range(1, min(chunk, tile[0]) + 1) if chunk % depth == 0)
        raise ValueError(
            f"ltm.tile={_show(tile)} is {tile[0]} frames deep but chunk={chunk}, "
            "so a tile would see the future.\n"
            f"Use a chunk that is a multiple of {tile[0]}, or a tile of depth {depths}."
        )


def check_causal(tile: Any, topk: int, sink: bool, backend: str, **grid_options: object) -> int:
    """`check_settings` for a sequence. It returns the tokens in a tile."""
    if given := [name for name, value in grid_options.items() if value is not None]:
        raise ValueError(f"Attention over a sequence takes no {' or '.join(given)}.\nThat is for a grid.")
    if not is_count(tile):
        raise ValueError(
            f"ltm.tile={_show(tile)} is not a positive integer.\n"
            "Give the tokens in a tile of the sequence, such as 64, or give a grid."
        )
    check_settings(tile=(1, 1, tile), topk=topk, backend=backend)
    if backend not in ("auto", "torch"):
        raise ValueError(f"ltm.backend={backend} takes only grids.\nUse ltm.backend=auto for a sequence.")
    if sink and topk < 2:
        raise ValueError(
            "ltm.topk=1 cannot hold a query's own tile and the first.\nRaise it, or set sink=False."
        )
    return int(tile)


def tile_boxes(grid: Sequence[int], tile: Sequence[int]) -> list[tuple[range, ...]]:
    """The frames, rows and columns that each tile covers, in the order of tile numbers."""
    check_grid(grid)
    check_shape("ltm.tile", tile, example="[1,8,8]")
    spans = [
        [range(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(grid, tile, strict=True)
    ]
    return list(product(*spans))


def topk_for(keep: float, grid: Sequence[int], tile: Sequence[int]) -> int:
    """The number of tiles that is nearest to this fraction of them, and at least 1."""
    if isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < keep <= 1:
        raise ValueError(
            f"keep={keep!r} is not a fraction of the tiles.\nGive one above 0 and up to 1, such as 0.25."
        )
    return max(round(keep * len(tile_boxes(grid, tile))), 1)


def _chunk_costs(
    grid: Sequence[int],
    tile: Sequence[int],
    topk: int,
    chunk: int | None = None,
    teacher_forcing: bool = False,
) -> Iterator[tuple[int, int, float]]:
    """For each chunk: its query tiles, the key tiles that each keeps, and the pairs of tokens attended.

    The functions below take these arguments of `ltm_attention` by name, as their `layout`.
    """
    check_settings(tile=tile, topk=topk, chunk=chunk, teacher_forcing=teacher_forcing)
    copies = 2 if teacher_forcing else 1  # a noisy chunk has as much to choose from as its clean twin
    allowed_tiles = allowed_tokens = 0
    for _, boxes in groupby(tile_boxes(grid, tile), lambda box: box[0].start // chunk if chunk else 0):
        sizes = [prod(map(len, box)) for box in boxes]
        allowed_tiles += len(sizes)
        allowed_tokens += sum(sizes)
        kept = min(topk, allowed_tiles)
        yield copies * len(sizes), kept, copies * sum(sizes) * kept * allowed_tokens / allowed_tiles


def attended_pairs(**layout: Any) -> int:
    """The (query, key) pairs of real tokens that one head attends in one sample, global keys aside.

    With partial tiles the count depends on the choice; this is its mean over all choices.
    """
    return round(sum(pairs for *_, pairs in _chunk_costs(**layout)))


def _tile_pairs(**layout: Any) -> int:
    return sum(tiles * kept for tiles, kept, _ in _chunk_costs(**layout))


def tile_density(**layout: Any) -> float:
    """The fraction of the allowed (query tile, key tile) pairs that is attended: 1 is dense attention."""
    return _tile_pairs(**layout) / _tile_pairs(**layout | {"topk": maxsize})


def ranking_flops(select: object, width: int, **layout: Any) -> int:
    """Twice the multiplications that rank one sample's tiles, for heads of `width` features in all.

    Those of a user's selector are not known, and count as none.
    """
    if select == "oracle":
        return 2 * width * attended_pairs(**layout | {"topk": maxsize})
    products = 1 if select == "mean" else 2 if select == "minmax" else 0
    return 2 * width * products * sum(tiles for tiles, *_ in _chunk_costs(**layout)) ** 2


def kernel_flops(backend: str, head_dim: int, *, global_keys: int = 0, **layout: Any) -> int:
    """Twice the multiplications that a back end really does for one head and sample, padding included."""
    chunks, slots = list(_chunk_costs(**layout)), prod(layout["tile"])
    count, extra = sum(tiles for tiles, *_ in chunks), ceil(global_keys / slots)
    if backend == "triton":
        steps = sum(tiles * ceil((kept + extra) * slots / TRITON_STEP) for tiles, kept, _ in chunks)
        return 4 * steps * TRITON_STEP * 2 ** ceil(log2(slots)) * 2 ** ceil(log2(head_dim))
    pairs = {
        "reference": count * count,
        "torch": count * min(layout["topk"], count),  # it multiplies the empty end of a list too
        "vsa": _tile_pairs(**layout),
    }
    return 4 * (pairs[backend] + count * extra) * slots**2 * head_dim
