"""HDF5, and the formats built on it: NetCDF-4 with its CF conventions, and MATLAB v7.3."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ablations.data.files import matlab, missions, variables
from ablations.data.files.access import check_whole, close_pooled, pooled
from ablations.data.files.attributes import Attributes, text
from ablations.data.files.gdal import open_dataset
from ablations.data.files.rasters import FileImage, zeros_in
from ablations.data.files.units import LENGTH_UNIT, StatedWavelengths
from ablations.data.files.variables import LIKELY_WAVELENGTH_NAME, WAVELENGTH_NAME, Load, Variable, Wanted
from ablations.data.raster import Window
from ablations.errors import InputError

CHUNK_CACHE_BYTES = 2**26
FOLDED_COLUMNS = 64  # of a matrix of pixels, to unpack at a time
# What NetCDF leaves in a variable that names no fill value. Those of floats are too large to be values.
NETCDF_FILLS = {"int16": -32767, "uint16": 65535, "int32": -2147483647, "uint32": 4294967295}
EASTWARD = re.compile(r"x|lon|longitude|easting|projection_x_coordinate|degrees?_?e(ast)?", re.I)
METRES = {"m": 1, "metre": 1, "meter": 1, "metres": 1, "meters": 1, "km": 1000}


@contextmanager
def _open(path: Path, name: str) -> Iterator[Any]:
    import h5py

    with h5py.File(path, "r", rdcc_nbytes=CHUNK_CACHE_BYTES, rdcc_nslots=10_007) as file:
        yield file[name]


def _read(path: Path, name: str, dtype: np.dtype, index: tuple[slice, ...]) -> np.ndarray:
    with pooled(_open, path, name) as dataset:
        return dataset[index].view(dtype)


def open_hdf5(path: Path, wanted: Wanted) -> FileImage:
    close_pooled()  # the file may have been written again, and HDF5 answers from the cache of any open handle
    with _open(path, "/") as root:
        found = _variables(path, root)
        names = [variable.name for variable in found]
        joined = missions.prisma_cubes(names) if wanted.variable is None else str(wanted.variable).split("+")
        if len(joined) < 2 or not wanted.cube or any("+" in name for name in names):
            return _open_variable(path, root, found, wanted)
        each = (wanted._replace(variable=name, wavelength_count=None) for name in joined)
        parts = [_open_variable(path, root, found, part) for part in each]
    if len(sizes := dict.fromkeys(f"{part.rows} x {part.columns}" for part in parts)) > 1:
        raise InputError(
            f"The cubes {' and '.join(joined)} in {path} have {' and '.join(sizes)} pixels, so they cannot "
            "be joined. Choose one with data.variable=NAME.",
            ("data.variable",),
        )
    return _join(parts)


def _join(parts: list[FileImage]) -> FileImage:
    """The bands of several cubes of one size, such as those of a sensor's two spectrometers."""
    image = replace(parts[0], bands=0, bad_bands=(), no_data=(), stated_wavelengths=None)
    image.source = partial(_read_joined, [replace(part, scaling=None) for part in parts])
    image.dtype = np.result_type(*(part.dtype for part in parts)).name
    lists = []
    for part in parts:
        image.bad_bands += tuple(image.bands + band for band in part.bad_bands)
        image.bands += part.bands
        if part.stated_wavelengths and len(part.stated_wavelengths.values) == part.bands:
            lists.append(part.stated_wavelengths)
    image.set_scaling(*np.hstack([part.scale_and_offset() for part in parts]))
    if len(lists) == len(parts):
        image.stated_wavelengths = lists[0]._replace(values=np.hstack([stated.values for stated in lists]))
    return image


def _read_joined(parts: list[FileImage], window: Window, bands: np.ndarray) -> np.ndarray:
    values = np.empty((len(bands), window.height, window.width), np.float32)
    for part in parts:
        inside = (bands >= 0) & (bands < part.bands)
        values[inside], bands = part.read(window, bands[inside]), bands - part.bands
    return values


def _variables(path: Path, root: Any) -> list[Variable]:
    import h5py

    def note(name: str, item: Any) -> None:
        # MATLAB keeps the insides of cells under #refs#.
        if isinstance(item, h5py.Dataset) and name[0] != "#" and not _is_bare_dimension(item):
            kind, shape = _attribute(item, "MATLAB_class"), item.shape or ()
            numeric = item.dtype.kind in "biufc" and (not kind or kind in matlab.MATLAB_NUMBERS)
            array, flipped = partial(_read, path, name, _dtype(item)), is_matlab or bool(kind)
            found.append(Variable(name, shape[::-1] if flipped else shape, array, numeric, flipped, flipped))

    is_matlab, found = path.suffix.lower() == ".mat", list[Variable]()
    root.visititems(note)
    return matlab.fold(found, lambda name: root[name][()]) if is_matlab else found


