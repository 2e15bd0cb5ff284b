"""Images and label maps, read by window wherever they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

NO_CODE = np.iinfo(np.int64).min  # a label map's no-data; every other integer may be a class code


class Window(NamedTuple):
    row: int
    column: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.row, self.row + self.height), slice(self.column, self.column + self.width)

    @property
    def ranges(self) -> tuple[tuple[int, int], ...]:
        """As rasterio takes a window."""
        return (self.row, self.row + self.height), (self.column, self.column + self.width)

    def tiles(self, height: int, width: int) -> Iterator["Window"]:
        """Cover this window in row-major order; tiles at the far edges are smaller."""
        bottom, right = self.row + self.height, self.column + self.width
        for row in range(self.row, bottom, height):
            for column in range(self.column, right, width):
                yield Window(row, column, min(height, bottom - row), min(width, right - column))


@dataclass(kw_only=True, eq=False)
class Raster(ABC):
    name: str  # what messages call it: the path, for a file
    rows: int
    columns: int
    georeferencing: dict[str, Any] | None = None  # keyword arguments of `rasterio.open`
    start: tuple[int, int] | None = None  # its first row and column in the image that it was cut from

    @property
    def extent(self) -> Window:
        return Window(0, 0, self.rows, self.columns)


@dataclass(kw_only=True, eq=False)
class Image(Raster):
    """A cube, with its bands in stored order and none dropped."""

    bands: int
    dtype: str  # as stored
    wavelengths_nm: np.ndarray | None = None  # [bands]
    bad_bands: tuple[int, ...] = ()  # those that the file itself flags
    resolution_m: float | None = None

    @abstractmethod
    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        """float32 [len(bands), height, width], NaN where there is no data. The window lies inside."""


@dataclass(kw_only=True, eq=False)
class Labels(Raster):
    @abstractmethod
    def read(self, window: Window) -> np.ndarray:
        """int64 [height, width] class codes, NO_CODE where there is no data."""


def description(raster: Raster, kind: type[Raster] = Image) -> dict[str, Any]:
    """The fields that every raster of that kind has, to make another like this one."""
    return {field.name: getattr(raster, field.name) for field in fields(kind)}


@dataclass(kw_only=True, eq=False)
class MemoryImage(Image):
    cube: np.ndarray  # float32 [bands, rows, columns]

    @classmethod
    def of(cls, name: str, cube: np.ndarray, dtype: str = "float32", **stated: Any) -> Self:
        bands, rows, columns = cube.shape
        return cls(name=name, bands=bands, rows=rows, columns=columns, dtype=dtype, cube=cube, **stated)

    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        return self.cube[bands, *window.slices]


@dataclass(kw_only=True, eq=False)
class MemoryLabels(Labels):
    codes: np.ndarray  # int64 [rows, columns]

    @classmethod
    def of(cls, name: str, codes: np.ndarray) -> Self:
        return cls(name=name, rows=codes.shape[0], columns=codes.shape[1], codes=codes)

    def read(self, window: Window) -> np.ndarray:
        return self.codes[window.slices]
