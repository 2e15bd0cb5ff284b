"""Images and label maps from files. They hold no open file, so they pickle, fork and pile up freely."""

import functools
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from ablations.data.files import envi
from ablations.data.files.access import Stamp, check_bands, existing, reading, unchanged
from ablations.data.files.gdal import resolution_in_metres
from ablations.data.files.geotiff import open_geotiff
from ablations.data.files.hdf5 import open_hdf5
from ablations.data.files.matlab import open_matlab
from ablations.data.files.missions import describe_from_xml
from ablations.data.files.png import open_png
from ablations.data.files.stored import Contents, Source
from ablations.data.files.tables import read_wavelengths
from ablations.data.files.units import in_nanometres
from ablations.data.files.variables import BAND_AXES, Wanted, open_npy
from ablations.data.raster import NO_CODE, Image, Labels, Raster, Window
from ablations.errors import InputError

TIFF_SUFFIXES = (".tif", ".tiff")
VARIABLE_SUFFIXES = (".mat", ".h5", ".hdf5", ".he5", ".hdf", ".nc", ".nc4")
RASTER_SUFFIXES = (".hdr", *TIFF_SUFFIXES, *VARIABLE_SUFFIXES, ".npy", ".png")  # ENVI is listed by its header
OLDER_FORMATS = {
    b"CDF": "is NetCDF-3. Convert it with nccopy -k nc4.",
    b"\x0e\x03\x13": "is HDF4. Convert it with h4toh5 or gdal_translate.",
}
# Floats this large are fill values (-3.4e38, NetCDF's 9.97e36), even where the file rounds or omits the tag.
LARGEST_VALUE = 1e36
CACHED_VALUES = 2**17


def _no_data(values: np.ndarray, marks: tuple[float, ...]) -> np.ndarray:
    masked, values = np.ma.getmask(values), np.ma.getdata(values)
    found: list = [] if masked is np.ma.nomask else [masked]
    with np.errstate(over="ignore", invalid="ignore"):
        if values.dtype.kind == "f":
            found.append(~(np.abs(values) < LARGEST_VALUE))
        for mark in marks:
            # As an integer, a mark is compared in the stored type: exactly, and faster.
            found.append(values == (int(mark) if values.dtype.kind in "iu" and mark % 1 == 0 else mark))
    return functools.reduce(np.logical_or, found) if found else np.zeros_like(values, bool)


@dataclass(kw_only=True, eq=False)
class FileRaster(Raster):
    source: Source
    no_data: tuple[float, ...]
    stamp: Stamp | None = None

    @classmethod
    def of(cls, path: Path, contents: Contents, **stated: Any) -> Self:
        shared = {
            field.name: getattr(contents, field.name) for field in fields(FileRaster) if field.name != "name"
        }
        return cls(name=str(path), **shared, **stated)

    def read_stored(self, window: Window, bands: np.ndarray) -> np.ndarray:
        with unchanged(self.stamp), reading(self.name):
            return self.source.read(window, bands)


