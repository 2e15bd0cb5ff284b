"""LTM attention for sequences. Each token chooses its own tiles, as in MoBA (arXiv 2502.13189).

Axes: G key heads, each of which serves R heads of queries. The Q queries are the last of the L tokens.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ablations.kernels.backends import readers
from ablations.kernels.block_sparse import compute_dtype
from ablations.kernels.selection import best_tiles, select_tiles
from ablations.kernels.selectors import PAIRWISE, Selector, blocks
from ablations.kernels.summaries import SomeTiles, Tiles


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tile: int,
    topk: int,
    sink: bool,
    selector: Selector,
    on_select: Callable[[Tensor], object] | None,
) -> Tensor:
    """`ltm_attention(causal=True)`: q [B,H,Q,D], k and v [B,G,L,D] -> [B,H,Q,D]."""
    _check_shapes(q, k, v)
    dtype, (batch, heads) = compute_dtype(q, k, v), k.shape[:2]
    q = q.unflatten(1, (heads, -1)).transpose(2, 3)  # [B,G,Q,R,D]
    lists = choose_tiles(q, k, tile, topk, sink, selector)
    if on_select is not None:
        on_select(lists.transpose(2, 3).flatten(1, 2))
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = (x.to(dtype).flatten(0, 1).contiguous() for x in (q, k, v))
        output = readers.attention(q, k, v, lists.flatten(0, 1), tile)
    return output.unflatten(0, (batch, heads)).transpose(2, 3).flatten(1, 2)


def choose_tiles(q: Tensor, k: Tensor, tile: int, topk: int, sink: bool, selector: Selector) -> Tensor:
    """List each query's own tile, the first, the best of those between, and then -1: [B,G,Q,R,K]."""
    (batch, heads, queries, group, _), length, first = q.shape, k.shape[2], int(sink)
    past, whole = length - queries, (length - 1) // tile  # the last tile is before no query
    own = torch.arange(past, length, device=q.device) // tile
    lists = own.new_full((*q.shape[:4], min(topk, whole + 1)), -1)
    lists[..., 0] = own[:, None]
    if sink and whole:
        lists[..., 1] = own.clamp(max=1)[:, None] - 1
    free, numbers = lists.shape[4] - 1 - first, torch.arange(whole, device=q.device)
    # To a selector, each query is a tile of one token, and each tile of the sequence is a frame.
    tiled = k[:, :, : whole * tile].unflatten(2, (whole, tile))
    keys = Tiles(tiled, torch.full_like(numbers, tile), numbers, torch.zeros_like(numbers))
    if selector in PAIRWISE:  # in short spans, since each scores only the tiles before its end
        spans = blocks(slice(0, queries), 4 * batch * heads * group * whole, q.device)
    else:  # masking would not do for the others: their scores could depend on later tiles
        spans = [
            slice(max(start, 0), min(start + tile, queries)) for start in range(-(past % tile), queries, tile)
        ]
    for span in spans:
        if free > 0 and (end := (past + span.stop - 1) // tile) > first:
            frames = own[span].repeat_interleave(group)
            rows = q[:, :, span].flatten(2, 3)[..., None, :]
            tokens = Tiles(rows, torch.ones_like(frames), frames, torch.zeros_like(frames))
            best = _best(tokens, SomeTiles(keys, numbers[first:end]), free, selector)
            best = (best + first * (best >= 0)).unflatten(2, (-1, group))
            lists[:, :, span, :, 1 + first : 1 + first + best.shape[4]] = best
    return lists


@torch.no_grad()
def _best(tokens: Tiles, tiles: Tiles, count: int, selector: Selector) -> Tensor:
    if selector not in PAIRWISE:
        return select_tiles(tokens, tiles, count, selector)
    with torch.autocast(tokens.sizes.device.type, enabled=False):
        scores = selector(tokens, tiles).masked_fill(tiles.frames >= tokens.frames[:, None], -torch.inf)
    shape = *tokens.tokens.shape[:3], len(tiles)
    return best_tiles(lambda rows: scores[..., rows, :], shape, count, None, scores.device)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and q.numel() > 0
        and k.numel() > 0
        and (q.shape[0], q.shape[1] % k.shape[1], q.shape[3]) == (k.shape[0], 0, k.shape[3])
        and q.shape[2] <= k.shape[2]
    ):
        raise ValueError(
            f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}.\n"
            "Pass k and v as [B,G,L,D], and q as [B,H,Q,D] for the last 1 to L tokens, with G dividing H."
        )
