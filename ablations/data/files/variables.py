"""Files of bare arrays: which one is meant, and which of its axes holds the bands."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ablations.data.files.access import check_complete
from ablations.data.files.stored import Arranged, Array, Contents, RawCube, StatedWavelengths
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
NAMED_IN_MESSAGES = 8

Load = Callable[[str], np.ndarray]  # a whole array, by its name


class Entry(NamedTuple):
    """An array in a file's table of contents."""

    name: str
    shape: tuple[int, ...]  # as its author saw it
    numeric: bool
    pixel_axis: int | None = None  # of the matrix that is stored in place of this image

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def group(self) -> str:
        return self.name.rpartition("/")[0]


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What the caller knows. Without `cube`, a label map is wanted."""

    cube: bool
    variable: str | None = None
    band_axis: str | None = None
    wavelength_count: int | None = None
    label_shape: tuple[int, int] | None = None

    @property
    def key(self) -> str:
        return "data.variable" if self.cube else "data.labels_variable"


@dataclass(frozen=True, kw_only=True)
class Variable:
    array: Array | RawCube
    shape: tuple[int, ...]  # as its author saw it
    dtype: np.dtype
    transposed: bool = False  # stored in Fortran order
    from_matlab: bool = False
    band_axis: int | None = None  # where the layout leaves no doubt
    dimensions: tuple[str, ...] = ()
    wavelengths: tuple[StatedWavelengths, ...] = ()  # the lists in the file, the likeliest first


def times(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "one value"


def kept_axes(shape: tuple[int, ...], count: int) -> list[int]:
    """Drop axes of length 1, such as a single date, until `count` are left or none can go."""
    single = [axis for axis, length in enumerate(shape) if length == 1]
    return [axis for axis in range(len(shape)) if axis not in single[: max(0, len(shape) - count)]]


def candidates(entries: list[Entry], wanted: Wanted) -> list[Entry]:
    count = 3 if wanted.cube else 2
    fitting = [entry for entry in entries if entry.numeric and len(kept_axes(entry.shape, count)) == count]
    if wanted.variable is not None:
        name = str(wanted.variable).strip("/")
        endings = f"/{name}", f"/{name.replace('.', '/')}"  # MATLAB writes hsi.Data
        exact = [entry for entry in fitting if entry.name == name]
        return exact or [entry for entry in fitting if f"/{entry.name}".endswith(endings)]
    if not wanted.cube:  # MATLAB stores numbers and lists as 2-D too
        return [entry for entry in fitting if len([n for n in entry.shape if n > 1]) == 2]
    fitting = [entry for entry in fitting if entry.pixel_axis is None] or fitting
    return [entry for entry in fitting if not ANCILLARY_NAME.search(entry.base_name)] or fitting


def choose(path: Path, entries: list[Entry], wanted: Wanted) -> Entry:
    kind = "cube (3-D array of numbers)" if wanted.cube else "label map (2-D array of numbers)"
    fitting = candidates(entries, wanted)
    if wanted.variable is not None:
        kind += f" named {str(wanted.variable).strip('/')}"
    elif not fitting and not wanted.cube:
        fitting = [entry for entry in entries if entry.numeric and len(kept_axes(entry.shape, 2)) == 2]
    if len(fitting) > 1:
        raise InputError(
            f"{path} holds several candidates: {_listing(fitting)}. Choose one with {wanted.key}=NAME.",
            (wanted.key,),
        )
    if not fitting:
        key = wanted.key if wanted.variable is not None else "data.image" if wanted.cube else "data.labels"
        matrix = wanted.cube and path.suffix.lower() == ".mat"
        raise InputError(
            f"{path} holds no {kind}, only {_listing(entries) or 'empty groups'}. Check {key}."
            + (" A matrix of pixels, column by column, needs nRow and nCol beside it." if matrix else ""),
            (key,),
        )
    return fitting[0]


def _listing(entries: list[Entry]) -> str:
    largest = sorted(entries, key=lambda entry: -np.prod(entry.shape, dtype=float))[:NAMED_IN_MESSAGES]
    names = [f"{entry.name} ({times(entry.shape) if entry.numeric else 'not numbers'})" for entry in largest]
    return ", ".join(names) + (
        f" and {len(entries) - len(largest)} more" if len(entries) > len(largest) else ""
    )


def lists(entries: list[Entry]) -> list[Entry]:
    vectors = (entry for entry in entries if entry.numeric and len(kept_axes(entry.shape, 1)) == 1)
    return [entry for entry in vectors if max(entry.shape) < 2**16]


def look_like_wavelengths(values: np.ndarray) -> bool:
    """Rather than the numbers of bands."""
    known = values[values > 0]
    return bool(known.size and (known.min() >= 300 or (known % 1).any()))


def wavelength_entries(entries: list[Entry], cube: Entry, load: Load) -> list[Entry]:
    """Lists that are named so, the nearest first. Then any that alone could be meant, such as `bands`."""
    groups = set(Path(cube.name).parents)
    named = sorted(
        (entry for entry in lists(entries) if WAVELENGTH_NAME.fullmatch(entry.base_name)),
        key=lambda entry: (-len(groups & set(Path(entry.name).parents)), entry.name.count("/")),
    )
    likely = [
        entry
        for entry in lists(entries)
        if LIKELY_WAVELENGTH_NAME.fullmatch(entry.base_name)
        and max(entry.shape) in cube.shape
        and look_like_wavelengths(load(entry.name))
    ]
    lengths = [max(entry.shape) for entry in likely]
    return named + [entry for entry in likely if lengths.count(max(entry.shape)) == 1]


def bad_bands(entries: list[Entry], cube: Entry, bands: int, load: Load) -> tuple[int, ...]:
    """From a list of good bands anywhere in the file, unless it lies beside another cube."""
    others = {entry.group for entry in entries if len(entry.shape) >= 3} - {cube.group}
    for entry in lists(entries):
        if entry.base_name in GOOD_BAND_NAMES and entry.group not in others and max(entry.shape) == bands:
            return tuple(np.flatnonzero(load(entry.name) == 0).tolist())
    return ()


def arrange(path: Path, variable: Variable, wanted: Wanted) -> tuple[Contents, str]:
    """The variable as a cube, and the letters of its axes as its author saw them."""
    kept = kept_axes(variable.shape, 3 if wanted.cube else 2)
    letters = ["r", "c"]
    if wanted.cube:
        names = tuple(variable.dimensions[axis] for axis in kept) if variable.dimensions else ()
        squeezed = replace(variable, shape=tuple(variable.shape[axis] for axis in kept), dimensions=names)
        letters.insert(_band_axis(path, squeezed, wanted), "b")
    axes = "".join(letters[kept.index(axis)] if axis in kept else "-" for axis in range(len(variable.shape)))
    lengths = {"b": 1} | dict(zip(axes, variable.shape, strict=True))
    # A list of another length is kept too, so that the mismatch is reported.
    listed = sorted(variable.wavelengths, key=lambda stated: len(stated.values) != lengths["b"])
    array, order = variable.array, axes[::-1] if variable.transposed else axes
    source = (
        replace(array, axes=order) if isinstance(array, RawCube) else Arranged(array, order, variable.dtype)
    )
    contents = Contents(source, lengths["b"], lengths["r"], lengths["c"], variable.dtype)
    contents.wavelengths = listed[0] if listed else None
    return contents, axes


def _band_axis(path: Path, variable: Variable, wanted: Wanted) -> int:
    shape = variable.shape
    if variable.band_axis is not None:
        return variable.band_axis
    if wanted.band_axis is not None:
        return BAND_AXES[wanted.band_axis]
    named = [axis for axis, name in enumerate(variable.dimensions) if BAND_DIMENSION.fullmatch(name)]
    if len(named) == 1:
        return named[0]
    listed = [len(stated.values) for stated in variable.wavelengths]
    counts = [wanted.wavelength_count] if wanted.wavelength_count else listed
    by_labels = [axis for axis in range(3) if shape[:axis] + shape[axis + 1 :] == wanted.label_shape]
    by_count = [axis for axis in range(3) if shape[axis] in counts]
    # Two matching sizes are stronger evidence than one. The middle is rare, so it loses every tie.
    fitting = [axis for axis in by_labels if axis in by_count] or by_labels or by_count
    if fitting == [1] and (by_labels or not (variable.from_matlab or wanted.label_shape)):
        return 1
    fitting = [axis for axis in fitting if axis != 1] or [0, 2]
    if len(fitting) == 1 or variable.from_matlab:
        return fitting[-1]
    if wanted.wavelength_count and not by_count:
        raise InputError(
            f"{path} is {times(shape)}, but data.wavelengths lists {wanted.wavelength_count} wavelengths. "
            "List one for each band.",
            ("data.wavelengths",),
        )
    choices = (
        f"data.band_axis={name} for {shape[axis]} bands of {times(shape[:axis] + shape[axis + 1 :])} pixels"
        for name, axis in BAND_AXES.items()
    )
    raise InputError(
        f"{path} is {times(shape)}, and nothing says which axis holds the bands. "
        f"Set {', or '.join(choices)}.",
        ("data.band_axis",),
    )


def open_npy(path: Path, wanted: Wanted) -> Contents:
    npy = np.lib.format
    with path.open("rb") as file:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(file)
        array = RawCube(path, file.tell(), shape[::-1] if fortran else shape, dtype)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds pickled objects, which are never loaded. Save a plain array of numbers."
        )
    check_complete(path, array.end)
    choose(path, [Entry("an array", shape, dtype.kind in "biufc")], wanted)
    return arrange(path, Variable(array=array, shape=shape, dtype=dtype, transposed=fortran), wanted)[0]
