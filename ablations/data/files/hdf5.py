"""HDF5, and the formats built on it: NetCDF-4 with its CF conventions, and MATLAB v7.3."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ablations.data.files import matlab, missions
from ablations.data.files.access import check_whole, close_stale, pooled
from ablations.data.files.attributes import Attributes, text
from ablations.data.files.gdal import open_dataset
from ablations.data.files.stored import Contents, StatedWavelengths, join
from ablations.data.files.units import LENGTH_UNIT
from ablations.data.files.variables import (
    GOOD_BAND_NAMES,
    LIKELY_WAVELENGTH_NAME,
    WAVELENGTH_NAME,
    Entry,
    Variable,
    Wanted,
    arrange,
    bad_bands,
    choose,
    lists,
    look_like_wavelengths,
    wavelength_entries,
)
from ablations.errors import InputError

CHUNK_CACHE_BYTES = 2**26
FOLDED_COLUMNS = 64  # of a matrix of pixels, to unpack at a time
# What NetCDF leaves in a variable that names no fill value. Those of floats are too large to be values.
NETCDF_FILLS = {"int16": -32767, "uint16": 65535, "int32": -2147483647, "uint32": 4294967295}
EASTWARD = re.compile(r"x|lon|longitude|easting|projection_x_coordinate|degrees?_?e(ast)?", re.I)
METRES = {"m": 1, "metre": 1, "meter": 1, "metres": 1, "meters": 1, "km": 1000}


def _read(path: Path, name: str, dtype: np.dtype, index: tuple[slice, ...]) -> np.ndarray:
    with pooled(_open_variable, path, name) as dataset:
        return dataset[index].view(dtype)


def _open_file(path: Path) -> Any:
    import h5py

    return h5py.File(path, "r", rdcc_nbytes=CHUNK_CACHE_BYTES, rdcc_nslots=10_007)


@contextmanager
def _open_variable(path: Path, name: str) -> Iterator[Any]:
    with _open_file(path) as file:
        yield file[name]


def open_hdf5(path: Path, wanted: Wanted) -> Contents:
    close_stale(path)
    with _open_file(path) as file:
        entries = _entries(file)
        names = _joined_names(entries, wanted)
        if len(names) < 2:
            return _open_entry(path, file, entries, wanted)
        parts = [
            _open_entry(path, file, entries, replace(wanted, variable=name, wavelength_count=None))
            for name in names
        ]
    if len(sizes := dict.fromkeys(f"{part.rows} x {part.columns}" for part in parts)) > 1:
        raise InputError(
            f"The cubes {' and '.join(names)} in {path} have {' and '.join(sizes)} pixels, so they cannot be "
            "joined. Choose one with data.variable=NAME.",
            ("data.variable",),
        )
    return join(parts)


def _joined_names(entries: list[Entry], wanted: Wanted) -> list[str]:
    names = [entry.name for entry in entries]
    if not wanted.cube or any("+" in name for name in names):
        return []
    return missions.prisma_cubes(names) if wanted.variable is None else str(wanted.variable).split("+")


def _open_entry(path: Path, file: Any, entries: list[Entry], wanted: Wanted) -> Contents:
    def load(name: str) -> np.ndarray:
        return file[name][()]

    is_matlab = path.suffix.lower() == ".mat"
    entries = matlab.fold(entries, load) if is_matlab else entries
    entry = choose(path, entries, wanted)
    dataset, where = file[entry.name], f"{entry.name} in {path}"
    _check_chunks(dataset, where)
    dtype = dataset.dtype
    if dtype.kind == "i" and attribute(dataset, "_Unsigned").lower() == "true":
        dtype = np.dtype(dtype.str.replace("i", "u"))
    from_matlab = is_matlab or "MATLAB_class" in dataset.attrs
    variable = Variable(
        array=partial(_read, path, entry.name, dtype),
        shape=entry.shape,
        dtype=dtype,
        transposed=from_matlab,
        from_matlab=from_matlab,
        dimensions=() if from_matlab else _dimension_names(dataset),
        wavelengths=tuple(_wavelength_lists(dataset, entry, entries)) if wanted.cube else (),
    )
    contents, axes = arrange(path, matlab.folded(variable, entry), wanted)
    if entry.pixel_axis is None:
        chunk = dict(zip(axes[::-1] if from_matlab else axes, dataset.chunks or (), strict=False))
        contents.chunk = chunk.get("r", 1), chunk.get("c", contents.columns)
        locate(contents, dataset, *(dimension_scales(dataset)[axes.index(axis)] for axis in "rc"))
    else:
        contents.chunk = contents.rows, FOLDED_COLUMNS

    stated = Attributes(dataset.attrs, where)
    contents.no_data = stated.no_data(dtype) or _unwritten(dataset, dtype)
    contents.scale, contents.offset = stated.scaling(contents.bands)
    stated.limit(contents)
    if wanted.cube:
        contents.bad_bands = bad_bands(entries, entry, contents.bands, load)
        for name in filter(GOOD_BAND_NAMES.__contains__, dataset.attrs):
            contents.bad_bands = tuple(np.flatnonzero(stated.numbers(name, (contents.bands,)) == 0).tolist())
        matlab.select_bands(contents, entries, load)
        missions.describe_hdf5(contents, dataset)
    return contents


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


def _entries(file: Any) -> list[Entry]:
    import h5py

    def note(name: str, item: Any) -> None:
        # MATLAB keeps the insides of cells under #refs#.
        if isinstance(item, h5py.Dataset) and name[0] != "#" and not is_bare_dimension(item):
            kind, shape = attribute(item, "MATLAB_class"), item.shape or ()
            numeric = item.dtype.kind in "biufc" and (not kind or kind in matlab.MATLAB_NUMBERS)
            entries.append(Entry(name, shape[::-1] if kind or is_matlab else shape, numeric))

    is_matlab = file.filename.lower().endswith(".mat")
    entries: list[Entry] = []
    file.visititems(note)
    return entries


def _dimension_names(dataset: Any) -> tuple[str, ...]:
    if missions.PRISMA_CUBE.fullmatch(dataset.name):
        return "rows", "bands", "columns"
    return tuple(
        dimension.label or ("" if scale is None else base_name(scale))
        for dimension, scale in zip(dataset.dims, dimension_scales(dataset), strict=True)
    )


def _wavelength_lists(dataset: Any, cube: Entry, entries: list[Entry]) -> Iterator[StatedWavelengths]:
    """The cube's own coordinates and attributes, the lists along its dimensions, then the file's others."""

    def stated(item: Any) -> StatedWavelengths:
        return StatedWavelengths(unpacked(item), attribute(item, "units"))

    scales = [scale for scale in dimension_scales(dataset) if scale is not None]
    for scale in scales:
        name = base_name(scale)
        in_length = "band" in name.lower() and re.fullmatch(LENGTH_UNIT, attribute(scale, "units"), re.I)
        if not is_bare_dimension(scale) and (WAVELENGTH_NAME.fullmatch(name) or in_length):
            yield stated(scale)
    yield from _wavelength_attributes(dataset)
    named = [
        dataset.file[entry.name] for entry in wavelength_entries(entries, cube, lambda n: dataset.file[n][()])
    ]
    for item in (dataset.file[entry.name] for entry in lists(entries) if scales):
        names = base_name(item), attribute(item, "standard_name")
        likely = item in named or any(map(LIKELY_WAVELENGTH_NAME.fullmatch, names))
        along = likely and (names[0] in map(base_name, scales) or dimension_scales(item)[0] in scales)
        if along and look_like_wavelengths(unpacked(item)):
            yield stated(item)
    yield from map(stated, named)
    yield from _wavelength_attributes(dataset.parent)


def _wavelength_attributes(item: Any) -> Iterator[StatedWavelengths]:
    for name in filter(WAVELENGTH_NAME.fullmatch, item.attrs):
        values = np.ravel(item.attrs[name])
        if values.dtype.kind in "iuf":
            yield StatedWavelengths(values, attribute(item, "wavelength_units"))


def _unwritten(dataset: Any, dtype: np.dtype) -> tuple[float, ...]:
    """What fills the parts that were never written, unless it could as well be a value."""
    from h5py import h5d

    if dataset.id.get_create_plist().fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED or dtype.kind == "c":
        return ()
    fill = np.array(dataset.fillvalue, dataset.dtype)
    marks = dtype.itemsize > 1 and (fill < 0 or fill == NETCDF_FILLS.get(dataset.dtype.name))
    return (fill.view(dtype).item(),) if marks else ()


def attribute(item: Any, name: str) -> str:
    return text(item.attrs.get(name))


def base_name(item: Any) -> str:
    return item.name.rpartition("/")[2]


def is_bare_dimension(item: Any) -> bool:
    """NetCDF keeps a dummy array for each dimension that has no values."""
    return "not a netCDF variable" in attribute(item, "NAME")


def dimension_scales(dataset: Any) -> list[Any]:
    return [dimension[0] if len(dimension) else None for dimension in dataset.dims]


def unpacked(item: Any) -> np.ndarray:
    """A list of coordinates, with its own scale applied and 0 for its fill value."""
    values, stated = np.ravel(item[()]), Attributes(item.attrs, f"{item.name} in {item.file.filename}")
    scale, offset = stated.scaling()
    known = ~np.isin(values, stated.no_data(values.dtype))
    return np.where(known, values if scale == 1 and offset == 0 else values * scale + offset, 0)


def locate(contents: Contents, dataset: Any, rows: Any, columns: Any) -> None:
    """From the grid mapping, and the evenly spaced coordinates of pixel centres."""
    from rasterio import Affine
    from rasterio.crs import CRS

    mapping = _grid_mapping(dataset)
    crs = "" if mapping is None else _crs(dataset, mapping)
    if any(scale is None or is_bare_dimension(scale) for scale in (rows, columns)):
        if crs and len(stated := attribute(mapping, "GeoTransform").split()) == 6:
            contents.georeferencing = {"transform": Affine.from_gdal(*map(float, stated)), "crs": crs}
        return
    units = [attribute(scale, "units").lower() for scale in (rows, columns)]
    if not crs and all(re.fullmatch(r"degrees?_?(n|e|north|east)", unit) for unit in units):
        crs = CRS.from_epsg(4326).to_wkt()
    if not crs and not METRES.keys() >= {*units}:
        return
    grid = []
    for scale, unit in zip((rows, columns), units, strict=True):
        centres = unpacked(scale).astype(np.float64) * METRES.get(unit, 1)
        step = (centres[-1] - centres[0]) / max(1, len(centres) - 1)
        even = np.linspace(centres[0], centres[-1], len(centres))
        if not step or not np.allclose(centres, even, 0, abs(step) / 4):
            return
        grid.append((float(step), float(centres[0] - step / 2)))
    (down, top), (across, left) = grid
    names = base_name(rows), *(attribute(rows, key) for key in ("axis", "standard_name", "units"))
    rows_run_east = any(map(EASTWARD.fullmatch, names))
    transform = (
        Affine(0, down, top, across, 0, left) if rows_run_east else Affine(across, 0, left, 0, down, top)
    )
    contents.georeferencing = {"transform": transform} | ({"crs": sys.intern(crs)} if crs else {})
    if not crs:
        contents.resolution_m = round(abs(down * across) ** 0.5, 6)


def _grid_mapping(dataset: Any) -> Any:
    """In the variable's group or above. The attribute may go on to list axes, as in `crs: x y`."""
    names = re.findall(r"[^\s:]+", attribute(dataset, "grid_mapping"))[:1] or ["crs", "spatial_ref"]
    candidates = (str(group / name) for group in PurePosixPath(dataset.name).parents for name in names)
    return next((dataset.file[name] for name in candidates if name in dataset.file), None)


def _crs(dataset: Any, mapping: Any) -> str:
    from rasterio.errors import RasterioIOError

    stated = attribute(mapping, "crs_wkt") or attribute(mapping, "spatial_ref")
    if stated or "grid_mapping_name" not in mapping.attrs:
        return stated
    try:  # the projection is given by its parameters, which GDAL interprets
        with open_dataset(
            f'NETCDF:"{Path(dataset.file.filename)}":{dataset.name}', driver="netCDF"
        ) as opened:
            return opened.crs.to_wkt() if opened.crs else ""
    except RasterioIOError:  # HDF5 that is not NetCDF; its coordinates still place it
        return ""
