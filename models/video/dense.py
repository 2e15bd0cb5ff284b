"""Dense attention to one's own chunk and the clean frames before it: the last `window`, or all of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

Grid = tuple[int, int, int]  # frames, rows and columns of tokens

# The most queries of one copy that a GPU's masked call takes. Its fused kernels compute the masked pairs
# too, and beyond this those cost more than the calls that they save. On a CPU they always do.
MASKED_TOKENS = {"cuda": 1024}


def spans(frames: int, chunk: int, window: int | None) -> list[tuple[slice, slice]]:
    """For each chunk, the earlier frames that it sees, and its own."""
    return [
        (
            slice(0 if window is None else max(start - window, 0), start),
            slice(start, min(start + chunk, frames)),
        )
        for start in range(0, frames, chunk)
    ]


def dense_attention(q: Tensor, k: Tensor, v: Tensor, grid: Grid, chunk: int, window: int | None) -> Tensor:
    """[B,H,2L,D] -> [B,H,2L,D], the clean copy first.

    A call for one chunk needs no mask, so no pair is computed only to be thrown away. Small chunks share
    one masked call on a GPU, where the calls would take longer than their work.
    """
    frames, rows, columns = grid
    batch, heads, _, width = q.shape
    tokens = rows * columns
    group = chunk * max(MASKED_TOKENS.get(q.device.type, 0) // (chunk * tokens), 1)  # frames in one call
    q, k, v = (x.reshape(batch * heads, 2, -1, width) for x in (q, k, v))
    # Split once: the backward pass of each slice would fill a tensor of the whole length.
    keys, values = (x.split(tokens, dim=2) for x in (k, v))
    clean_keys, clean_values = (x[:, :1].expand_as(x).split(tokens, dim=2) for x in (k, v))
    outputs = []
    for queries, (past, own) in zip(
        q.split(group * tokens, dim=2), spans(frames, group, window), strict=True
    ):
        mask = None
        if group > chunk:
            past = slice(past.start, own.stop)
            mask = chunk_mask(past, own, tokens, chunk, window, q.device)
        seen = torch.cat(clean_keys[past] + keys[own], 2), torch.cat(clean_values[past] + values[own], 2)
        outputs.append(F.scaled_dot_product_attention(queries, *seen, attn_mask=mask))
    return torch.cat(outputs, dim=2).reshape(batch, heads, -1, width)


def chunk_mask(
    past: slice, own: slice, tokens: int, chunk: int, window: int | None, device: torch.device
) -> Tensor:
    """Where the queries of the frames `own` may look: among the clean frames `past`, and then their own."""
    clean, queries = (
        torch.arange(s.start * tokens, s.stop * tokens, device=device) // tokens for s in (past, own)
    )
    starts = queries // chunk * chunk
    back = starts[:, None] - clean
    earlier = back > 0 if window is None else (back > 0) & (back <= window)
    return torch.cat([earlier, starts[:, None] == starts], dim=1)


def dense_pairs(grid: Grid, chunk: int, window: int | None) -> int:
    """The (query, key) pairs of one head, over both copies."""
    frames, rows, columns = grid
    pairs = sum(
        (own.stop - own.start) * (own.stop - past.start) for past, own in spans(frames, chunk, window)
    )
    return 2 * pairs * (rows * columns) ** 2


class DenseCache:
    """`dense_attention` one chunk at a time. It keeps the last `tokens` keys and values, or all.

    Like `LtmCache`, it writes a chunk into spare room: copying the past at each read would skew their times.
    """

    def __init__(self, tokens: int | None) -> None:
        self.tokens = tokens
        self.room = torch.empty(0)  # [2,B,H,room,D]: keys and values
        self.first = self.end = 0  # where the past lies in it

    def read(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.write(k, v)
        return F.scaled_dot_product_attention(q, *self.room[:, :, :, self.first : self.end + k.shape[2]])

    def commit(self, k: Tensor, v: Tensor) -> None:
        self.write(k, v)
        self.end += k.shape[2]
        if self.tokens is not None:
            self.first = max(self.end - self.tokens, self.first)

    def write(self, k: Tensor, v: Tensor) -> None:
        batch, heads, length, width = k.shape
        if not self.end or self.end + length > self.room.shape[3]:
            kept = self.end - self.first
            room = k.new_empty(2, batch, heads, 2 * (kept + length), width)
            if kept:
                room[:, :, :, :kept] = self.room[:, :, :, self.first : self.end]
            self.room, self.first, self.end = room, 0, kept
        self.room[:, :, :, self.end : self.end + length] = torch.stack([k, v])
