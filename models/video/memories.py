"""The attention paths of a layer: a sliding window, top-k tiles, and the controls for those."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations import kernels
from ablations.kernels.block_sparse import attend
from ablations.kernels.selection import Causality, random_tiles
from ablations.kernels.selectors import find_selector
from ablations.kernels.tiling import cached_tiling
from ablations.models.initialisation import derive_seed

PHILOX_STEP = 4  # a CUDA generator's offset moves in multiples of this
# The most queries of one copy that a GPU's masked call takes. Its fused kernels compute the masked pairs
# too, and beyond this those cost more than the calls that they save. On a CPU they always do.
MASKED_TOKENS = {"cuda": 1024}

Grid = tuple[int, int, int]  # frames, rows and columns of tokens


class Cache(Protocol):
    def read(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend from one chunk to the past and to itself, and remember nothing."""

    def commit(self, k: Tensor, v: Tensor) -> None:
        """Add a clean chunk to the past."""


class Memory(nn.Module, ABC):
    beside_window = True  # false leaves the layer without its short-term path

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, grid: Grid, chunk: int) -> Tensor:
        """Teacher forcing: [B,H,2L,D] -> [B,H,2L,D], the clean copy first."""

    @abstractmethod
    def new_cache(self, frame: tuple[int, int], chunk: int) -> Cache:
        """What gives the outputs of `forward` one chunk at a time."""

    @abstractmethod
    def flops(self, grid: Grid, chunk: int, dim: int) -> int:
        """Twice the multiplications of one sample's matrix products in `forward`."""


def no_memory() -> None:
    """The long path of `memory=window`: none."""