@dataclass(kw_only=True, eq=False)
class FileImage(FileRaster, Image):
    scaling: np.ndarray | None = None  # [2, bands]: scale and offset
    chunk: tuple[int, int] | None = None

    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        bands = np.asarray(bands, np.intp)
        if not bands.size:
            return np.empty((0, window.height, window.width), np.float32)
        stored = self.read_stored(window, bands)
        values = np.empty(stored.shape, np.float32)
        # A few rows at a time stay in the processor's cache while their axes are reordered.
        step = max(1, CACHED_VALUES // (len(bands) * window.width))
        for row in range(0, window.height, step):
            source, target = stored[:, row : row + step], values[:, row : row + step]
            with np.errstate(over="ignore", invalid="ignore"):
                target[...] = source
            if (missing := _no_data(source, self.no_data)).any():
                target[missing] = np.nan
        if self.scaling is not None:
            scale, offset = self.scaling[:, bands, None, None]
            values = (values * scale + offset).astype(np.float32)
        return values


@dataclass(kw_only=True, eq=False)
class FileLabels(FileRaster, Labels):
    scaling: tuple[float, float] | None  # scale and offset

    def read(self, window: Window) -> np.ndarray:
        stored = self.read_stored(window, np.zeros(1, np.intp))[0]
        missing = _no_data(stored, self.no_data)
        values = np.where(missing, stored.dtype.type(0), np.ma.getdata(stored))
        if self.scaling:
            values = np.where(missing, 0, values.astype(float) * self.scaling[0] + self.scaling[1])
            fault = "is not an integer, by the file's scale of {:g} and offset of {:g}"
            self._refuse(
                window, values, ~np.isclose(values, np.rint(values), 1e-6, 0), fault.format(*self.scaling)
            )
            values = np.rint(values)
        if values.dtype.kind == "f":
            self._refuse(window, values, values != np.rint(values), "is not an integer")
            largest = 2 ** (np.finfo(values.dtype).nmant + 1)
            self._refuse(window, values, np.abs(values) > largest, f"{values.dtype.name} cannot hold exactly")
        elif values.dtype.kind == "u":
            self._refuse(window, values, values > np.iinfo(np.int64).max, "is beyond int64")
        return np.where(missing, NO_CODE, values.astype(np.int64, order="C"))

    def _refuse(self, window: Window, values: np.ndarray, wrong: np.ndarray, fault: str) -> None:
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            raise InputError(
                f"{self.name} has {values[row, column]!s} at row {window.row + row}, "
                f"column {window.column + column}, which {fault}. "
                "Save the class codes as integers, and resample them only by nearest neighbour."
            )


def open_image(
    path: str | Path,
    *,
    variable: str | None = None,
    band_axis: str | None = None,
    wavelengths: str | Path | np.ndarray | None = None,
    label_shape: tuple[int, int] | None = None,
) -> Image:
    """Open a cube, whose reads have the file's scale and offset applied.

    `wavelengths`, a file or values in nm, replaces the image's own. It and `label_shape`, the rows and
    columns of the label map, decide the band axis where neither the format nor `band_axis` does.
    """
    if band_axis not in (None, *BAND_AXES):
        raise InputError(f"data.band_axis={band_axis} is not known. Use first, middle or last.")
    file = existing(path, "data.image")
    if file.suffix.lower() == ".png":
        raise InputError(
            f"{file} is a PNG, which serves only for labels. Give data.image a cube, such as a GeoTIFF.",
            ("data.image",),
        )
    centres = read_wavelengths(wavelengths) if isinstance(wavelengths, str | Path) else wavelengths
    wanted = Wanted(
        cube=True,
        variable=variable,
        band_axis=band_axis,
        wavelength_count=None if centres is None else len(centres),
        label_shape=None if label_shape is None else (label_shape[0], label_shape[1]),
    )
    with reading(file):
        contents = _open(file, wanted)
        check_bands(str(file), contents.bands)
        if centres is None and contents.wavelengths is not None:
            centres = in_nanometres(contents.wavelengths, str(file), contents.bad_bands)
        if centres is not None and len(centres) != contents.bands:
            origin = "the data set" if centres is wavelengths else wavelengths or "the file itself"
            raise InputError(
                f"{file} has {contents.bands} bands, but {origin} lists {len(centres)} wavelengths. "
                "Give data.wavelengths a file with one for each band, bad bands included.",
                ("data.wavelengths",),
            )
        uncalibrated = [] if centres is None else np.flatnonzero(np.equal(centres, 0)).tolist()
        return FileImage.of(
            file,
            contents,
            bands=contents.bands,
            dtype=contents.dtype.name,
            wavelengths_nm=None if centres is None else _shared(np.asarray(centres, np.float64).tobytes()),
            bad_bands=tuple(sorted({*contents.bad_bands, *uncalibrated})),
            resolution_m=resolution_in_metres(contents.georeferencing) or contents.resolution_m,
            chunk=contents.chunk,
            scaling=_shared(contents.scaling.tobytes()).reshape(2, -1) if contents.scaled else None,
        )


def open_labels(path: str | Path, *, variable: str | None = None) -> Labels:
    file = existing(path, "data.labels")
    with reading(file):
        contents = _open(file, Wanted(cube=False, variable=variable))
    if contents.bands != 1:
        raise InputError(
            f"{file} has {contents.bands} bands, but labels are one band of class codes. Check data.labels."
        )
    scaling = tuple(contents.scaling[:, 0].tolist()) if contents.scaled else None
    return FileLabels.of(file, contents, scaling=scaling)


@functools.lru_cache(maxsize=64)
def _shared(values: bytes) -> np.ndarray:
    """One read-only array for all the chips of a sensor."""
    return np.frombuffer(values, np.float64)


def _open(path: Path, wanted: Wanted) -> Contents:
    suffix = path.suffix.lower()
    if suffix in VARIABLE_SUFFIXES:
        contents = _open_variables(path, wanted)
    elif wanted.variable is not None:
        raise InputError(f"{path} has no named variables. Leave {wanted.key} unset.")
    elif suffix == ".npy":
        contents = open_npy(path, wanted)
    elif suffix == ".png":
        contents = open_png(path)
    else:
        contents = _open_with_header(path, wanted)
    if contents.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {contents.dtype.name} values. Save real numbers.")
    if not contents.rows * contents.columns * contents.bands:
        raise InputError(f"{path} holds no values: one of its sizes is 0. Export it again.")
    contents.stamp = contents.stamp or Stamp.of(path)
    return contents


def _open_variables(path: Path, wanted: Wanted) -> Contents:
    import h5py

    with path.open("rb") as file:
        if advice := OLDER_FORMATS.get(file.read(3)):
            raise InputError(f"{path} {advice}")
    older_matlab = path.suffix.lower() == ".mat" and not h5py.is_hdf5(path)
    return open_matlab(path, wanted) if older_matlab else open_hdf5(path, wanted)


def _open_with_header(path: Path, wanted: Wanted) -> Contents:
    """ENVI, or a GeoTIFF, beside which ENVI may have left a header with its wavelengths."""
    header: envi.Header | None
    if path.suffix.lower() == ".hdr":
        header = envi.Header(path)
        path = envi.data_beside(header)
    else:
        header = envi.header_beside(path)
    if path.suffix.lower() in TIFF_SUFFIXES:
        contents = open_geotiff(path, wanted)
        header = header if header and header.describes_tiff else None
    elif header:
        contents = envi.open_envi(path, header)
    else:
        raise InputError(
            f"{path} is in no known format, and has no ENVI header {path.stem}.hdr beside it. "
            "Use ENVI, GeoTIFF (.tif), MATLAB (.mat), HDF5 (.h5), NetCDF-4 (.nc) or .npy."
        )
    contents.stamp = Stamp.of(path)
    if header:
        header.describe_bands(contents)
        header.describe_location(contents)
    if wanted.cube:  # a class map may have inherited these from its image
        if header:
            header.describe_reflectance(contents)
        describe_from_xml(contents, path)
    return contents
