"""What a selector may know of some tiles. Nothing here carries a gradient."""

from collections.abc import Callable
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
    """T tiles of queries or of keys. Each summary is over real tokens, in fp32, and made on first use."""

    def __init__(self, tokens: Tensor, sizes: Tensor, frames: Tensor, places: Tensor) -> None:
        self.tokens = tokens.detach()  # [B,H,T,S,D]: the real tokens, then zeros
        self.sizes = sizes  # [T]: how many are real
        self.frames = frames  # [T]: the first frame that each tile covers
        self.places = places  # [T]: its number among the tiles that begin in that frame

    def __len__(self) -> int:
        return len(self.sizes)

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


class SomeTiles(Tiles):
    """The tiles with these numbers. It copies what is asked for, so writing to it harms nothing."""

    def __init__(self, whole: Tiles, numbers: Tensor) -> None:
        self._whole, self._numbers = whole, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def _take(self, name: str, axis: int) -> Tensor:
        return getattr(self._whole, name).index_select(axis, self._numbers)

    sizes = _Lazy(lambda self: self._take("sizes", 0))
    frames = _Lazy(lambda self: self._take("frames", 0))
    places = _Lazy(lambda self: self._take("places", 0))
    real = _Lazy(lambda self: self._take("real", 0))
    tokens = _Lazy(lambda self: self._take("tokens", 2))
    means = _Lazy(lambda self: self._take("means", 2))
    minima = _Lazy(lambda self: self._take("minima", 2))
    maxima = _Lazy(lambda self: self._take("maxima", 2))
