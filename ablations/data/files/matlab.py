"""MATLAB: files before v7.3, and what the unmixing benchmarks store in files of any version."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ablations.data.files import variables
from ablations.data.files.access import check_whole
from ablations.data.files.attributes import normalised
from ablations.data.files.rasters import Array, FileImage, read_whole
from ablations.data.files.units import StatedWavelengths
from ablations.data.files.variables import Load, Variable, Wanted

MATLAB_NUMBERS = {"double": 8, "single": 4, "logical": 1, "sparse": 8} | {
    f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)
}  # bytes for each class
SEARCHED_CELLS = 64


def open_matlab(path: Path, wanted: Wanted) -> FileImage:
    from scipy.io import whosmat

    def load(name: str) -> np.ndarray:
        """Past the cache, which holds the cube, unless it lies in a struct or a cell too."""
        return _read(path, name) if "/" in name else _arrays(path, name)[name]

    def variable(name: str, shape: tuple[int, ...], numeric: bool = True) -> Variable:
        return Variable(name, shape, partial(_read, path, name), numeric, from_matlab=True)

    listed, fix = whosmat(path), "Save it with -v7.3, which is read by window."
    found = fold([variable(name, shape, kind in MATLAB_NUMBERS) for name, shape, kind in listed], load)
    if not variables.candidates(found, wanted):  # a struct or a cell must be loaded to be listed
        for name in (name for name, _, kind in listed if kind in ("struct", "cell")):
            check_whole(f"{name} in {path}", path.stat().st_size, fix)
            found += fold([variable(key, item.shape) for key, item in _arrays(path, name).items()], load)
    chosen = variables.choose(path, found, wanted)
    item_bytes = next((MATLAB_NUMBERS[kind] for name, _, kind in listed if name == chosen.name), 0)
    check_whole(f"{chosen.name} in {path}", math.prod(chosen.shape) * item_bytes, fix)
    lists = [StatedWavelengths(load(key).ravel()) for key in variables.wavelength_names(found, chosen, load)]
    image = variables.arrange(path, chosen, _read(path, chosen.name).dtype, wanted, lists)[0]
    image.bad_bands = variables.bad_bands(found, chosen, image.bands, load)
    select_bands(image, found, load)
    return image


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


def fold(found: list[Variable], load: Load) -> list[Variable]:
    """Where a file has nRow and nCol, a matrix with that many pixels on one side stands for an image."""
    scalars = (one for one in found if one.numeric and math.prod(one.shape) == 1)
    names = {normalised(scalar.base_name).removesuffix("s"): scalar.name for scalar in scalars}
    if not {"nrow", "ncol"} <= names.keys():
        return found
    rows, columns = (int(load(names[key]).item()) for key in ("nrow", "ncol"))

    def as_image(matrix: Variable) -> Variable:
        if len(matrix.shape) != 2 or rows * columns not in matrix.shape or min(rows, columns) < 2:
            return matrix
        pixels_first = matrix.shape[1] != rows * columns
        bands = matrix.shape[1 if pixels_first else 0]
        array = partial(_read_folded, matrix.array, pixels_first != matrix.transposed, rows)
        shape = (rows, columns, bands) if bands > 1 else (rows, columns)
        return matrix._replace(shape=shape, array=array, transposed=False, folded=True)

    return [as_image(variable) for variable in found]


def _read_folded(matrix: Array, pixels_first: bool, height: int, index: tuple[slice, ...]) -> np.ndarray:
    """Read a matrix of pixels, listed column by column, as [rows, columns, bands] or [rows, columns]."""
    rows, columns, bands = (*index, slice(0, 1))[:3]
    pixels = slice(columns.start * height, columns.stop * height)
    block = matrix((pixels, bands)) if pixels_first else matrix((bands, pixels)).T
    cube = block.reshape(columns.stop - columns.start, height, -1)[:, rows].swapaxes(0, 1)
    return cube if len(index) == 3 else cube[..., 0]


def select_bands(image: FileImage, found: list[Variable], load: Load) -> None:
    """SlectBands numbers the sensor's good bands from 1. The cube holds those, or all of the sensor's."""
    if not any(variable.name == "SlectBands" and variable.numeric for variable in found):
        return
    good, stated = load("SlectBands").ravel().astype(int) - 1, image.stated_wavelengths
    if good.min() < 0 or (np.diff(good) <= 0).any():
        return
    if good[-1] < image.bands:
        image.bad_bands = tuple(np.setdiff1d(np.arange(image.bands), good).tolist())
    elif len(good) == image.bands and stated and len(stated.values) > good[-1]:
        image.stated_wavelengths = stated._replace(values=np.asarray(stated.values)[good])
