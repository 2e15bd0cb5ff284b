"""MATLAB: files before v7.3, and what the unmixing benchmarks store in files of any version."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ablations.data.files.access import check_whole
from ablations.data.files.attributes import plain
from ablations.data.files.stored import Array, Contents, RawCube, StatedWavelengths, read_whole
from ablations.data.files.variables import (
    Entry,
    Load,
    Variable,
    Wanted,
    arrange,
    bad_bands,
    candidates,
    choose,
    wavelength_entries,
)

MATLAB_NUMBERS = {"double": 8, "single": 4, "logical": 1, "sparse": 8} | {
    f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)
}  # bytes for each class
GRID_NAMES = (("nrow", "nrows"), ("ncol", "ncols"))
SEARCHED_CELLS = 64


def open_matlab(path: Path, wanted: Wanted) -> Contents:
    from scipy.io import whosmat

    def load(name: str) -> np.ndarray:
        return _arrays(path, name)[name] if "/" not in name else _read(path, name)

    listed = whosmat(path)
    entries = fold([Entry(name, shape, kind in MATLAB_NUMBERS) for name, shape, kind in listed], load)
    fix = "Save it with -v7.3, which is read by window."
    if not candidates(entries, wanted):  # a struct or a cell must be loaded to be listed
        for name in (name for name, _, kind in listed if kind in ("struct", "cell")):
            check_whole(f"{name} in {path}", path.stat().st_size, fix)
            arrays = _arrays(path, name)
            entries += fold([Entry(key, item.shape, True) for key, item in arrays.items()], load)
    entry = choose(path, entries, wanted)
    item_bytes = next((MATLAB_NUMBERS[kind] for name, _, kind in listed if name == entry.name), 0)
    check_whole(f"{entry.name} in {path}", math.prod(entry.shape) * item_bytes, fix)
    variable = Variable(
        array=partial(_read, path, entry.name),
        shape=entry.shape,
        dtype=_read(path, entry.name).dtype,
        from_matlab=True,
        wavelengths=tuple(
            StatedWavelengths(load(item.name).ravel()) for item in wavelength_entries(entries, entry, load)
        ),
    )
    contents = arrange(path, folded(variable, entry), wanted)[0]
    contents.bad_bands = bad_bands(entries, entry, contents.bands, load)
    select_bands(contents, entries, load)
    return contents


def _arrays(path: Path, variable: str) -> dict[str, np.ndarray]:
    from scipy.io import loadmat

    return dict(_within(variable, loadmat(path, variable_names=[variable])[variable]))


def _read(path: Path, name: str, index: Any = ...) -> np.ndarray:
    return read_whole(_arrays, path, (name.partition("/")[0],), name)[index]


def _within(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of numbers in a variable, by names such as hsi/info/wavelength or GT/1."""
    from scipy.sparse import issparse

    value = value.toarray() if issparse(value) else np.asarray(value)
    if value.dtype.kind in "biufc":
        yield name, value
    elif value.dtype.hasobject and value.ndim and value.size <= SEARCHED_CELLS:
        for number, item in enumerate(value.ravel("F"), 1):
            prefix = name if value.dtype.names and value.size == 1 else f"{name}/{number}"
            for field in value.dtype.names or ():
                yield from _within(f"{prefix}/{field}", item[field])
            if not value.dtype.names:
                yield from _within(prefix, item)


def fold(entries: list[Entry], load: Load) -> list[Entry]:
    """Where a file has nRow and nCol, a matrix with that many pixels on one side stands for an image."""
    scalars = {plain(one.base_name): one.name for one in entries if one.numeric and math.prod(one.shape) == 1}
    names = [next((scalars[key] for key in keys if key in scalars), None) for keys in GRID_NAMES]
    if not (names[0] and names[1]):
        return entries
    rows, columns = (int(load(name).item()) for name in (names[0], names[1]))

    def as_image(entry: Entry) -> Entry:
        if len(entry.shape) != 2 or rows * columns not in entry.shape or min(rows, columns) < 2:
            return entry
        axis = 1 if entry.shape[1] == rows * columns else 0
        bands = entry.shape[1 - axis]
        return entry._replace(shape=(rows, columns, bands) if bands > 1 else (rows, columns), pixel_axis=axis)

    return [as_image(entry) for entry in entries]


def _read_folded(matrix: Array, pixels_first: bool, height: int, index: tuple[slice, ...]) -> np.ndarray:
    """A matrix of pixels, listed column by column, read as [rows, columns, bands]."""
    rows, columns, bands = index
    pixels = slice(columns.start * height, columns.stop * height)
    block = matrix((pixels, bands)) if pixels_first else matrix((bands, pixels)).T
    return block.reshape(columns.stop - columns.start, height, -1)[:, rows].swapaxes(0, 1)


def folded(variable: Variable, entry: Entry) -> Variable:
    if entry.pixel_axis is None or isinstance(variable.array, RawCube):
        return variable
    array = partial(
        _read_folded, variable.array, (entry.pixel_axis == 0) != variable.transposed, entry.shape[0]
    )
    return replace(variable, array=array, shape=(*entry.shape, 1)[:3], transposed=False, band_axis=2)


def select_bands(contents: Contents, entries: list[Entry], load: Load) -> None:
    """SlectBands numbers the sensor's good bands from 1. The cube holds those, or all of the sensor's."""
    if not any(entry.name == "SlectBands" and entry.numeric for entry in entries):
        return
    good = load("SlectBands").ravel().astype(int) - 1
    if good.min() < 0 or (np.diff(good) <= 0).any():
        return
    if good[-1] < contents.bands:
        contents.bad_bands = tuple(np.setdiff1d(np.arange(contents.bands), good).tolist())
    elif len(good) == contents.bands and (stated := contents.wavelengths) and len(stated.values) > good[-1]:
        contents.wavelengths = stated._replace(values=np.asarray(stated.values)[good])
