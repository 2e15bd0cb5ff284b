"""Files of bare arrays: which one is meant, and which of its axes holds the bands."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ablations.console import listing
from ablations.data.files.access import check_complete
from ablations.data.files.rasters import FileImage, RawCube, read_array, zeros_in
from ablations.data.files.units import StatedWavelengths
from ablations.errors import InputError

WAVELENGTH_NAME = re.compile(
    r"((band_?)?cent(er|re|ral)_?|radiation_)?(wave_?lengths?|wavelen|waves?|wvl|wls?|lambda)(_?(nm|um))?"
    r"|band_?cent(er|re)s?",
    re.I,
)
BAND_DIMENSION = re.compile(rf"{WAVELENGTH_NAME.pattern}|.*(band|channel|spectral|wavelength).*", re.I)
LIKELY_WAVELENGTH_NAME = re.compile(r"bands?|(?!.*(good|fwhm|width|bandpass|unc|err)).*wave_?length.*", re.I)
GOOD_BAND_NAMES = ("good_wavelengths", "bbl")
ANCILLARY_NAME = re.compile(r"uncert|(?<![a-z])(unc|err(or)?|qual(ity)?|masks?|flags?|rgb)(?![a-z])", re.I)
BAND_AXES = {"first": 0, "middle": 1, "last": 2}

Load = Callable[[str], np.ndarray]  # a whole array, by its name


class Wanted(NamedTuple):
    """What the caller knows of the array that it wants."""

    key: str  # data.image or data.labels
    variable: str | None = None
    band_axis: str | None = None
    wavelength_count: int | None = None
    label_shape: tuple[int, int] | None = None

    @property
    def cube(self) -> bool:
        return self.key == "data.image"

    @property
    def variable_key(self) -> str:
        return "data.variable" if self.cube else "data.labels_variable"


class Variable(NamedTuple):
    """An array in a file."""

    name: str
    shape: tuple[int, ...]  # as its author saw it
    array: Any  # the `Array` that reads it
    numeric: bool = True
    transposed: bool = False  # stored in Fortran order
    from_matlab: bool = False
    folded: bool = False  # stored as a matrix of pixels

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]

    def kept_axes(self, count: int) -> list[int]:
        """Drop axes of length 1, such as a single date, until `count` are left or none can go."""
        single = [axis for axis, length in enumerate(self.shape) if length == 1]
        dropped = single[: max(0, len(self.shape) - count)]
        return [axis for axis in range(len(self.shape)) if axis not in dropped]


def with_axes(variables: list[Variable], count: int) -> list[Variable]:
    return [one for one in variables if one.numeric and len(one.kept_axes(count)) == count]


def candidates(variables: list[Variable], wanted: Wanted) -> list[Variable]:
    fitting = with_axes(variables, 3 if wanted.cube else 2)
    if wanted.variable is not None:
        name = str(wanted.variable).strip("/")
        endings = f"/{name}", f"/{name.replace('.', '/')}"  # MATLAB writes hsi.Data
        exact = [variable for variable in fitting if variable.name == name]
        return exact or [variable for variable in fitting if f"/{variable.name}".endswith(endings)]
    if not wanted.cube:  # MATLAB stores numbers and lists as 2-D too
        return [variable for variable in fitting if sum(length > 1 for length in variable.shape) == 2]
    fitting = [variable for variable in fitting if not variable.folded] or fitting
    return [variable for variable in fitting if not ANCILLARY_NAME.search(variable.base_name)] or fitting


def choose(path: Path, variables: list[Variable], wanted: Wanted) -> Variable:
    kind = "cube (3-D array of numbers)" if wanted.cube else "label map (2-D array of numbers)"
    fitting, key = candidates(variables, wanted), wanted.variable_key
    if wanted.variable is not None:
        kind += f" named {wanted.variable}"
    elif not fitting and not wanted.cube:
        fitting = with_axes(variables, 2)
    if len(fitting) > 1:
        raise InputError(f"{path} has the candidates {_listing(fitting)}. Choose with {key}=NAME.", (key,))
    if fitting:
        return fitting[0]
    key = wanted.key if wanted.variable is None else key
    message = f"{path} holds no {kind}, only {_listing(variables) or 'empty groups'}. Check {key}."
    if wanted.cube and path.suffix.lower() == ".mat":
        message += " A matrix of pixels, column by column, needs nRow and nCol beside it."
    raise InputError(message, (key,))


def _times(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "one value"


def _listing(variables: list[Variable]) -> str:
    largest = sorted(variables, key=lambda variable: -math.prod(variable.shape))
    return listing(
        (f"{one.name} ({_times(one.shape) if one.numeric else 'not numbers'})" for one in largest), 9
    )


def vectors(variables: list[Variable]) -> list[Variable]:
    return [variable for variable in with_axes(variables, 1) if max(variable.shape) < 2**16]


def look_like_wavelengths(values: np.ndarray) -> bool:
    """Whether the values are wavelengths rather than the numbers of bands."""
    known = values[values > 0]
    return bool(known.size and (known.min() >= 300 or (known % 1).any()))


def wavelength_names(variables: list[Variable], cube: Variable, load: Load) -> list[str]:
    """Lists that are named so, the nearest first. Then any that alone could be meant, such as `bands`."""
    groups = set(Path(cube.name).parents)
    named = [vector.name for vector in vectors(variables) if WAVELENGTH_NAME.fullmatch(vector.base_name)]
    named.sort(key=lambda name: (-len(groups & set(Path(name).parents)), name.count("/")))
    lengths = {
        vector.name: max(vector.shape)
        for vector in vectors(variables)
        if LIKELY_WAVELENGTH_NAME.fullmatch(vector.base_name)
        and max(vector.shape) in cube.shape
        and look_like_wavelengths(load(vector.name))
    }
    return named + [name for name, length in lengths.items() if [*lengths.values()].count(length) == 1]


def bad_bands(variables: list[Variable], cube: Variable, bands: int, load: Load) -> tuple[int, ...]:
    """From a list of good bands anywhere in the file, unless it lies beside another cube."""
    others = {Path(one.name).parent for one in variables if len(one.shape) >= 3} - {Path(cube.name).parent}
    for one in vectors(variables):
        if (
            one.base_name in GOOD_BAND_NAMES
            and Path(one.name).parent not in others
            and max(one.shape) == bands
        ):
            return zeros_in(load(one.name))
    return ()


def arrange(
    path: Path,
    variable: Variable,
    dtype: np.dtype,
    wanted: Wanted,
    wavelengths: Sequence[StatedWavelengths] = (),
    dimensions: Sequence[str] = (),
) -> tuple[FileImage, str]:
    """The variable as an image, and the letters of its axes in stored order.

    `wavelengths` are the lists in the file, the likeliest first. `dimensions` name the axes.
    """
    kept, letters = variable.kept_axes(3 if wanted.cube else 2), ["r", "c"]
    if wanted.cube:
        squeezed = variable._replace(shape=tuple(variable.shape[axis] for axis in kept))
        names = [name for axis, name in enumerate(dimensions) if axis in kept]
        letters.insert(_band_axis(path, squeezed, wanted, names, wavelengths), "b")
    axes = "".join(letters[kept.index(axis)] if axis in kept else "-" for axis in range(len(variable.shape)))
    order = axes[::-1] if variable.transposed else axes
    source = partial(read_array, variable.array, order, dtype.itemsize)
    image = FileImage.of(path, source, dtype, variable.shape, axes)
    # A list of another length is kept too, so that the mismatch is reported.
    image.stated_wavelengths = min(wavelengths, key=lambda one: len(one.values) != image.bands, default=None)
    return image, order


def _band_axis(path: Path, variable: Variable, wanted: Wanted, names: list[str], lists: Sequence) -> int:
    """`names` are those of the three axes, and `lists` are the file's lists of wavelengths."""
    shape, given = variable.shape, wanted.wavelength_count
    if variable.folded:
        return 2
    if wanted.band_axis is not None:
        return BAND_AXES[wanted.band_axis]
    if len(named := [axis for axis, name in enumerate(names) if BAND_DIMENSION.fullmatch(name)]) == 1:
        return named[0]
    grids = [shape[:axis] + shape[axis + 1 :] for axis in range(3)]
    by_labels = [axis for axis in range(3) if grids[axis] == wanted.label_shape]
    counts = [given] if given else [len(stated.values) for stated in lists]
    by_count = [axis for axis in range(3) if shape[axis] in counts]
    # Two matching sizes are stronger evidence than one. The middle is rare, so it loses every tie.
    fitting = [axis for axis in by_labels if axis in by_count] or by_labels or by_count
    if fitting == [1] and (by_labels or not (variable.from_matlab or wanted.label_shape)):
        return 1
    fitting = [axis for axis in fitting if axis != 1] or [0, 2]
    if len(fitting) == 1 or variable.from_matlab:
        return fitting[-1]
    found = f"{path} is {_times(shape)}"
    if given and not by_count:
        fault = f"data.wavelengths lists {given} wavelengths"
        raise InputError(f"{found}, but {fault}. List one for each band.", ("data.wavelengths",))
    choices = ", or ".join(
        f"data.band_axis={name} for {shape[axis]} bands of {_times(grids[axis])} pixels"
        for name, axis in BAND_AXES.items()
    )
    raise InputError(f"{found}, and nothing names its band axis. Set {choices}.", ("data.band_axis",))


def open_npy(path: Path, wanted: Wanted) -> FileImage:
    npy = np.lib.format
    with path.open("rb") as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
        (shape, fortran, dtype), start = read_header(file), file.tell()
    if dtype.hasobject:
        raise InputError(f"{path} holds pickled objects, which are never loaded. Save an array of numbers.")
    check_complete(path, start + math.prod(shape) * dtype.itemsize)
    variable = choose(path, [Variable("an array", shape, None, dtype.kind in "biufc", fortran)], wanted)
    image, axes = arrange(path, variable, dtype, wanted)
    image.source = RawCube(path, start, shape[::-1] if fortran else shape, dtype, axes)
    return image
