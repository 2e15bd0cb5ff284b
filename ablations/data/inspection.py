"""What a cube holds, for programs and for people."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ablations.data.files.rasters import FileImage
from ablations.data.preview import false_colour
from ablations.data.raster import Image
from ablations.errors import InputError
from ablations.store.files import atomically

VALUES_PER_READ = 2**23


def describe(image: Image) -> dict[str, Any]:
    """Strict JSON, from every value. Bands count from 0, in stored order.

    An empty band has no data, or one value throughout. A pixel is no-data if any usable band lacks it.
    """
    low, high = np.full((2, image.bands), np.nan)  # each band's least and greatest value, if it has any
    gaps = np.zeros(image.bands, bool)
    for values in _pixels(image, np.arange(image.bands)):
        low, high = np.fmin(low, np.fmin.reduce(values, 1)), np.fmax(high, np.fmax.reduce(values, 1))
        gaps |= np.isnan(values).any(axis=1)
    flat = low == high
    # In a single pixel, or a blank cube, being flat sets no band apart.
    empty = np.isnan(low) | (flat if (low < high).any() else flat & (low == 0))
    usable = ~empty & ~np.isin(range(image.bands), image.bad_bands)
    holed = np.flatnonzero(usable & gaps)
    lacking = sum(int(np.isnan(part).any(0).sum()) for part in _pixels(image, holed)) if holed.size else 0
    return {
        "file": image.name,
        "rows": image.rows,
        "columns": image.columns,
        "bands": image.bands,
        "dtype": image.dtype,
        "wavelengths_nm": None if image.wavelengths_nm is None else image.wavelengths_nm.tolist(),
        "bad_bands": list(image.bad_bands),
        "empty_bands": np.flatnonzero(empty).tolist(),
        "usable_bands": int(usable.sum()),
        "no_data_share": lacking / (image.rows * image.columns) if usable.any() else float(gaps.any()),
        "value_range": [float(low[usable].min()), float(high[usable].max())] if usable.any() else None,
        "resolution_m": image.resolution_m,
        "georeferenced": image.georeferencing is not None,
    }


def show(image: Image, preview: Path) -> None:
    """Print the description, and write the false-colour picture as a PNG."""
    from matplotlib.image import imsave

    facts = describe(image)
    wavelengths, values = facts["wavelengths_nm"], facts["value_range"]
    location = "georeferenced" if facts["georeferenced"] else "not georeferenced"
    scaled = " and scaled" if isinstance(image, FileImage) and image.scaling is not None else ""
    lines = {
        "shape": f"{image.rows} x {image.columns} x {image.bands} (rows x columns x bands)",
        "type": image.dtype + scaled + (f", from {values[0]:g} to {values[1]:g}" if values else ""),
        "wavelengths": f"{min(filter(None, wavelengths)):g} to {max(wavelengths):g} nm"
        if wavelengths
        else "none; to train, list them in a file and set data.wavelengths",
        "bad bands": _runs(facts["bad_bands"]),
        "empty bands": _runs(facts["empty_bands"]),
        "usable bands": facts["usable_bands"],
        "no data": f"{100 * facts['no_data_share']:.4g}% of pixels",
        "location": location + (f", {image.resolution_m:g} m to a pixel" if image.resolution_m else ""),
    }
    print(image.name, *(f"  {label:<14}{text}" for label, text in lines.items()), sep="\n")
    picture = false_colour(image)
    zoom = max(1, 512 // max(picture.shape[:2]))
    try:
        preview.parent.mkdir(parents=True, exist_ok=True)
        with atomically(preview) as temporary:
            imsave(temporary, picture.repeat(zoom, axis=0).repeat(zoom, axis=1), format="png")
    except OSError as error:
        raise InputError(f"Cannot write the preview {preview}: {error.strerror}. Choose another.") from error
    print(f"  {'preview':<14}{preview}")


def _pixels(image: Image, bands: np.ndarray) -> Iterator[np.ndarray]:
    """All pixels, as [bands, n] at a time. Sides are powers of two, to line up with a file's tiles."""
    side = 2 ** int(math.log2(VALUES_PER_READ / len(bands)) / 2)
    return (image.read(tile, bands).reshape(len(bands), -1) for tile in image.extent.tiles(side, side))


def _runs(bands: list[int]) -> str:
    if not bands:
        return "none"
    runs = np.split(bands, np.flatnonzero(np.diff(bands) > 1) + 1)
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
    return f"{', '.join(spans)} (counted from 0)"
