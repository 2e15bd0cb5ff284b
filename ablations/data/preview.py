"""A small false-colour picture of a cube of any size."""

import numpy as np

from ablations.data.raster import Image, Window

COLOUR_INFRARED_NM = (850.0, 660.0, 560.0)  # shown as red, green and blue
LONGEST_SIDE = 1024


def false_colour(image: Image, longest_side: int = LONGEST_SIDE) -> np.ndarray:
    """uint8 [h, w, 3], each channel stretched from its 2nd to its 98th percentile. No data is black."""
    stride = -(-max(image.rows, image.columns) // longest_side)
    bands = _shown_bands(image)
    values = np.empty((3, -(-image.rows // stride), -(-image.columns // stride)), np.float32)
    for tile in image.extent.tiles(stride * max(1, 256 // stride), stride * max(1, 4096 // stride)):
        kept = image.read(tile, bands)[:, ::stride, ::stride]
        values[:, *Window(tile.row // stride, tile.column // stride, *kept.shape[1:]).slices] = kept
    return np.stack([_stretch(channel) for channel in values], axis=-1)


def _shown_bands(image: Image) -> np.ndarray:
    """Colour infrared where the cube has it; else three bands across its range, the last as red."""
    bands = _lively_bands(image)
    if image.wavelengths_nm is not None:
        bands = bands[np.argsort(image.wavelengths_nm[bands], kind="stable")]
        nearest = np.abs(image.wavelengths_nm[bands] - np.array(COLOUR_INFRARED_NM)[:, None]).argmin(axis=1)
        if len(set(nearest)) == 3:
            return bands[nearest]
    return bands[np.array([5, 3, 1]) * len(bands) // 6]


def _lively_bands(image: Image) -> np.ndarray:
    """The good bands that vary over five small patches, so that an empty band tints no picture."""
    good = np.setdiff1d(np.arange(image.bands), image.bad_bands)
    if not good.size:
        return np.arange(image.bands)
    height, width = min(8, image.rows), min(8, image.columns)
    patches = [
        Window((image.rows - height) * down // 4, (image.columns - width) * across // 4, height, width)
        for down, across in ((1, 1), (1, 3), (2, 2), (3, 1), (3, 3))
    ]
    sample = np.hstack([image.read(patch, good).reshape(len(good), -1) for patch in patches])
    varies = np.fmax.reduce(sample, axis=1) > np.fmin.reduce(sample, axis=1)
    return good[varies] if varies.any() else good


def _stretch(channel: np.ndarray) -> np.ndarray:
    valid = np.isfinite(channel)
    levels = np.zeros(channel.shape, np.uint8)
    if valid.any():
        values = channel[valid].astype(np.float64)
        low, high = np.percentile(values, [2, 98])
        levels[valid] = np.rint(255 * np.clip((values - low) / (high - low), 0, 1)) if high > low else 128
    return levels