def _dtype(dataset: Any) -> np.dtype:
    unsigned = dataset.dtype.kind == "i" and _attribute(dataset, "_Unsigned").lower() == "true"
    return np.dtype(dataset.dtype.str.replace("i", "u")) if unsigned else dataset.dtype


def _open_variable(path: Path, root: Any, found: list[Variable], wanted: Wanted) -> FileImage:
    def load(name: str) -> np.ndarray:
        return root[name][()]

    variable = variables.choose(path, found, wanted)
    dataset, where = root[variable.name], f"{variable.name} in {path}"
    _check_chunks(dataset, where)
    lists = list(_wavelength_lists(dataset, variable, found, load)) if wanted.cube else []
    dimensions = [] if variable.from_matlab else _dimension_names(dataset)
    image, axes = variables.arrange(path, variable, _dtype(dataset), wanted, lists, dimensions)
    if variable.folded:
        image.chunk = image.rows, FOLDED_COLUMNS
    else:
        chunk = dict(zip(axes, dataset.chunks or (), strict=False))
        image.chunk = chunk.get("r", 1), chunk.get("c", image.columns)
        _locate(image, dataset, *(_dimension_scales(dataset)[axes.index(axis)] for axis in "rc"))

    stated = Attributes(dataset.attrs, where)
    stated.describe(image)
    image.no_data = image.no_data or _unwritten(dataset)
    if wanted.cube:
        image.bad_bands = variables.bad_bands(found, variable, image.bands, load)
        for name in filter(variables.GOOD_BAND_NAMES.__contains__, dataset.attrs):
            image.bad_bands = zeros_in(stated.numbers(name, image.bands))
        matlab.select_bands(image, found, load)
        missions.describe_hdf5(image, dataset)
    return image


def _check_chunks(dataset: Any, where: str) -> None:
    from h5py import h5z

    if dataset.chunks:
        size = math.prod(dataset.chunks) * dataset.dtype.itemsize
        check_whole(f"Each chunk of {where}", size, "Save it with smaller chunks.")
    creation = dataset.id.get_create_plist()
    for code, _, _, name in map(creation.get_filter, range(creation.get_nfilters())):
        if not h5z.filter_avail(code):
            raise InputError(
                f"{where} is compressed by the HDF5 filter {name.decode(errors='replace') or code}, which is "
                "not installed. Save it with gzip, or set HDF5_PLUGIN_PATH to the filter's folder."
            )


def _dimension_names(dataset: Any) -> list[str]:
    if missions.PRISMA_CUBE.fullmatch(dataset.name):
        return ["rows", "bands", "columns"]
    return [axis.label or (_base_name(axis[0]) if len(axis) else "") for axis in dataset.dims]


def _wavelength_lists(dataset: Any, cube: Variable, found: list, load: Load) -> Iterator[StatedWavelengths]:
    """The cube's own coordinates and attributes, the lists along its dimensions, then the file's others."""

    def stated(item: Any) -> StatedWavelengths:
        return StatedWavelengths(_unpacked(item), _attribute(item, "units"))

    def in_attributes(item: Any) -> Iterator[StatedWavelengths]:
        for name in filter(WAVELENGTH_NAME.fullmatch, item.attrs):
            if (values := np.ravel(item.attrs[name])).dtype.kind in "iuf":
                yield StatedWavelengths(values, _attribute(item, "wavelength_units"))

    scales = [scale for scale in _dimension_scales(dataset) if scale is not None]
    for scale in scales:
        name = _base_name(scale)
        in_length = "band" in name.lower() and re.fullmatch(LENGTH_UNIT, _attribute(scale, "units"), re.I)
        if not _is_bare_dimension(scale) and (WAVELENGTH_NAME.fullmatch(name) or in_length):
            yield stated(scale)
    yield from in_attributes(dataset)
    named = [dataset.file[name] for name in variables.wavelength_names(found, cube, load)]
    for item in (dataset.file[vector.name] for vector in variables.vectors(found) if scales):
        names = _base_name(item), _attribute(item, "standard_name")
        likely = item in named or any(map(LIKELY_WAVELENGTH_NAME.fullmatch, names))
        along = likely and (names[0] in map(_base_name, scales) or _dimension_scales(item)[0] in scales)
        if along and variables.look_like_wavelengths(_unpacked(item)):
            yield stated(item)
    yield from map(stated, named)
    yield from in_attributes(dataset.parent)


