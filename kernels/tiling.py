"""Tiles: how tokens are laid out in them, and what a selector may know of them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor


class _Lazy:
    """`functools.cached_property` without its lock, which `torch.compile` cannot trace."""

    def __init__(self, make: Callable[[Any], Tensor]) -> None:
        self.make, self.__doc__ = make, make.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, tiles: Any, owner: type | None = None) -> Tensor:
        if tiles is None:
            return self  # type: ignore[return-value]
        setattr(tiles, self.name, summary := self.make(tiles))
        return summary


class Tiles:
    """T tiles of queries or keys, without gradients. Summaries are of real tokens, in fp32, and lazy."""

    def __init__(self, tokens: Tensor, sizes: Tensor, frames: Tensor, places: Tensor) -> None:
        self.tokens = tokens.detach()  # [B,H,T,S,D]: the real tokens, then zeros
        self.sizes = sizes  # [T]: how many are real
        self.frames = frames  # [T]: the first frame that each tile covers
        self.places = places  # [T]: its number among the tiles that begin in that frame

    def __len__(self) -> int:
        return len(self.sizes)

    def rows(self, rows: slice) -> "Tiles":
        return SomeTiles(self, torch.arange(rows.start, rows.stop, device=self.sizes.device))

    @_Lazy
    def real(self) -> Tensor:
        """[T,S]: which slots hold a token."""
        return torch.arange(self.tokens.shape[3], device=self.sizes.device) < self.sizes[:, None]

    @_Lazy
    def means(self) -> Tensor:
        """[B,H,T,D]."""
        return self.tokens.sum(3, dtype=torch.float32) / self.sizes[:, None]

    @_Lazy
    def minima(self) -> Tensor:
        """[B,H,T,D]."""
        return self.tokens.where(self.real[..., None], torch.inf).amin(3).float()

    @_Lazy
    def maxima(self) -> Tensor:
        """[B,H,T,D]."""
        return self.tokens.where(self.real[..., None], -torch.inf).amax(3).float()


def _copied(name: str, axis: int) -> _Lazy:
    return _Lazy(lambda some: getattr(some._source, name).index_select(axis, some.numbers))


class SomeTiles(Tiles):
    """The tiles with these numbers. It copies what is asked for, so writing to it harms nothing."""

    def __init__(self, source: Tiles, numbers: Tensor) -> None:
        self._source, self.numbers = source, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    sizes, frames, places, real = (_copied(name, 0) for name in ("sizes", "frames", "places", "real"))
    tokens, means, minima, maxima = (_copied(name, 2) for name in ("tokens", "means", "minima", "maxima"))


def tile_numbers(grid: Sequence[int], tile: Sequence[int]) -> Tensor:
    """The number of the tile that holds each token: [frames, rows, columns]."""
    return (Tiling(grid, tile, 1, torch.get_default_device()).slot_of_token // prod(tile)).view(*grid)


class Tiling:
    """`copies` grids in a row, each tiled on its own. A tile's real tokens come first, then zeros.

    The tables are arithmetic on the device, so a compiled graph builds them with no copy from the host.
    """

    def __init__(self, grid: Sequence[int], tile: Sequence[int], copies: int, device: torch.device) -> None:
        counts = [(length + step - 1) // step for length, step in zip(grid, tile, strict=True)]
        self.slots, self.tiles_in_frame, self._depth = prod(tile), counts[1] * counts[2], tile[0]
        self.padded = prod(counts) * self.slots != prod(grid)
        self._counts, self._tile = (copies * counts[0], *counts[1:]), tuple(tile)

        # Axis by axis: each tile's size, each token's tile, and the token's slot in that tile.
        sizes = torch.ones(copies, dtype=torch.int64, device=device)
        numbers, slots = torch.arange(copies, device=device), torch.zeros_like(sizes)
        for length, step, count in zip(grid, tile, counts, strict=True):
            extents = (length - step * torch.arange(count, device=device)).clamp(max=step)
            along = torch.arange(length, device=device)
            sizes = sizes[..., None] * extents
            numbers = numbers[..., None] * count + along // step
            slots = slots[..., None] * extents[along // step] + along % step
        self.sizes = sizes.flatten().int()  # [T]
        self.slot_of_token = (numbers * self.slots + slots).flatten()  # [L]
        tiles = torch.arange(len(self.sizes), device=device)
        self._frames = tiles // self.tiles_in_frame % counts[0] * tile[0]
        self._places = tiles % self.tiles_in_frame

    def tiles_in_chunk(self, chunk: int) -> int:
        return chunk // self._depth * self.tiles_in_frame

    def tile(self, tokens: Tensor) -> Tensor:
        """[B,H,L,D] -> [B,H,T*S,D]."""
        if not self.padded:
            axes = [length for pair in zip(self._counts, self._tile, strict=True) for length in pair]
            return tokens.unflatten(2, axes).permute(0, 1, 2, 4, 6, 3, 5, 7, 8).flatten(2, 7)
        batch, heads, _, width = tokens.shape
        tiled = tokens.new_zeros(batch, heads, len(self.sizes) * self.slots, width)
        return tiled.index_copy_(2, self.slot_of_token, tokens)

    def untile(self, tiled: Tensor) -> Tensor:
        """[B,H,T*S,D] -> [B,H,L,D]."""
        if not self.padded:
            boxes = tiled.unflatten(2, (*self._counts, *self._tile))
            return boxes.permute(0, 1, 2, 5, 3, 6, 4, 7, 8).flatten(2, 7)
        return tiled.index_select(2, self.slot_of_token)

    def summarise(self, tiled: Tensor) -> Tiles:
        """What a selector sees of [B,H,T*S,D]."""
        return Tiles(tiled.unflatten(2, (-1, self.slots)), self.sizes, self._frames, self._places)


class _TilingCache:
    """Builds each `Tiling` once, except in a compiled graph, which holds its arithmetic."""

    def __init__(self) -> None:
        # Autograd could not save a table that was first built during an evaluation under inference_mode.
        self._cached = lru_cache(maxsize=256)(torch.inference_mode(False)(lambda *layout: Tiling(*layout)))
        self.cache_clear = self._cached.cache_clear

    def __call__(self, grid: Sequence[int], tile: Sequence[int], copies: int, device: torch.device) -> Tiling:
        build = Tiling if torch.compiler.is_compiling() else self._cached
        return build(tuple(grid), tuple(tile), copies, device)


cached_tiling = _TilingCache()
