"""LTM attention for sequences. Each token chooses its own tiles, as in MoBA (arXiv 2502.13189).

Axes: G key heads, each of which serves R heads of queries. The Q queries are the last of the L tokens.
"""

import torch
from torch import Tensor

from ablations.kernels.backends import readers
from ablations.kernels.block_sparse import compute_dtype
from ablations.kernels.selection import select_tiles, top_tiles
from ablations.kernels.selectors import PAIRWISE, Selector, blocks
from ablations.kernels.tiling import SomeTiles, Tiles


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, tile: int, topk: int, sink: bool, selector: Selector
) -> tuple[Tensor, Tensor]:
    """q [B,H,Q,D], k and v [B,G,L,D] -> the output [B,H,Q,D], and the tiles chosen [B,H,Q,K]."""
    _check_shapes(q, k, v)
    dtype, (batch, heads) = compute_dtype(q, k, v), k.shape[:2]
    q = q.unflatten(1, (heads, -1)).transpose(2, 3)  # [B,G,Q,R,D]
    with torch.autocast(q.device.type, enabled=False):
        lists = choose_tiles(q, k, tile, topk, sink, selector)
        q, k, v = (x.to(dtype).flatten(0, 1).contiguous() for x in (q, k, v))
        output = readers.attention(q, k, v, lists.flatten(0, 1), tile).unflatten(0, (batch, heads))
    return output.transpose(2, 3).flatten(1, 2), lists.transpose(2, 3).flatten(1, 2)


def choose_tiles(q: Tensor, k: Tensor, tile: int, topk: int, sink: bool, selector: Selector) -> Tensor:
    """List each query's own tile, the first, the best of those between, and then -1: [B,G,Q,R,K]."""
    (batch, heads, queries, group, _), length, first = q.shape, k.shape[2], int(sink)
    past, earlier = length - queries, (length - 1) // tile  # the last tile is before no query
    local = torch.arange(past, length, device=q.device) // tile
    lists = local.new_full((*q.shape[:4], min(topk, earlier + 1)), -1)
    lists[..., 0] = local[:, None]
    if sink and earlier:
        lists[..., 1] = local.clamp(max=1)[:, None] - 1
    free, numbers = lists.shape[4] - 1 - first, torch.arange(earlier, device=q.device)
    # To a selector, each query is a tile of one token, and each tile of the sequence is a frame.
    tiled = k[:, :, : earlier * tile].unflatten(2, (earlier, tile))
    keys = Tiles(tiled, torch.full_like(numbers, tile), numbers, torch.zeros_like(numbers))
    if selector in PAIRWISE:  # in short spans, since each scores only the tiles before its end
        spans = blocks(slice(0, queries), 4 * batch * heads * group * earlier, q.device)
    else:  # masking would not do for the others: their scores could depend on later tiles
        starts = range(-(past % tile), queries, tile)
        spans = [slice(max(start, 0), min(start + tile, queries)) for start in starts]
    for span in spans:
        if free > 0 and (end := (past + span.stop - 1) // tile) > first:
            frames, rows = local[span].repeat_interleave(group), q[:, :, span].flatten(2, 3)[..., None, :]
            tokens = Tiles(rows, torch.ones_like(frames), frames, torch.zeros_like(frames))
            between = SomeTiles(keys, numbers[first:end])
            if selector in PAIRWISE:
                later = between.frames >= frames[:, None]
                best = top_tiles(selector(tokens, between).masked_fill(later, -torch.inf), free)
            else:
                best = select_tiles(tokens, between, free, selector)
            best = (best + first * (best >= 0)).unflatten(-2, (-1, group))
            lists[:, :, span, :, 1 + first : 1 + first + best.shape[-1]] = best
    return lists


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and min(q.numel(), k.numel()) > 0
        and (q.shape[0], q.shape[1] % k.shape[1], q.shape[3]) == (k.shape[0], 0, k.shape[3])
        and q.shape[2] <= k.shape[2]
    ):
        raise ValueError(
            f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}.\n"
            "Pass k and v as [B,G,L,D], and q as [B,H,Q,D] for the last 1 to L tokens, with G dividing H."
        )
