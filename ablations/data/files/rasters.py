"""Images and label maps in files, read by window. They hold no open file, so they pickle and fork freely."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import repeat, starmap
from pathlib import Path
from typing import Any, Self

import numpy as np

from ablations.data.files.access import Stamp, reading, unchanged, version
from ablations.data.files.units import StatedWavelengths
from ablations.data.raster import NO_CODE, Image, Labels, Window
from ablations.errors import InputError

# Floats this large are fill values (-3.4e38, NetCDF's 9.97e36), even where the file rounds or omits the tag.
LARGEST_VALUE = 1e36
CACHED_VALUES = 2**17
READ_BYTES = 2**24
SKIPPED_BYTES = 2**13  # reading through a gap of this size costs about as much as one more seek
BUFFER_BYTES = 2**18  # stays in the processor's cache while the wanted values are picked from it

# Gives [len(bands), height, width] in the stored type; a masked array if the file has a mask.
Source = Callable[[Window, np.ndarray], np.ndarray]
Array = Callable[[tuple[slice, ...]], np.ndarray]  # takes one slice for each axis, with a start and a stop


@dataclass(kw_only=True, eq=False)
class FileImage(Image):
    """Each format's reader makes one from the stored values, and then adds what the file says of them."""

    source: Source
    no_data: tuple[float, ...] = ()
    scaling: np.ndarray | None = None  # [2, bands]: scale and offset, unless they change nothing
    stated_wavelengths: StatedWavelengths | None = None  # until `open_image` has checked them
    chunk: tuple[int, int] | None = None  # the rows and columns that any read must decode together
    stamp: Stamp | None = None  # of the file that holds the values

    @classmethod
    def of(cls, path: Path, source: Source, dtype: np.dtype, shape: Sequence[int], axes: str = "brc") -> Self:
        """`axes` has a letter for each axis of `shape`: band, row, column, or - for one that is dropped."""
        size = {"b": 1} | dict(zip(axes, shape, strict=True))
        sizes: dict[str, Any] = {"bands": size["b"], "rows": size["r"], "columns": size["c"]}
        return cls(name=str(path), dtype=dtype.name, source=source, stamp=Stamp.of(path), **sizes)

    def scale_and_offset(self) -> np.ndarray:
        return np.repeat([[1.0], [0.0]], self.bands, axis=1) if self.scaling is None else self.scaling

    def set_scaling(self, scale: Any, offset: Any) -> None:
        """Each is one number, or one for each band."""
        scaling = np.array([np.broadcast_to(part, self.bands) for part in (scale, offset)], float)
        self.scaling = interned(scaling.tobytes()).reshape(2, -1) if (scaling != [[1], [0]]).any() else None

    def read_stored(self, window: Window, bands: np.ndarray) -> np.ndarray:
        with unchanged(self.stamp), reading(self.name):
            return self.source(window, bands)

    def is_no_data(self, stored: np.ndarray) -> np.ndarray:
        masked, values = np.ma.getmask(stored), np.ma.getdata(stored)
        found: list = [] if masked is np.ma.nomask else [masked]
        if values.dtype.kind == "f":
            found.append(~(np.abs(values) < LARGEST_VALUE))
        for mark in self.no_data:
            # As an integer, a mark is compared in the stored type: exactly, and faster.
            found.append(values == (int(mark) if values.dtype.kind in "iu" and mark % 1 == 0 else mark))
        return reduce(np.logical_or, found) if found else np.zeros_like(values, bool)

    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        bands = np.asarray(bands, np.intp)
        values = np.empty((len(bands), window.height, window.width), np.float32)
        if not bands.size:
            return values
        stored = self.read_stored(window, bands)
        # A few rows at a time stay in the processor's cache while their axes are reordered.
        step = max(1, CACHED_VALUES // (len(bands) * window.width))
        with np.errstate(over="ignore", invalid="ignore"):
            for row in range(0, window.height, step):
                source, target = stored[:, row : row + step], values[:, row : row + step]
                target[...] = source
                if (missing := self.is_no_data(source)).any():
                    target[missing] = np.nan
        if self.scaling is not None:
            scale, offset = self.scaling[:, bands, None, None]
            values = (values * scale + offset).astype(np.float32)
        return values


@dataclass(kw_only=True, eq=False)
class FileLabels(Labels):
    image: FileImage  # of one band

    def read(self, window: Window) -> np.ndarray:
        def refuse(wrong: np.ndarray, fault: str) -> None:
            if wrong.any():
                row, column = np.argwhere(wrong)[0]
                raise InputError(
                    f"{self.name} has {values[row, column]!s} at row {window.row + row}, "
                    f"column {window.column + column}, which {fault}. "
                    "Save the class codes as integers, and resample them only by nearest neighbour."
                )

        stored = self.image.read_stored(window, np.zeros(1, np.intp))[0]
        with np.errstate(over="ignore", invalid="ignore"):
            missing = self.image.is_no_data(stored)
        values = np.where(missing, stored.dtype.type(0), np.ma.getdata(stored))
        if self.image.scaling is not None:
            scale, offset = self.image.scaling[:, 0]
            values = np.where(missing, 0, values.astype(float) * scale + offset)
            fault = f"is not an integer, by the file's scale of {scale:g} and offset of {offset:g}"
            refuse(~np.isclose(values, np.rint(values), 1e-6, 0), fault)
            values = np.rint(values)
        if values.dtype.kind == "f":
            refuse(values != np.rint(values), "is not an integer")
            largest = 2 ** (np.finfo(values.dtype).nmant + 1)
            refuse(np.abs(values) > largest, f"{values.dtype.name} cannot hold exactly")
        elif values.dtype.kind == "u":
            refuse(values > np.iinfo(np.int64).max, "is beyond int64")
        return np.where(missing, NO_CODE, values.astype(np.int64, order="C"))


@lru_cache(maxsize=64)
def interned(values: bytes) -> np.ndarray:
    """One read-only float64 array for all the chips of a sensor."""
    return np.frombuffer(values, np.float64)


def zeros_in(values: Any) -> tuple[int, ...]:
    """The bad bands, from a list of flags or wavelengths that has 0 for each."""
    return tuple(np.flatnonzero(np.equal(values, 0)).tolist())


@dataclass(frozen=True, slots=True)
class RawCube:
    """A source of uncompressed values in C order. It maps no pages, which would count as memory in use."""

    file: Path | int  # or a descriptor, which stays open
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    axes: str  # as in `FileImage.of`
    padding: int = 0  # bytes between two slices of the first axis

    def __call__(self, window: Window, bands: np.ndarray) -> np.ndarray:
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


def read_array(array: Array, axes: str, itemsize: int, window: Window, bands: np.ndarray) -> np.ndarray:
    """The source for an array that is read by slices. `axes` is as in `FileImage.of`."""

    def read_block(block: Window, first: int, last: int) -> np.ndarray:
        slices = dict(zip("brc-", (slice(first, last + 1), *block.slices, slice(0, 1)), strict=True))
        order = sorted(range(len(axes)), key=lambda axis: "-brc".index(axes[axis]))
        return array(tuple(slices[axis] for axis in axes)).transpose(order).reshape(-1, *block[2:])

    first, last = int(bands.min()), int(bands.max())
    span = last + 1 - first
    if axes.lstrip("-")[0] == "b" and span > 2 * len(bands):
        return np.concatenate([read_block(window, band, band) for band in bands.tolist()])
    chosen = slice(None) if np.array_equal(bands, np.arange(first, last + 1)) else bands - first
    # Unwanted bands lie between the wanted ones, so a large window is read a few rows at a time.
    height = max(1, READ_BYTES // (span * window.width * itemsize))
    blocks = [read_block(block, first, last)[chosen] for block in window.tiles(height, window.width)]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)


def read_whole(decode: Callable[..., Any], path: Path, arguments: tuple = (), index: Any = ...) -> Any:
    """`decode(path, *arguments)[index]`. The cache is here, so that a raster holds and pickles no values."""
    return _decoded(decode, path, arguments, version(path))[index]


@lru_cache(maxsize=2)  # a scene and its labels
def _decoded(decode: Callable[..., Any], path: Path, arguments: tuple, _version: object) -> Any:
    return decode(path, *arguments)
