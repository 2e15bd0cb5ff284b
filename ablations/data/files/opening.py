"""Open an image or a label map with the reader of its format."""

from pathlib import Path

import numpy as np

from ablations.data.files import envi
from ablations.data.files.access import check_bands, existing, reading
from ablations.data.files.gdal import resolution_in_metres
from ablations.data.files.geotiff import open_geotiff
from ablations.data.files.hdf5 import open_hdf5
from ablations.data.files.matlab import open_matlab
from ablations.data.files.missions import describe_from_xml
from ablations.data.files.png import open_png
from ablations.data.files.rasters import FileImage, FileLabels, interned, zeros_in
from ablations.data.files.tables import read_wavelengths
from ablations.data.files.units import in_nanometres
from ablations.data.files.variables import BAND_AXES, Wanted, open_npy
from ablations.data.raster import Image, Labels, Raster, description
from ablations.errors import InputError

TIFF_SUFFIXES = (".tif", ".tiff")
VARIABLE_SUFFIXES = (".mat", ".h5", ".hdf5", ".he5", ".hdf", ".nc", ".nc4")
RASTER_SUFFIXES = (".hdr", *TIFF_SUFFIXES, *VARIABLE_SUFFIXES, ".npy", ".png")  # ENVI is listed by its header
OLDER_FORMATS = {
    b"CDF": "is NetCDF-3. Convert it with nccopy -k nc4.",
    b"\x0e\x03\x13": "is HDF4. Convert it with h4toh5 or gdal_translate.",
}


def open_image(
    path: str | Path,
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
        raise InputError(f"{file} is a PNG, which is only for labels. Check data.image.", ("data.image",))
    centres = read_wavelengths(wavelengths) if isinstance(wavelengths, str | Path) else wavelengths
    count = None if centres is None else len(centres)
    with reading(file):
        image = _open(file, Wanted("data.image", variable, band_axis, count, label_shape))
        check_bands(image.name, image.bands)
        image.resolution_m = resolution_in_metres(image.georeferencing) or image.resolution_m
        if centres is None and image.stated_wavelengths:
            centres = in_nanometres(image.stated_wavelengths, image.name, image.bad_bands)
    image.stated_wavelengths = None  # as text, they would take more memory than all else about a chip
    if centres is None:
        return image
    if len(centres) != image.bands:
        origin = "the data set" if centres is wavelengths else wavelengths or "the file itself"
        raise InputError(
            f"{file} has {image.bands} bands, but {origin} lists {len(centres)} wavelengths. "
            "Give data.wavelengths a file with one for each band, bad bands included.",
            ("data.wavelengths",),
        )
    image.wavelengths_nm = interned(np.asarray(centres, np.float64).tobytes())
    image.bad_bands = tuple(sorted({*image.bad_bands, *zeros_in(centres)}))
    return image


def open_labels(path: str | Path, *, variable: str | None = None) -> Labels:
    file = existing(path, "data.labels")
    with reading(file):
        image = _open(file, Wanted("data.labels", variable))
    if image.bands != 1:
        raise InputError(f"{file} has {image.bands} bands, but labels are one band. Check data.labels.")
    return FileLabels(**description(image, Raster), image=image)


def _open(path: Path, wanted: Wanted) -> FileImage:
    suffix = path.suffix.lower()
    if suffix in VARIABLE_SUFFIXES:
        import h5py

        with path.open("rb") as file:
            if advice := OLDER_FORMATS.get(file.read(3)):
                raise InputError(f"{path} {advice}")
        reader = open_matlab if suffix == ".mat" and not h5py.is_hdf5(path) else open_hdf5
    elif wanted.variable is not None:
        raise InputError(f"{path} has no named variables. Leave {wanted.variable_key} unset.")
    else:
        reader = {".npy": open_npy, ".png": open_png}.get(suffix, _open_with_header)
    image = reader(path, wanted)
    if np.dtype(image.dtype).kind not in "biuf":
        raise InputError(f"{path} holds {image.dtype} values. Save real numbers.")
    if not image.rows * image.columns * image.bands:
        raise InputError(f"{path} holds no values: one of its sizes is 0. Export it again.")
    image.name = str(path)  # which may be the header
    return image


def _open_with_header(path: Path, wanted: Wanted) -> FileImage:
    """ENVI, or a GeoTIFF, beside which ENVI may have left a header with its wavelengths."""
    path, header = envi.data_and_header(path)
    if path.suffix.lower() in TIFF_SUFFIXES:
        image = open_geotiff(path, wanted)
        header = header if header and header.describes_tiff else None
    elif header:
        image = envi.open_envi(path, header)
    else:
        raise InputError(
            f"{path} is in no known format, and has no ENVI header {path.stem}.hdr beside it. "
            "Use ENVI, GeoTIFF (.tif), MATLAB (.mat), HDF5 (.h5), NetCDF-4 (.nc) or .npy."
        )
    if header:
        header.describe(image)
    if wanted.cube:  # a class map may have inherited these from its image
        if header:
            header.describe_reflectance(image)
        describe_from_xml(image, path)
    return image
