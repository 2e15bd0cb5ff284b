"""Lay tokens out tile by tile, as the kernels want them, and back again."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import torch
from einops import rearrange
from torch import Tensor

from ablations.kernels.settings import tile_boxes
from ablations.kernels.summaries import Tiles

_TOKEN_ORDER = "b h (frames depth rows height columns width) d"
_TILE_ORDER = "b h (frames rows columns depth height width) d"


def tile_numbers(grid: Sequence[int], tile: Sequence[int]) -> Tensor:
    """The number of the tile that holds each token: [frames, rows, columns]."""
    frame, row, column = (torch.arange(length) // step for length, step in zip(grid, tile, strict=True))
    return (frame[:, None, None] * (row[-1] + 1) + row[:, None]) * (column[-1] + 1) + column


class Tiling:
    """`copies` grids in a row, each tiled on its own. A tile's real tokens come first, then zeros."""

    def __init__(self, grid: Sequence[int], tile: Sequence[int], copies: int, device: torch.device) -> None:
        boxes = tile_boxes(grid, tile) * copies
        self.slots = prod(tile)
        sizes = torch.tensor([prod(map(len, box)) for box in boxes], dtype=torch.int32)
        self.sizes = sizes.to(device)  # [T]
        self.first_frames = [box[0].start for box in boxes[: len(boxes) // copies]]  # of one copy's tiles
        self.tiles_in_frame = self.first_frames.count(0)
        self._frames = torch.tensor(self.first_frames * copies, device=device)
        self._places = torch.arange(len(boxes), device=device) % self.tiles_in_frame
        self.padded = len(boxes) * self.slots != copies * prod(grid)

        numbers = tile_numbers(grid, tile).flatten()
        numbers = torch.cat([numbers + copy * len(boxes) // copies for copy in range(copies)])
        # A token's place in the order of tiles, moved on by the padding of all tiles before its own.
        padding = self.slots - sizes
        padding_before = padding.cumsum(0) - padding
        self._slot_of_token = (numbers.argsort(stable=True).argsort() + padding_before[numbers]).to(device)
        self._axes = dict(zip(("depth", "height", "width"), tile, strict=True))
        self._axes.update(rows=grid[1] // tile[1], columns=grid[2] // tile[2])

    def tile(self, tokens: Tensor) -> Tensor:
        """[B,H,L,D] -> [B,H,T*S,D]."""
        if not self.padded:
            return rearrange(tokens, f"{_TOKEN_ORDER} -> {_TILE_ORDER}", **self._axes)
        batch, heads, _, width = tokens.shape
        tiled = tokens.new_zeros(batch, heads, len(self.sizes) * self.slots, width)
        return tiled.index_copy_(2, self._slot_of_token, tokens)

    def untile(self, tiled: Tensor) -> Tensor:
        """[B,H,T*S,D] -> [B,H,L,D]."""
        if not self.padded:
            return rearrange(tiled, f"{_TILE_ORDER} -> {_TOKEN_ORDER}", **self._axes)
        return tiled.index_select(2, self._slot_of_token)

    def summarise(self, tiled: Tensor) -> Tiles:
        """What a selector sees of [B,H,T*S,D]."""
        return Tiles(tiled.unflatten(2, (-1, self.slots)), self.sizes, self._frames, self._places)


@lru_cache(maxsize=256)
def cached_tiling(grid: tuple[int, ...], tile: tuple[int, ...], copies: int, device: torch.device) -> Tiling:
    # Autograd could not save a table that was first built during an evaluation under inference_mode.
    with torch.inference_mode(False):
        return Tiling(grid, tile, copies, device)
