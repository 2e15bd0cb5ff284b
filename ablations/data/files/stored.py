"""Values as a file stores them, and what the file says about them."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import repeat, starmap
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ablations.data.files.access import Stamp, version
from ablations.data.raster import Window

READ_BYTES = 2**24
SKIPPED_BYTES = 2**13  # reading through a gap of this size costs about as much as one more seek
BUFFER_BYTES = 2**18  # stays in the processor's cache while the wanted values are picked from it

Array = Callable[[tuple[slice, ...]], np.ndarray]  # takes one slice for each axis, with a start and a stop


class Source(Protocol):
    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        """[len(bands), height, width] in the stored type; a masked array if the file has a mask."""


class StatedWavelengths(NamedTuple):
    """Unchecked, since a list from the user may replace them."""

    values: Sequence[Any] | np.ndarray
    unit: str = ""


@dataclass
class Contents:
    source: Source
    bands: int
    rows: int
    columns: int
    dtype: np.dtype
    no_data: tuple[float, ...] = ()
    scale: Any = 1.0  # one number, or one for each band
    offset: Any = 0.0
    wavelengths: StatedWavelengths | None = None
    bad_bands: tuple[int, ...] = ()
    georeferencing: dict[str, Any] | None = None
    chunk: tuple[int, int] | None = None  # the rows and columns that any read must decode together
    resolution_m: float | None = None  # where it is stated apart from a CRS
    start: tuple[int, int] | None = None
    stamp: Stamp | None = None  # of the file that holds the values

    @property
    def scaled(self) -> bool:
        return bool(np.any(np.not_equal(self.scale, 1)) or np.any(self.offset))

    @property
    def scaling(self) -> np.ndarray:
        """[2, bands]: scale and offset."""
        return np.array([np.broadcast_to(part, self.bands) for part in (self.scale, self.offset)], float)


@dataclass(frozen=True, slots=True)
class RawCube:
    """Uncompressed values in C order. Plain reads, since mapped pages would count as the process's memory."""

    file: Path | int  # or a descriptor, which stays open
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    axes: str = ""  # as in `Arranged`
    padding: int = 0  # bytes between two slices of the first axis

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        """A slab is the window's part of a slice of the outer axis. It takes one read, or one a line."""
        axes, item, listed = self.axes.replace("-", "").rjust(3, "b"), self.dtype.itemsize, bands.tolist()
        spanned = listed if axes[0] == "b" else [*range(min(listed), max(listed) + 1)]
        chosen = slice(None) if spanned == listed else bands - spanned[0]
        wanted = dict(zip("brc", (spanned, *starmap(range, window.ranges)), strict=True))
        slabs, lines, line = (wanted[axis] for axis in axes)
        line_stride, line_bytes = self.shape[self.axes.index(axes[2])] * item, len(line) * item
        slab_stride = self.shape[self.axes.index(axes[1])] * line_stride + self.padding
        at_once = line_stride - line_bytes <= SKIPPED_BYTES and len(lines) * line_stride <= READ_BYTES
        offsets = [self.start + at * line_stride + line[0] * item for at in (lines[:1] if at_once else lines)]

        step = line_stride if at_once else line_bytes  # between lines in the buffer
        size = (len(lines) - 1) * step + line_bytes
        count = min(len(slabs), BUFFER_BYTES // size + 1)  # of slabs in the buffer
        buffer, length = np.empty(count * size, np.uint8).data, size // len(offsets)
        targets = [[buffer[at : at + length]] for at in range(0, len(buffer), length)]
        view = np.ndarray((count, len(lines), len(line)), self.dtype, buffer, strides=(size, step, item))
        view, outer = view.transpose(*map(axes.index, "brc")), (slice(None),) * "brc".index(axes[0])
        values = np.empty((len(listed), window.height, window.width), self.dtype)
        with open(self.file, "rb", buffering=0, closefd=isinstance(self.file, Path)) as file:
            for first in range(0, len(slabs), count):
                few = slabs[first : first + count]
                positions = [slab * slab_stride + offset for slab in few for offset in offsets]
                if sum(map(os.preadv, repeat(file.fileno()), targets, positions)) != len(few) * size:
                    raise EOFError("it ends too early")
                values[*outer, first : first + count] = view[*outer, : len(few)][chosen]
        return values


def read_whole(decode: Callable[..., Any], path: Path, arguments: tuple = (), index: Any = ...) -> Any:
    """`decode(path, *arguments)[index]`. The cache is here, so that a raster holds and pickles no values."""
    return _decoded(decode, path, arguments, version(path))[index]


@lru_cache(maxsize=2)  # a scene and its labels
def _decoded(decode: Callable[..., Any], path: Path, arguments: tuple, _version: object) -> Any:
    return decode(path, *arguments)


@dataclass(frozen=True, slots=True)
class Arranged:
    """An array read as a cube. `axes` has a letter for each stored axis: band, row, column, or - to drop."""

    array: Array
    axes: str
    dtype: np.dtype

    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        first, last = int(bands.min()), int(bands.max())
        span = last + 1 - first
        if self.axes.lstrip("-")[0] == "b" and span > 2 * len(bands):
            return np.concatenate([self._block(window, slice(band, band + 1)) for band in bands.tolist()])
        chosen = slice(None) if np.array_equal(bands, np.arange(first, last + 1)) else bands - first
        # Unwanted bands lie between the wanted ones, so a large window is read a few rows at a time.
        height = max(1, READ_BYTES // (span * window.width * self.dtype.itemsize))
        blocks = [
            self._block(block, slice(first, last + 1))[chosen] for block in window.tiles(height, window.width)
        ]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    def _block(self, window: Window, bands: slice) -> np.ndarray:
        parts = dict(zip("brc-", (bands, *window.slices, slice(0, 1)), strict=True))
        block = self.array(tuple(parts[axis] for axis in self.axes))
        order = sorted(range(block.ndim), key=lambda axis: "-brc".index(self.axes[axis]))
        return block.transpose(order).reshape(-1, window.height, window.width)


@dataclass(frozen=True, slots=True)
class Valid:
    """Masks these marks, and the values outside a range."""

    source: Source
    marks: tuple[float, ...]
    low: float = -math.inf
    high: float = math.inf

    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        values = self.source.read(window, bands)
        masked = (values < self.low) | (values > self.high)
        for mark in self.marks:
            masked |= values == mark
        return np.ma.masked_where(masked, values)


@dataclass(frozen=True, slots=True)
class Joined:
    """The bands of several cubes, one after another."""

    sources: tuple[Source, ...]
    starts: tuple[int, ...]  # the first band of each
    dtype: np.dtype

    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        values = np.ma.empty((len(bands), window.height, window.width), self.dtype)
        owners = np.searchsorted(self.starts, bands, side="right") - 1
        for owner in np.unique(owners):
            selected = owners == owner
            values[selected] = self.sources[owner].read(window, bands[selected] - self.starts[owner])
        return values


def join(parts: Sequence[Contents]) -> Contents:
    """Cubes of one size, such as those of a sensor's two spectrometers."""
    *starts, bands = np.cumsum([0, *(part.bands for part in parts)]).tolist()
    dtype = np.result_type(*(part.dtype for part in parts))
    lists = [stated for part in parts if (stated := part.wavelengths) and len(stated.values) == part.bands]
    source = Joined(tuple(Valid(part.source, part.no_data) for part in parts), tuple(starts), dtype)
    joined = replace(parts[0], source=source, bands=bands, dtype=dtype, no_data=(), wavelengths=None)
    joined.scale, joined.offset = np.hstack([part.scaling for part in parts])
    joined.bad_bands = tuple(
        at + band for at, part in zip(starts, parts, strict=True) for band in part.bad_bands
    )
    if len(lists) == len(parts):
        joined.wavelengths = lists[0]._replace(values=np.hstack([stated.values for stated in lists]))
    return joined
