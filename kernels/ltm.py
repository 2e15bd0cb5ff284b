"""Long-term memory attention: tile, summarise, select, attend."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ablations.kernels.block_sparse import attend, check_alike
from ablations.kernels.causal import causal_attention
from ablations.kernels.selection import Causality, RefuseRedraw, mass_recall, select_tiles
from ablations.kernels.selectors import Selector, find_selector
from ablations.kernels.settings import check_causal, check_grid, check_settings, check_tokens
from ablations.kernels.tiling import cached_tiling


def ltm_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int] | None = None,
    tile: Sequence[int] | int,
    topk: int,
    causal: bool = False,
    sink: bool = True,
    scale: float | None = None,
    chunk: int | None = None,
    teacher_forcing: bool = False,
    backend: str = "auto",
    select: str | Selector = "mean",
    global_kv: tuple[Tensor, Tensor] | None = None,
    generator: torch.Generator | None = None,
    on_select: Callable[[Tensor], object] | None = None,
    on_recall: Callable[[Tensor], object] | None = None,
) -> Tensor:
    """Attend from each tile of queries to its `topk` most relevant tiles of keys: [B,H,L,D] -> [B,H,L,D].

    grid: the frames, rows and columns on which the tokens lie, in row-major order.
    causal: the tokens are a sequence, in tiles of `tile` tokens. Each attends to its own tile up to itself,
        to the first unless `sink` is false, and to the best of those between: `topk` in all. k and v may have
        fewer heads than q, and more tokens, of which q then has the last. `on_select` gets [B,H,L,K].
    chunk: frames to a chunk. A query then sees its own chunk and earlier ones. None allows every tile.
    teacher_forcing: L is twice the grid, a clean copy and then a noisy one. A noisy query sees earlier
        clean chunks and its own noisy chunk.
    select: what ranks the tiles: one of SELECTORS, a function or its import path.
    global_kv: keys and values [B,H,G,D] that every query sees, in the same softmax and outside `topk`.
    generator: choose the tiles by chance, from this generator.
    on_select: called with the chosen tile numbers [B,H,T,min(topk,T)], best first and filled up with -1.
        The noisy copy's tiles are numbered after the clean copy's.
    on_recall: called with the mass recall [B,H], global keys aside. It takes the time of dense attention.
    """
    if scale is not None:
        q = q * (scale * q.shape[-1] ** 0.5)
    if causal:
        others = {"chunk": chunk, "global_kv": global_kv, "generator": generator, "on_recall": on_recall}
        forcing = teacher_forcing or None
        tile = check_causal(tile, topk, sink, backend, grid=grid, teacher_forcing=forcing, **others)
        output, indices = causal_attention(q, k, v, tile, topk, sink, find_selector(select))
        if on_select is not None:
            on_select(indices)
        return output
    if grid is None or isinstance(tile, int) or not sink:
        raise ValueError(
            f"grid={grid}, ltm.tile={tile} and sink={sink} do not describe a grid.\n"
            "Give grid and tile as three positive integers each, or causal=True for a sequence."
        )
    check_settings(tile=tile, topk=topk, chunk=chunk, teacher_forcing=teacher_forcing, backend=backend)
    check_grid(grid)
    check_alike(q=q, k=k, v=v)
    check_tokens(q.shape[2], grid, teacher_forcing)

    tiling = cached_tiling(grid, tile, 2 if teacher_forcing else 1, q.device)
    q, k, v = tiling.tile(q), tiling.tile(k), tiling.tile(v)
    queries, keys = tiling.summarise(q), tiling.summarise(k)
    causality = Causality(keys, chunk, teacher_forcing, tiling.tiles_in_chunk(chunk)) if chunk else None
    indices = select_tiles(queries, keys, topk, find_selector(select), causality, generator)
    if on_select is not None:
        on_select(indices)
    if on_recall is not None:
        on_recall(mass_recall(queries, keys, indices, causality))
    sizes = tiling.sizes
    if global_kv is not None:
        k, v, indices, sizes = _with_global_tiles(k, v, indices, sizes, *global_kv)
    output = tiling.untile(attend(q, k, v, indices, sizes, backend))
    return output if generator is None else RefuseRedraw.apply(output, indices)


def _with_global_tiles(
    k: Tensor, v: Tensor, indices: Tensor, sizes: Tensor, global_k: Tensor, global_v: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Pack the global keys as extra tiles, and put those at the head of every list."""
    check_alike(global_k=global_k, global_v=global_v)
    if global_k.shape[:2] != k.shape[:2] or global_k.shape[3] != k.shape[3]:
        raise ValueError(
            f"global_kv has shape {list(global_k.shape)}, which does not match the other keys.\n"
            f"Pass [{k.shape[0]}, {k.shape[1]}, G, {k.shape[3]}]."
        )
    count, slots = global_k.shape[2], k.shape[2] // len(sizes)
    starts = torch.arange(0, count, slots, dtype=sizes.dtype, device=k.device)
    numbers = len(sizes) + torch.arange(len(starts), device=k.device)
    padding = (0, 0, 0, -count % slots)
    return (
        torch.cat([k, F.pad(global_k, padding)], dim=2),
        torch.cat([v, F.pad(global_v, padding)], dim=2),
        torch.cat([numbers.expand(*indices.shape[:3], -1), indices], dim=3),
        torch.cat([sizes, (count - starts).clamp(max=slots)]),
    )
