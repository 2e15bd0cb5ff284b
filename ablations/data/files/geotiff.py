"""GeoTIFF, and other TIFFs."""

import logging
import math
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ablations.data.files.access import check_bands, check_complete, check_whole, pooled
from ablations.data.files.attributes import LIST_ITEM, NO_DATA_KEYS, SCALE_KEYS, Attributes, normalised
from ablations.data.files.gdal import georeferencing_of, open_dataset
from ablations.data.files.rasters import FileImage, RawCube, read_whole
from ablations.data.files.units import StatedWavelengths, from_band_names
from ablations.data.files.variables import Variable, Wanted, arrange
from ablations.data.raster import Window
from ablations.errors import InputError

_open_tiff = partial(open_dataset, driver="GTiff")


@dataclass(frozen=True, slots=True)
class TiffSource:
    """A source whose values GDAL decodes."""

    file: Path
    dtype: np.dtype
    masked: bool
    alpha: int | None  # the band, counted from 1, in which 0 masks a pixel

    def __call__(self, window: Window, bands: np.ndarray) -> np.ndarray:
        area, indexes = window.ranges, (bands + 1).tolist()
        with pooled(_open_tiff, self.file) as file:
            values = file.read(indexes, window=area, out_dtype=self.dtype)
            if not self.masked:
                return values
            mask = file.read(self.alpha, window=area) if self.alpha else file.read_masks(indexes, window=area)
        return np.ma.masked_array(values, np.broadcast_to(mask == 0, values.shape))


def open_geotiff(path: Path, wanted: Wanted) -> FileImage:
    from rasterio.enums import MaskFlags

    with _first_page(path) as page, _open_tiff(path) as dataset:
        check_bands(str(path), dataset.count)
        if (orientation := int(page.tags.valueof("Orientation", 1))) > 1:  # GDAL does not report it
            raise InputError(
                f"{path} has the tag Orientation = {orientation}, by which some programs flip or turn it and "
                "others do not. Save it with its first row at the top, and its labels likewise."
            )
        check_complete(path, max(map(operator.add, page.dataoffsets, page.databytecounts)))
        dtype = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64"))
        common, *tags = (_lowered(dataset.tags(band)) for band in (0, *dataset.indexes))
        wavelengths = _wavelengths(dataset, common, tags)
        alpha = dataset.count > 1 and dataset.colorinterp[-1].name == "alpha"
        if (dataset.count, dtype) == (4, "uint8"):  # GDAL calls the fourth of any four byte bands alpha
            alpha &= (wanted.wavelength_count or (wavelengths and len(wavelengths.values))) == 3
        bands = dataset.count - 1 if alpha else dataset.count
        alike = len(set(map(str, dataset.nodatavals[:bands]))) == 1
        masks = [flags for flags in dataset.mask_flag_enums[:bands] if MaskFlags.alpha not in flags]
        masked = not alike or any(flags not in ([MaskFlags.all_valid], [MaskFlags.nodata]) for flags in masks)
        if not (image := _stacked_pages(path, dataset, page, wanted)):
            decoded = TiffSource(path, dtype, alpha or masked, bands + 1 if alpha else None)
            image = FileImage.of(path, decoded, dtype, (bands, *dataset.shape))
            if not decoded.masked and (raw := _raw_cube(path, dataset, page)):
                image.source = raw
            else:
                image.chunk = dataset.block_shapes[0]
                size = math.prod(image.chunk) * page.shaped[-1] * dtype.itemsize
                check_whole(f"Each block of {path}", size, "Rewrite it with gdal_translate -co TILED=YES.")
            image.set_scaling(dataset.scales[:bands], dataset.offsets[:bands])
            flags = (band.get("bbl", "").strip() for band in tags[:bands])
            image.bad_bands = tuple(band for band, flag in enumerate(flags) if flag in ("0", "0.0"))
            image.stated_wavelengths, image.georeferencing = wavelengths, georeferencing_of(dataset)
        image.no_data = (dataset.nodata,) if alike and dataset.nodata is not None else ()
    if wanted.cube:
        _describe_from_tags(image, common, tags[:bands])
    return image


