"""The long-term path of a layer: top-k tiles, and the controls that it is compared with."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ablations import kernels
from ablations.kernels.block_sparse import attend
from ablations.kernels.selection import Causality, random_tiles
from ablations.kernels.selectors import find_selector
from ablations.kernels.tiling import cached_tiling
from ablations.models.initialisation import derive_seed
from ablations.models.video.dense import DenseCache, Grid, dense_attention, dense_pairs

PHILOX_STEP = 4  # a CUDA generator's offset moves in multiples of this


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


class DenseMemory(Memory):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, grid: Grid, chunk: int) -> Tensor:
        return dense_attention(q, k, v, grid, chunk, window=None)

    def new_cache(self, frame: tuple[int, int], chunk: int) -> Cache:
        return DenseCache(tokens=None)

    def flops(self, grid: Grid, chunk: int, dim: int) -> int:
        return 4 * dim * dense_pairs(grid, chunk, window=None)


class TileCache:
    """A layer's `LtmCache`.

    It keeps its latest read's lists [B,H,T,K] in `chosen`, and their mass recall [B,H] in `recall`.
    """

    def __init__(self, tiles: kernels.LtmCache) -> None:
        self.tiles = tiles
        self.chosen = self.recall = torch.empty(0)
        self.measuring = False  # recall takes the time of dense attention

    def read(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keep = partial(setattr, self, "chosen")
        measure = partial(setattr, self, "recall") if self.measuring else None
        return self.tiles.read(q, k, v, generator=self.generator(q.device), on_select=keep, on_recall=measure)

    def commit(self, k: Tensor, v: Tensor) -> None:
        self.tiles.commit(k, v)

    def generator(self, device: torch.device) -> torch.Generator | None:
        return None


class TileMemory(Memory):
    """Each tile of queries attends to the `topk` allowed tiles that `select` ranks highest."""

    cache_class = TileCache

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
        options: dict[str, Any] = {"backend": self.backend, "select": self.selector}
        return self.cache_class(
            kernels.LtmCache(frame=frame, tile=self.tile, topk=self.topk, chunk=chunk, **options)
        )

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


class RandomCache(TileCache):
    """Each chunk draws from a stream of its own, so it keeps its tiles over its denoising steps."""

    seed: int | None = None

    def generator(self, device: torch.device) -> torch.Generator:
        if self.seed is None:
            self.seed = draw_seed(device)
        return chunk_generator(self.seed, self.tiles.frames, device)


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
    # Reading a number off the GPU would wait for it. Its generator's place in the stream is on the host.
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + PHILOX_STEP)
    return derive_seed(generator.initial_seed(), offset)


def chunk_generator(seed: int, first_frame: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed + first_frame)
