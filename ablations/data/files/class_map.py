"""Predicted classes as a GeoTIFF."""

import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ablations.data.files.gdal import open_dataset
from ablations.data.files.opening import open_labels
from ablations.data.raster import NO_CODE, Image, Window
from ablations.errors import InputError
from ablations.store.files import atomically

LAYOUT: dict = {"driver": "GTiff", "tiled": True, "compress": "deflate", "bigtiff": "if_safer"}


def write_class_map(path: Path, image: Image, windows_and_codes: Iterable[tuple[Window, np.ndarray]]) -> None:
    """Write int64 [height, width] codes on the image's grid. Pixels with NO_CODE or no window are no-data."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The type depends on every code, so the windows wait on disk, at about a byte a pixel.
    with tempfile.TemporaryFile(dir=path.parent) as spool, atomically(path.absolute()) as temporary:
        seen: set[int] = set()
        windows = []
        for window, codes in windows_and_codes:
            present, indices = np.unique(codes, return_inverse=True)
            np.save(spool, present)
            np.save(spool, indices.reshape(window[2:]).astype(np.min_scalar_type(len(present))))
            seen.update(present.tolist())
            windows.append(window)
        dtype, no_data = _storage(seen - {NO_CODE})
        spool.seek(0)
        grid = {"height": image.rows, "width": image.columns, **(image.georeferencing or {})}
        with open_dataset(temporary, "w", count=1, dtype=dtype, nodata=no_data, **LAYOUT, **grid) as file:
            for window in windows:
                present, indices = np.load(spool), np.load(spool)
                stored = np.where(present == NO_CODE, no_data, present).astype(dtype)
                file.write(stored[indices], 1, window=window.ranges)
        try:  # GDAL only logs a failure to write the last blocks
            open_labels(temporary)
        except InputError as error:
            raise InputError(f"Cannot write all of {path}. Check that its disk has room.") from error


def _storage(codes: set[int]) -> tuple[str, int]:
    """The smallest type that holds the codes and a no-data value, and that value."""
    for dtype in ("uint8", "int8", "uint16", "int16", "uint32", "int32"):
        limits = np.iinfo(dtype)
        if len(codes) < 2**limits.bits and all(limits.min <= code <= limits.max for code in codes):
            spare = itertools.count(limits.min) if limits.min else itertools.count(limits.max, -1)
            return dtype, next(value for value in spare if value not in codes)
    # rasterio passes the no-data value as a float, which cannot hold int64's extremes.
    return "int64", next(value for value in itertools.count(-(2**31), -1) if value not in codes)