def _describe_from_tags(image: FileImage, common: dict[str, str], tags: list[dict[str, str]]) -> None:
    """A conversion from HDF5 or ENVI leaves the scale and the fill value as text, where GDAL ignores them."""
    if not {*map(normalised, set(common).union(*tags))} & {*NO_DATA_KEYS, *SCALE_KEYS}:
        return
    # In capitals, since not even a scale_factor is sure to follow the CF conventions here.
    capitals = ({key.upper(): text for key, text in (common | band).items()} for band in tags)
    stated = [Attributes(band, image.name) for band in capitals]
    image.no_data = image.no_data or stated[0].no_data(image.dtype)
    if "int" in image.dtype and image.scaling is None:  # floats were unpacked, whatever tags they kept
        image.set_scaling(*map(np.hstack, zip(*map(Attributes.scaling, stated), strict=True)))


def _stacked_pages(path: Path, dataset: Any, first: Any, wanted: Wanted) -> FileImage | None:
    """ImageJ, MATLAB and tifffile write a cube as pages of one size, of which GDAL opens the first."""
    described = [text for key, text in dataset.tags(ns="SUBDATASETS").items() if key.endswith("_DESC")]
    count = len(described) if len({text.partition("(")[2] for text in described}) == 1 else 1
    if not described and (first.is_imagej or first.is_shaped):  # it may have tags for its first page alone
        count = first.parent.series[0].size // first.size
    if count < 2:
        return None
    shape, dtype = (count, *dataset.shape), np.dtype(dataset.dtypes[0])
    if dataset.count > 1 or not wanted.cube:
        raise InputError(f"{path} holds {count} images as pages. Save the one that you mean alone.")
    check_whole(f"The stack of pages in {path}", math.prod(shape) * dtype.itemsize, "Save them as bands.")
    pages = partial(read_whole, _decode_pages, path, (shape, bool(described)))
    return arrange(path, Variable("", shape, pages), dtype, wanted)[0]


def _decode_pages(path: Path, shape: tuple[int, ...], all_tagged: bool) -> np.ndarray:
    from tifffile import imread

    def page(number: int) -> np.ndarray:
        with _open_tiff(f"GTIFF_DIR:{number + 1}:{path}") as dataset:
            return dataset.read(1)

    return np.stack(list(map(page, range(shape[0])))) if all_tagged else imread(path).reshape(shape)


@contextmanager
def _first_page(path: Path) -> Iterator[Any]:
    """The first image's tags. They are often stored last, and if they are cut off, GDAL only logs it."""
    from tifffile import TiffFile

    def note(record: logging.LogRecord) -> bool:
        if "IO error" in record.getMessage():
            lost.append(record)
        return not lost and record.name != "tifffile"  # it warns of no-data values that GDAL reads well

    lost: list[logging.LogRecord] = []
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("rasterio._env", "tifffile")):
            logger.addFilter(note)
            stack.callback(logger.removeFilter, note)
        yield stack.enter_context(TiffFile(path)).pages.first
    if lost:
        raise EOFError("some of its tags lie past its end")


def _raw_cube(path: Path, dataset: Any, page: Any) -> RawCube | None:
    """None unless the values lie in order and unpacked. Those are read directly, several times faster."""
    structure = {*dataset.tags(ns="IMAGE_STRUCTURE"), *dataset.tags(1, ns="IMAGE_STRUCTURE")}
    in_order = page.is_final and not page.is_tiled and sum(page.databytecounts) == page.nbytes
    if not in_order or structure - {"INTERLEAVE", "LAYOUT"}:
        return None
    axes = "b-rc-" if page.shaped[0] > 1 else "--rcb"  # planes, depth, rows, columns and samples
    dtype = page.dtype.newbyteorder(page.parent.byteorder)
    return RawCube(path, page.dataoffsets[0], page.shaped, dtype, axes)


def _lowered(tags: dict[str, str]) -> dict[str, str]:
    return {key.lower().replace(" ", "_"): value for key, value in tags.items()}


def _wavelengths(dataset: Any, common: dict[str, str], tags: list[dict]) -> StatedWavelengths | None:
    unit = (common | tags[0]).get("wavelength_units", "")
    for key in ("wavelength", "wavelength_nm", "central_wavelength", "center_wavelength"):
        if values := [band[key] for band in tags if key in band]:
            return from_band_names(values) or StatedWavelengths(values, unit)
    if listed := common.get("wavelength") or common.get("wavelengths"):
        return StatedWavelengths(LIST_ITEM.findall(listed), unit)
    if named := from_band_names(dataset.descriptions):
        return named
    # Last, because GDAL rounds these to whole nanometres.
    standard = [dataset.get_tag_item("CENTRAL_WAVELENGTH_UM", "IMAGERY", band) for band in dataset.indexes]
    return StatedWavelengths([value for value in standard if value]) if any(standard) else None