class DenseCache:
    """Dense attention, one chunk at a time. It keeps the last `tokens` keys and values, or all.

    Like `LtmCache`, it writes a chunk into a buffer: copying the past at each read would skew their times.
    """

    def __init__(self, tokens: int | None) -> None:
        self.tokens = tokens
        self.buffer = torch.empty(0)  # [2,B,H,capacity,D]: keys and values
        self.first = self.end = 0  # where the past lies in it

    def read(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.write(k, v)
        return F.scaled_dot_product_attention(q, *self.buffer[:, :, :, self.first : self.end + k.shape[2]])

    def commit(self, k: Tensor, v: Tensor) -> None:
        self.write(k, v)
        self.end += k.shape[2]
        if self.tokens is not None:
            self.first = max(self.end - self.tokens, self.first)

    def write(self, k: Tensor, v: Tensor) -> None:
        batch, heads, length, width = k.shape
        if not self.end or self.end + length > self.buffer.shape[3]:
            kept = self.end - self.first
            buffer = k.new_empty(2, batch, heads, 2 * (kept + length), width)
            if kept:
                buffer[:, :, :, :kept] = self.buffer[:, :, :, self.first : self.end]
            self.buffer, self.first, self.end = buffer, 0, kept
        self.buffer[:, :, :, self.end : self.end + length] = torch.stack([k, v])


class DenseMemory(Memory):
    """Dense attention to the current chunk and the clean frames before it."""

    window: int | None = None  # the number of those frames; None is all

    def spans(self, frames: int, chunk: int) -> Iterator[tuple[slice, slice]]:
        """For each chunk, the earlier frames that it sees, and its frames."""
        for start in range(0, frames, chunk):
            first = 0 if self.window is None else max(start - self.window, 0)
            yield slice(first, start), slice(start, min(start + chunk, frames))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, grid: Grid, chunk: int) -> Tensor:
        """A call for one chunk needs no mask, so no pair is computed only to be thrown away.

        Small chunks share one masked call on a GPU, where the calls would take longer than their work.
        """
        (batch, heads, _, width), tokens = q.shape, grid[1] * grid[2]
        group = chunk * max(MASKED_TOKENS.get(q.device.type, 0) // (chunk * tokens), 1)  # frames in one call
        q, k, v = (x.reshape(batch * heads, 2, -1, width) for x in (q, k, v))
        # Split once: the backward pass of each slice would fill a tensor of the whole length.
        keys, values = (x.split(tokens, dim=2) for x in (k, v))
        clean_keys, clean_values = (x[:, :1].expand_as(x).split(tokens, dim=2) for x in (k, v))
        outputs, groups = [], q.split(group * tokens, dim=2)
        for queries, (past, now) in zip(groups, self.spans(grid[0], group), strict=True):
            mask = None
            if group > chunk:  # a query sees earlier chunks among the clean frames, and its chunk in `now`
                past = slice(past.start, now.stop)
                frames = torch.arange(now.stop * tokens, device=q.device) // tokens  # of each token
                starts = frames[now.start * tokens :] // chunk * chunk
                back = starts[:, None] - frames[past.start * tokens :]
                earlier = back > 0 if self.window is None else (back > 0) & (back <= self.window)
                mask = torch.cat([earlier, starts[:, None] == starts], dim=1)
            seen = torch.cat(clean_keys[past] + keys[now], 2), torch.cat(clean_values[past] + values[now], 2)
            outputs.append(F.scaled_dot_product_attention(queries, *seen, attn_mask=mask))
        return torch.cat(outputs, dim=2).reshape(batch, heads, -1, width)

    def new_cache(self, frame: tuple[int, int], chunk: int) -> Cache:
        return DenseCache(self.window and self.window * frame[0] * frame[1])

    def flops(self, grid: Grid, chunk: int, dim: int) -> int:
        spans = self.spans(grid[0], chunk)
        pairs = sum((now.stop - now.start) * (now.stop - past.start) for past, now in spans)  # of frames
        return 4 * dim * 2 * pairs * (grid[1] * grid[2]) ** 2  # over both copies


class SlidingWindow(DenseMemory):
    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window


class RecordingCache(kernels.LtmCache):
    """On request, it keeps a read's lists of tiles [B,H,T,K] and their mass recall [B,H]."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.chosen: list[Tensor] = []
        self.recalls: list[Tensor] = []
        self.record_next = False  # recall takes the time of dense attention

    def read(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self.record_next:
            self.record_next = False
            options |= {"on_select": self.chosen.append, "on_recall": self.recalls.append}
        return super().read(q, k, v, **options)


class TileMemory(Memory):
    """Each tile of queries attends to the `topk` allowed tiles that `select` ranks highest."""

    cache_class = RecordingCache

    def __init__(
        self, *, topk: int, tile: Sequence[int], backend: str = "auto", select: str = "mean"
    ) -> None:
        super().__init__()
        kernels.check_settings(tile=tile, topk=topk, backend=backend)
        self.topk, self.tile, self.backend = topk, tuple(tile), backend
        self.select, self.selector = select, find_selector(select)

    def layout(self, grid: Grid, chunk: int) -> dict[str, Any]:
        return {"grid": grid, "tile": self.tile, "topk": self.topk, "chunk": chunk, "teacher_forcing": True}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, grid: Grid, chunk: int) -> Tensor:
        return kernels.ltm_attention(
            q, k, v, **self.layout(grid, chunk), backend=self.backend, select=self.selector
        )

    def new_cache(self, frame: tuple[int, int], chunk: int) -> Cache:
        tiles = {"tile": self.tile, "topk": self.topk, "select": self.selector}
        return self.cache_class(frame=frame, chunk=chunk, backend=self.backend, **tiles)

    def flops(self, grid: Grid, chunk: int, dim: int) -> int:
        layout = self.layout(grid, chunk)
        return 4 * dim * kernels.attended_pairs(**layout) + kernels.ranking_flops(self.select, dim, **layout)

    def padding_flops(self, grid: Grid, chunk: int, heads: int, head_dim: int, backend: str) -> int:
        """What that back end does beyond `flops`."""
        layout = self.layout(grid, chunk)
        counted = 4 * head_dim * kernels.attended_pairs(**layout)
        return heads * (kernels.kernel_flops(backend, head_dim, **layout) - counted)

    def tile_density(self, grid: Grid, chunk: int) -> float:
        return kernels.tile_density(**self.layout(grid, chunk))


class LoneTileMemory(TileMemory):
    """Top-k tiles without the window: a chunk sees even itself only through the tiles that it chooses."""

    beside_window = False


class RandomCache(RecordingCache):
    """Each chunk draws from a separate stream, so it keeps its tiles over its denoising steps."""

    seed: int | None = None

    def read(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self.seed is None:
            self.seed = draw_seed(q.device)
        return super().read(q, k, v, generator=chunk_generator(self.seed, self.frames, q.device))


class RandomMemory(TileMemory):
    """As many tiles, chosen by chance."""

    cache_class = RandomCache

    def __init__(self, *, topk: int, tile: Sequence[int], backend: str = "auto") -> None:
        super().__init__(topk=topk, tile=tile, backend=backend)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, grid: Grid, chunk: int) -> Tensor:
        # `ltm_attention` draws from a generator that it is handed, and such a draw does not compile.
        kernels.check_settings(tile=self.tile, topk=self.topk, chunk=chunk)
        tiling = cached_tiling(grid, self.tile, 2, q.device)
        q, k, v = tiling.tile(q), tiling.tile(k), tiling.tile(v)
        keys = tiling.summarise(k)
        causality = Causality(keys, chunk, teacher_forcing=True, tiles_in_chunk=tiling.tiles_in_chunk(chunk))
        lists = random_tiles((*q.shape[:2], len(keys), len(keys)), self.topk, None, q.device, causality)
        return tiling.untile(attend(q, k, v, lists, tiling.sizes, self.backend))

    def flops(self, grid: Grid, chunk: int, dim: int) -> int:
        return 4 * dim * kernels.attended_pairs(**self.layout(grid, chunk))


def draw_seed(device: torch.device) -> int:
    if device.type != "cuda":
        return int(torch.randint(2**31, (), device=device))
    # Reading a number off the GPU would wait for it. Its generator's position in the stream is on the host.
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + PHILOX_STEP)
    return derive_seed(generator.initial_seed(), offset)


def chunk_generator(seed: int, first_frame: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed + first_frame)
