"""The `torch` back end for sequences: multiply each key tile with the queries that read it.

A tile's readers fill n blocks of M slots, whose shapes follow from the settings, so the host never waits.
Each slot takes a softmax over its one tile, and a query's K slots are merged by their log-sum-exp.
"""

from collections.abc import Iterator
from math import e, log2

import torch
import torch.nn.functional as F
from torch import Tensor

from ablations.kernels.backends.gathered import GPU_SPAN
from ablations.kernels.compiling import Gradients, attention_operator

CPU_SPAN = 2**17  # elements in each temporary of a span, which all stay in cache


def attention(q: Tensor, k: Tensor, v: Tensor, lists: Tensor, tile: int) -> Tensor:
    """The last Q tokens q [G,Q,R,D] attend to k and v [G,L,D], in the tiles of `lists` [G,Q,R,K]."""
    (heads, queries, group, listed), length, device = lists.shape, k.shape[1], k.device
    tiles = (length + tile - 1) // tile
    # The first tiles of a whole sequence have too few before them to fill their lists.
    pairs = group * (queries * listed - (tile * listed * (listed - 1) // 2 if queries == length else 0))
    # Larger blocks multiply faster, but each tile's last one is partly empty.
    size = next(size for size in (64, 32, 16, 8, 1) if size == 1 or size**2 * tiles <= 12 * pairs)
    blocks = (pairs + tiles * (size - 1)) // size + 1  # the last stays empty, and serves every -1

    def count(end: int) -> Tensor:
        return torch.arange(end, device=device)

    head, unused = count(heads).view(-1, 1, 1, 1), lists < 0
    read, order = (lists.masked_fill(unused, tiles) + head * (tiles + 1)).int().flatten().sort(stable=True)
    starts = torch.searchsorted(read, count(heads * (tiles + 1)).int()).view(heads, -1)
    ends = ((starts.diff() + size - 1) // size).cumsum(1)  # [G,T]: where each tile's blocks end
    targets = count(len(read)) + (F.pad(ends * size, (1, 0)) - starts).flatten().index_select(0, read)
    slots = torch.empty_like(targets).scatter_(0, order, targets).view_as(lists)
    slots = slots.masked_fill_(unused, blocks * size - 1) + head * blocks * size

    def by_slot(values: Tensor) -> Tensor:
        empty = slots.new_zeros(heads * blocks * size)
        return empty.scatter_(0, slots.flatten(), values.expand_as(slots).flatten()).view(heads, blocks, size)

    # Each slot's query, and how many of its tile's keys that may see; then each block's keys.
    rows = by_slot(count(heads * queries * group).view(heads, queries, group, 1))
    seen = count(queries)[:, None, None] + (length - queries + 1) - lists * tile
    visible = by_slot(seen.clamp_(max=tile).masked_fill_(unused, 0))
    numbers = torch.searchsorted(ends, count(blocks).repeat(heads, 1), right=True).clamp_(max=tiles - 1)
    keys = (numbers[..., None] * tile + count(tile)).clamp_(max=length - 1) + head[..., 0] * length
    # Scores are in base 2: on a CPU, exp is slow at masked scores and exp2 is not.
    precise = q.to(torch.promote_types(q.dtype, torch.float32)) * (log2(e) * q.shape[3] ** -0.5)
    return _attention(precise, k, v, slots, rows, visible, keys).to(q.dtype)


def _plan(q: Tensor, rows: Tensor, keys: Tensor) -> tuple[list[slice], int]:
    """The heads whose slots are held at once, and the blocks in a span of them."""
    (heads, blocks, size), tile, width = rows.shape, keys.shape[2], q.shape[3]
    step = max((CPU_SPAN if q.is_cpu else GPU_SPAN) // max(size * tile, size * width, tile * width), 1)
    together = max(4 * step // blocks, 1)
    return [slice(first, first + together) for first in range(0, heads, together)], step


def _spans(step: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(x.flatten(0, 1).split(step) for x in tensors), strict=True)


def _take(x: Tensor, index: Tensor) -> Tensor:
    """The rows [n,M] of x [...,D], as [n,M,D] in at least fp32."""
    taken = x.view(-1, x.shape[-1]).index_select(0, index.flatten()).view(*index.shape, -1)
    return taken.to(torch.promote_types(x.dtype, torch.float32))


def _masks(q: Tensor, tile: int) -> Tensor:
    """Row s masks all but a tile's first s keys. The fill is finite, so an empty slot gives no NaN."""
    return q.new_full((tile + 1, tile), torch.finfo(q.dtype).min / 2).triu()


def _scores(queries: Tensor, keys: Tensor, masks: Tensor, visible: Tensor) -> Tensor:
    scores = _take(masks, visible)
    return torch.baddbmm(scores, queries, keys.mT, out=scores)


def _merge(by_slot: Tensor, slots: Tensor, scales: Tensor | None = None) -> Tensor:
    """Sum each query's slots [...,K] of `by_slot` [G,n,M,D]."""
    scales = None if scales is None else scales.flatten(0, -2)
    sums = F.embedding_bag(slots.flatten(0, -2), by_slot.flatten(0, 2), mode="sum", per_sample_weights=scales)
    return sums.view(*slots.shape[:-1], -1)


def _results(q: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(*q.shape[:3], 1)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, rows: Tensor, visible: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor]:
    (output, log_sums), masks, (rounds, step) = _results(q), _masks(q, keys.shape[2]), _plan(q, rows, keys)
    room = [q.new_empty(*rows[rounds[0]].shape, width) for width in (q.shape[3], 1, 1)]
    for heads in rounds:
        parts, peaks, sums = (x[: len(rows[heads])] for x in room)
        spans = _spans(step, rows[heads], visible[heads], keys[heads], parts, peaks, sums)
        for row, seen, key, part, peak, total in spans:
            scores = _scores(_take(q, row), _take(k, key), masks, seen)
            weights = scores.sub_(torch.amax(scores, 2, keepdim=True, out=peak)).exp2_()
            torch.sum(weights, 2, keepdim=True, out=total)
            torch.bmm(weights, _take(v, key), out=part)
        local = slots[heads] - heads.start * rows[0].numel()
        scales = peaks.take(local)
        scales.sub_(peak := scales.amax(3, keepdim=True)).exp2_()
        total = (scales * sums.take(local)).sum(3, keepdim=True)
        output[heads], log_sums[heads] = _merge(parts, local, scales.div_(total)), peak + total.log2()
    return output, log_sums


def _backward(d_output: Tensor, output: Tensor, log_sums: Tensor, inputs: list[Tensor]) -> Gradients:
    q, k, v, slots, rows, visible, keys = inputs
    (length, width), tile = k.shape[1:], keys.shape[2]
    masks, (rounds, step), count = _masks(q, tile), _plan(q, rows, keys), (length + tile - 1) // tile
    tiles = keys[..., 0] // length * count + keys[..., 0] % length // tile
    dq, dk, dv = torch.empty_like(q), *(q.new_zeros(len(k) * count, tile, width) for _ in range(2))
    means = (d_output * output).sum(3)  # which the softmax's Jacobian takes off each row of d_weights
    room = q.new_empty(*rows[rounds[0]].shape, width)
    for heads in rounds:
        parts = room[: len(rows[heads])]
        tables = (x[heads] for x in (rows, visible, keys, tiles))
        by_slot = (x.take(rows[heads])[..., None] for x in (log_sums, means))
        for row, seen, key, number, log_sum, mean, part in _spans(step, *tables, *by_slot, parts):
            queries, d_rows = _take(q, row), _take(d_output, row)
            listed, values = _take(k, key), _take(v, key)
            weights = _scores(queries, listed, masks, seen).sub_(log_sum).exp2_()
            d_scores = torch.bmm(d_rows, values.mT, out=torch.empty_like(weights)).sub_(mean).mul_(weights)
            # The values have served, and their room is still in cache.
            dv.index_add_(0, number, torch.bmm(weights.mT, d_rows, out=values))
            dk.index_add_(0, number, torch.bmm(d_scores.mT, queries, out=values))
            torch.bmm(d_scores, listed, out=part)
        dq[heads] = _merge(parts, slots[heads] - heads.start * rows[0].numel())
    dk, dv = (x.view(len(k), -1, width)[:, :length].to(k.dtype).contiguous() for x in (dk.div_(log2(e)), dv))
    return dq.div_(log2(e)), dk, dv


_attention = attention_operator("readers", _forward, _backward, fake=_results)
