"""Choose the key tiles of each query tile, and measure what the choice keeps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ablations.kernels.selectors import PAIRWISE, Selector, blocks, checked_scores, oracle
from ablations.kernels.tiling import SomeTiles, Tiles

Shape = tuple[int, ...]  # B, H, Tq, Tk


@dataclass(frozen=True)
class Causality:
    """Which key tiles a query tile may use, where both are the same tiles."""

    tiles: Tiles
    chunk: int
    teacher_forcing: bool
    tiles_in_chunk: int

    def allowed(self, rows: slice) -> Tensor:
        """[rows,T]."""
        chunks = self.tiles.frames // self.chunk
        earlier, same_chunk = chunks < chunks[rows, None], chunks == chunks[rows, None]
        if not self.teacher_forcing:
            return earlier | same_chunk
        clean = torch.arange(len(chunks), device=chunks.device) < len(chunks) // 2
        return (earlier & clean) | (same_chunk & (clean == clean[rows, None]))

    def chunks(self) -> Iterator[tuple[slice, int]]:
        """The tiles of each chunk of each copy, and how many clean tiles precede that chunk."""
        count = len(self.tiles) // (2 if self.teacher_forcing else 1)
        for offset in range(0, len(self.tiles), count):
            for past in range(0, count, self.tiles_in_chunk):
                yield slice(offset + past, offset + min(past + self.tiles_in_chunk, count)), past


def views(
    queries: Tiles, keys: Tiles, causality: Causality | None = None
) -> Iterator[tuple[slice, Tiles, SomeTiles]]:
    """A few query tiles at a time: their rows, those tiles, and only the key tiles that they may use."""
    numbers, lists = torch.arange(len(keys), device=keys.sizes.device), prod(queries.tokens.shape[:2])
    for chunk, past in causality.chunks() if causality else [(slice(0, len(queries)), 0)]:
        allowed = torch.cat([numbers[:past], numbers[chunk]]) if causality else numbers
        for rows in blocks(chunk, lists * len(allowed), allowed.device):
            yield rows, queries.rows(rows), SomeTiles(keys, allowed)


def top_tiles(scores: Tensor, topk: int) -> Tensor:
    """The columns of each row's highest scores, best first. Minus infinity gives -1."""
    best, indices = scores.topk(min(topk, scores.shape[-1]))
    return indices.masked_fill_(best == -torch.inf, -1)


def best_tiles(
    score: Callable[[slice], Tensor],
    shape: Shape,
    topk: int,
    causality: Causality | None,
    device: torch.device,
) -> Tensor:
    """List each query tile's best allowed key tiles. `score` gives some rows of the scores of `shape`."""
    batch, heads, query_tiles, key_tiles = shape
    lists = torch.empty(*shape[:3], min(topk, key_tiles), dtype=torch.int64, device=device)
    for rows in blocks(slice(0, query_tiles), batch * heads * key_tiles, device):
        scores = score(rows)
        if causality is not None:
            scores.masked_fill_(~causality.allowed(rows), -torch.inf)
        lists[:, :, rows] = top_tiles(scores, topk)
    return lists


def random_tiles(
    shape: Shape,
    topk: int,
    generator: torch.Generator | None,
    device: torch.device,
    causality: Causality | None = None,
) -> Tensor:
    """List allowed key tiles by chance. Only the device's default generator, for None, can be compiled."""

    def draw(rows: slice) -> Tensor:
        size, source = (*shape[:2], rows.stop - rows.start, shape[3]), generator and generator.device
        return torch.rand(size, generator=generator, device=source or device).to(device)

    return best_tiles(draw, shape, topk, causality, device)


@torch.no_grad()
def select_tiles(
    queries: Tiles,
    keys: Tiles,
    topk: int,
    selector: Selector,
    causality: Causality | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """List the best allowed key tiles, or random ones from a generator, then -1: [B,H,Tq,min(topk,Tk)]."""
    shape, device = (*queries.tokens.shape[:3], len(keys)), keys.sizes.device
    if generator is not None:
        return random_tiles(shape, topk, generator, device, causality)
    # Raw fp32 scores: in half precision, or after a softmax, many tie at the cut.
    with torch.autocast(device.type, enabled=False):
        if selector in PAIRWISE:
            return best_tiles(lambda rows: selector(queries.rows(rows), keys), shape, topk, causality, device)
        # Masking would not do for the others: their choice among allowed tiles could depend on the future.
        lists = torch.full((*shape[:3], min(topk, len(keys))), -1, device=device)
        for rows, some, visible in views(queries, keys, causality):
            kept, scores = min(topk, len(visible)), checked_scores(selector, some, visible, shape[:2])
            lists[:, :, rows, :kept] = visible.numbers[scores.topk(kept).indices]
        return lists


@torch.no_grad()
def mass_recall(queries: Tiles, keys: Tiles, lists: Tensor, causality: Causality | None = None) -> Tensor:
    """The fraction of dense attention's weight on the listed tiles, as a mean over queries: [B,H]."""
    recalled = lists.new_zeros(lists.shape[:3], dtype=torch.float32)
    with torch.autocast(lists.device.type, enabled=False):
        for rows, some, visible in views(queries, keys, causality):
            columns = torch.searchsorted(visible.numbers, lists[:, :, rows].contiguous(), right=True)
            weights = F.pad(oracle(some, visible), (1, 0))  # -1 finds the zero in front
            recalled[:, :, rows] = weights.gather(3, columns).sum(3)
        return recalled @ (queries.sizes / queries.sizes.sum())


@torch.no_grad()
def recall_gains(queries: Tiles, keys: Tiles, selector: Selector) -> Tensor:
    """The mass recall that the selector's first choice gives, that its second adds, and so on: [B,H,Tk]."""
    gains = queries.sizes.new_zeros(*queries.tokens.shape[:2], len(keys), dtype=torch.float32)
    with torch.autocast(gains.device.type, enabled=False):
        for _, some, _ in views(queries, keys):
            ranked = oracle(some, keys).gather(3, select_tiles(some, keys, len(keys), selector))
            gains += (some.sizes / queries.sizes.sum()) @ ranked
    return gains


class RefuseRedraw(torch.autograd.Function):
    """Pass `output` through, and fail in the backward pass if checkpointing drew other `indices` for it.

    Activation checkpointing rewinds only the default generators. With any other, the recomputed pass
    would attend to other tiles and the gradients would be wrong without a sign.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, indices: Tensor) -> Tensor:
        ctx.first_draw = indices
        ctx.save_for_backward(indices)  # checkpointing replaces this one with the recomputed draw
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not torch.equal(ctx.first_draw, ctx.saved_tensors[0]):
            raise ValueError(
                "Activation checkpointing drew other random tiles when it ran ltm_attention again.\n"
                "Seed the generator inside the checkpointed function, or pass torch.default_generator."
            )
        return gradient, None
