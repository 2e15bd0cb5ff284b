"""Ways to rank key tiles. A selector scores each pair, (queries, keys) -> [B,H,Tq,Tk]. The highest win."""

from collections.abc import Callable
from pkgutil import resolve_name
from types import SimpleNamespace

import torch
from torch import Tensor

from ablations.kernels.compiling import refuse
from ablations.kernels.settings import SELECTORS, check_selector
from ablations.kernels.tiling import Tiles

Selector = Callable[[Tiles, Tiles], Tensor]

# Scores held at once. All pairs of tiles would take more memory than dense attention does.
CPU_SCORES = 2**20
GPU_SCORES = 2**26


class SelectorError(ValueError):
    """A user's selector returned something that cannot be ranked."""


def blocks(rows: slice, scores_in_row: int, device: torch.device) -> list[slice]:
    """These query tiles, as many at a time as may hold their scores."""
    length = max((CPU_SCORES if device.type == "cpu" else GPU_SCORES) // max(scores_in_row, 1), 1)
    if rows.stop - rows.start <= length:  # a compiled graph then serves all such lengths
        return [rows]
    return [slice(start, min(start + length, rows.stop)) for start in range(rows.start, rows.stop, length)]


def mean(queries: Tiles, keys: Tiles) -> Tensor:
    return queries.means @ keys.means.mT


def minmax(queries: Tiles, keys: Tiles) -> Tensor:
    """The most that the mean query could score with any key of the tile (Quest, arXiv 2406.10774)."""
    return queries.means.clamp(min=0) @ keys.maxima.mT + queries.means.clamp(max=0) @ keys.minima.mT


def recent(queries: Tiles, keys: Tiles) -> Tensor:
    """The first frame, then the nearest ones (StreamingLLM, arXiv 2309.17453)."""
    # A cache would break ties differently, so there are none: earlier beats later, and equal places lead.
    ages = (2 * (queries.frames[:, None] - keys.frames) - 0.5).abs().where(keys.frames > 0, -1)
    count = keys.places.max() + 1
    return -ages - (keys.places - queries.places[:, None]) % count / count


def oracle(queries: Tiles, keys: Tiles) -> Tensor:
    """The weight that dense attention gives each tile, averaged over the queries of each query tile."""
    (batch, heads, _, slots, width), rows_in_tile = keys.tokens.shape, queries.tokens.shape[3]
    all_keys = keys.tokens.flatten(2, 3).float().mT
    padding = torch.where(keys.real.flatten(), 0.0, -torch.inf)
    averaging = (queries.real / queries.sizes[:, None])[:, None]  # [Tq,1,S]
    weights = all_keys.new_empty(batch, heads, len(queries), len(keys))
    scores_in_row = batch * heads * len(keys) * slots * rows_in_tile
    for rows in blocks(slice(0, len(queries)), scores_in_row, all_keys.device):
        logits = (queries.tokens[:, :, rows].flatten(2, 3).float() * width**-0.5) @ all_keys
        of_each_key = averaging[rows] @ logits.add_(padding).softmax(3).unflatten(2, (-1, rows_in_tile))
        weights[:, :, rows] = of_each_key.view(batch, heads, -1, len(keys), slots).sum(4)
    return weights


BUILT_IN: dict[str, Selector] = dict(zip(SELECTORS, (mean, minmax, recent, oracle), strict=True))
PAIRWISE = (mean, minmax, recent)  # a pair's score depends on no other tile
_imported = SimpleNamespace()


def find_selector(select: str | Selector) -> Selector:
    check_selector(select)
    if callable(select):
        return select
    return BUILT_IN.get(select) or getattr(_imported, _import(select))


@torch.compiler.assume_constant_result
def _import(select: str) -> str:
    """Put the function into `_imported`, and return its name there. The compiler cannot trace an import."""
    try:
        selector = resolve_name(select)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"Cannot import ltm.select={select}: {error}.\nIt must be installed, or in the current folder."
        ) from error
    if isinstance(selector, type) or not callable(selector):
        raise ValueError(f"ltm.select={select} is no function.\nName one that takes (queries, keys).")
    setattr(_imported, name := select.replace(".", "/"), selector)
    return name


def checked_scores(selector: Selector, queries: Tiles, keys: Tiles, lists: tuple[int, ...]) -> Tensor:
    """The scores for `lists` = (B,H), made finite: a selector cannot change how many tiles are kept."""
    if selector is oracle:  # the checks would make the host wait for a GPU
        return oracle(queries, keys)
    shape = *lists, len(queries), len(keys)
    scores, name = selector(queries, keys), getattr(selector, "__name__", type(selector).__name__)
    if not isinstance(scores, Tensor) or scores.shape not in (shape, shape[2:], shape[3:]):
        found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise SelectorError(
            f"The selector {name} returned {found}.\n"
            f"Return a score for each pair of tiles: [B,H,Tq,Tk], here {list(shape)}, or [Tq,Tk] or [Tk]."
        )
    scores = scores.to(keys.sizes.device, torch.promote_types(scores.dtype, torch.float32))
    if torch.compiler.is_compiling() or scores.isnan().any():
        # Where the inputs are not finite either, training has diverged, and the loss will say so.
        unranked = scores.isnan() & queries.means.isfinite().all() & keys.means.isfinite().all()
        message = (
            f"The selector {name} returned NaN, which has no rank.\n"
            "Look for a division by zero: the padding of a tile holds zeros."
        )
        refuse({message: unranked}, SelectorError)
    return scores.nan_to_num()
