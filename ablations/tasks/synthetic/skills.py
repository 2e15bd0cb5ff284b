"""How each skill's grids are drawn. A column is all the bands of one patch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

UNSCORED = -1

Grids = tuple[np.ndarray, np.ndarray]  # cells [B,C,N,features], and their targets [B,C,N]


@dataclass(frozen=True, kw_only=True)
class Skill(ABC):
    bands: int
    patches: int

    @property
    @abstractmethod
    def classes(self) -> int: ...

    @abstractmethod
    def draw(self, random: np.random.Generator, count: int) -> Grids: ...


@dataclass(frozen=True, kw_only=True)
class SymbolSkill(Skill):
    symbols: int

    @property
    def classes(self) -> int:
        return self.symbols


class Recall(SymbolSkill):
    """A cell holds a value, a key and a query. It must give the value under its query in its column."""

    def draw(self, random: np.random.Generator, count: int) -> Grids:
        shape = count, self.bands, self.patches
        values, queries = random.integers(self.symbols, size=shape), random.integers(self.bands, size=shape)
        keys = random.random(shape).argsort(1)
        holders = np.take_along_axis(keys.argsort(1), queries, 1)
        parts = one_hot(values, self.symbols), one_hot(keys, self.bands), one_hot(queries, self.bands)
        return np.concatenate(parts, -1), np.take_along_axis(values, holders, 1)


class Shift(SymbolSkill):
    """A cell holds a symbol. It must give the symbol one band earlier in its column."""

    def draw(self, random: np.random.Generator, count: int) -> Grids:
        symbols = random.integers(self.symbols, size=(count, self.bands, self.patches))
        targets = np.roll(symbols, 1, axis=1)
        targets[:, 0] = UNSCORED
        return one_hot(symbols, self.symbols), targets


class Parity(Skill):
    """A cell holds its band's bit and its patch's, both under noise. It must give their exclusive or."""

    classes = 2

    def draw(self, random: np.random.Generator, count: int) -> Grids:
        of_band = random.integers(2, size=(count, self.bands, 1))
        of_patch = random.integers(2, size=(count, 1, self.patches))
        signs = 2 * np.stack(np.broadcast_arrays(of_band, of_patch), -1) - 1
        return (signs + random.standard_normal(signs.shape)).astype(np.float32), of_band ^ of_patch


def one_hot(indices: np.ndarray, count: int) -> np.ndarray:
    return np.eye(count, dtype=np.float32)[indices]
