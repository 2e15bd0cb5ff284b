"""PNG, for label maps."""

from functools import partial
from pathlib import Path

import numpy as np

from ablations.data.files.access import check_whole
from ablations.data.files.gdal import georeferencing_of, open_dataset
from ablations.data.files.rasters import FileImage, read_whole
from ablations.data.files.variables import Variable, Wanted, arrange
from ablations.errors import InputError

TRANSPARENT = -1


def open_png(path: Path, wanted: Wanted) -> FileImage:
    """Grey levels or palette indices. A transparent pixel is no-data."""
    with open_dataset(path, driver="PNG") as dataset:
        check_whole(str(path), 4 * dataset.height * dataset.width, "Save it as a GeoTIFF.")
        codes = Variable("", dataset.shape, partial(read_whole, _decode, path, ()))
        image = arrange(path, codes, read_whole(_decode, path).dtype, wanted)[0]
        image.no_data, image.georeferencing = (TRANSPARENT,), georeferencing_of(dataset)
        return image


def _decode(path: Path) -> np.ndarray:
    import rasterio

    # GDAL's fast decoder returns arbitrary values for a truncated file.
    with rasterio.Env(GDAL_PNG_WHOLE_IMAGE_OPTIM="NO"), open_dataset(path, driver="PNG") as dataset:
        channels = dataset.read()
        masked = channels[-1] == 0 if dataset.count in (2, 4) else dataset.read_masks(1) == 0
        if dataset.colorinterp[0].name == "palette":
            clear = [code for code, (*_, alpha) in dataset.colormap(1).items() if not alpha]
            masked |= np.isin(channels[0], clear)
    if len(channels) >= 3 and ((channels[1:3] != channels[0]) & ~masked).any():
        raise InputError(f"{path} holds colours, not class codes. Save it as a greyscale or palette PNG.")
    return np.where(masked, np.int32(TRANSPARENT), channels[0]) if masked.any() else channels[0]