def _unwritten(dataset: Any) -> tuple[float, ...]:
    """What fills the parts that were never written, unless it could as well be a value."""
    from h5py import h5d

    if dataset.id.get_create_plist().fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED:
        return ()
    fill = np.array(dataset.fillvalue, dataset.dtype)
    marks = fill.itemsize > 1 and (fill.real < 0 or fill == NETCDF_FILLS.get(fill.dtype.name))
    return (fill.view(_dtype(dataset)).item(),) if marks else ()


def _attribute(item: Any, name: str) -> str:
    return text(item.attrs.get(name))


def _base_name(item: Any) -> str:
    return item.name.rpartition("/")[2]


def _is_bare_dimension(item: Any) -> bool:
    """NetCDF keeps a dummy array for each dimension that has no values."""
    return "not a netCDF variable" in _attribute(item, "NAME")


def _dimension_scales(dataset: Any) -> list[Any]:
    return [dimension[0] if len(dimension) else None for dimension in dataset.dims]


def _unpacked(item: Any) -> np.ndarray:
    """A list of coordinates, with its own scale applied and 0 for its fill value."""
    values, stated = np.ravel(item[()]), Attributes(item.attrs, f"{item.name} in {item.file.filename}")
    scale, offset = stated.scaling()
    known = ~np.isin(values, stated.no_data(values.dtype.name))
    return np.where(known, values if scale == 1 and offset == 0 else values * scale + offset, 0)


def _locate(image: FileImage, dataset: Any, rows: Any, columns: Any) -> None:
    """Georeference the image by its grid mapping, and the evenly spaced coordinates of its pixels."""
    from rasterio import CRS, Affine

    crs, stated = _grid_mapping(dataset)
    if any(scale is None or _is_bare_dimension(scale) for scale in (rows, columns)):
        if crs and len(stated) == 6:
            image.georeferencing = {"transform": Affine.from_gdal(*map(float, stated)), "crs": crs}
        return
    units = [_attribute(scale, "units").lower() for scale in (rows, columns)]
    if not crs and all(re.fullmatch(r"degrees?_?(n|e|north|east)", unit) for unit in units):
        crs = CRS.from_epsg(4326).to_wkt()
    if not crs and not METRES.keys() >= {*units}:
        return
    grid = []
    for scale, unit in zip((rows, columns), units, strict=True):
        centres = _unpacked(scale).astype(np.float64) * METRES.get(unit, 1)
        step = (centres[-1] - centres[0]) / max(1, len(centres) - 1)
        even = np.linspace(centres[0], centres[-1], len(centres))
        if not step or not np.allclose(centres, even, 0, abs(step) / 4):
            return
        grid.append((float(step), float(centres[0] - step / 2)))
    (down, top), (across, left) = grid
    names = _base_name(rows), *(_attribute(rows, key) for key in ("axis", "standard_name", "units"))
    turned = any(map(EASTWARD.fullmatch, names))  # the rows run east
    transform = Affine(0, down, top, across, 0, left) if turned else Affine(across, 0, left, 0, down, top)
    image.georeferencing = {"transform": transform} | ({"crs": sys.intern(crs)} if crs else {})
    if not crs:
        image.resolution_m = round(abs(down * across) ** 0.5, 6)


def _grid_mapping(dataset: Any) -> tuple[str, list[str]]:
    """The CRS as WKT and the numbers of GDAL's GeoTransform. Each is empty if the file does not state it."""
    from rasterio.errors import RasterioIOError

    # It lies in the variable's group or above. The attribute may go on to list axes, as in `crs: x y`.
    names = re.findall(r"[^\s:]+", _attribute(dataset, "grid_mapping"))[:1] or ["crs", "spatial_ref"]
    paths = (str(group / name) for group in PurePosixPath(dataset.name).parents for name in names)
    if (mapping := next((dataset.file[path] for path in paths if path in dataset.file), None)) is None:
        return "", []
    crs = _attribute(mapping, "crs_wkt") or _attribute(mapping, "spatial_ref")
    if not crs and "grid_mapping_name" in mapping.attrs:  # it is given by parameters, which GDAL interprets
        name = f'NETCDF:"{dataset.file.filename}":{dataset.name}'
        with suppress(RasterioIOError), open_dataset(name, driver="netCDF") as opened:  # or plain HDF5
            crs = opened.crs.to_wkt() if opened.crs else ""
    return crs, _attribute(mapping, "GeoTransform").split()
