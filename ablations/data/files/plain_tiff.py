"""A quick way to open ordinary TIFFs in strips. Asking GDAL for a tile's tags takes longer than reading it.

Tiles have few layouts, so GDAL opens the first of each, and the others need only have the same tags.
A file with any tag that is not known here, or a damaged one, is left to `open_image`.
"""

import os
import re
import struct
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ablations.data.files.geotiff import TiffSource, open_geotiff
from ablations.data.files.rasters import FileImage, RawCube
from ablations.data.files.variables import Wanted

# The size, type, compression and strips of the values, then GDAL's metadata and no-data value.
USED = {256, 257, 258, 259, 262, 273, 277, 278, 279, 284, 317, 338, 339, 42112, 42113}
# Descriptions, resolutions and georeferencing.
HARMLESS = {269, 270, 282, 283, 296, 305, 306, 33432, 33550, 33922, 34264, 34735, 34736, 34737}
COMPRESSION, STRIP_STARTS, STRIP_SIZES, GDAL_METADATA = 259, 273, 279, 42112
TAG_BYTES = {2: 1, 3: 2, 4: 4, 5: 8, 12: 8}  # of a character, a short, a long, a rational and a double
MEANINGFUL = re.compile(rb"scale|slope|offset|no.?data|fill|missing|ignore|alpha|image_structure")
SIGNATURE = b"II*\0"  # little-endian, and not BigTIFF
SIDECARS = (".aux.xml", ".aux", ".msk", ".MSK", ".hdr", ".HDR", ".Hdr")


@dataclass(frozen=True)
class TiffLayout:
    """The tags that bear on a file's values. Files that agree in them are read alike."""

    tags: tuple[tuple[int, int, bytes], ...]  # each one's number, item size and values
    path: Path = field(compare=False)
    start: int | None = field(compare=False)  # of the values, unless they are compressed


def open_plain_tiff(path: Path) -> FileImage | None:
    """It reads the values that `open_image` would, but knows neither wavelengths nor georeferencing."""
    if has_sidecar(path):
        return None
    try:
        with path.open("rb") as file:
            layout = _read_layout(path, file)
        image = _open_first(layout)
    except Exception:  # `open_image` says what is wrong
        return None
    source: Any = image.source
    source = replace(source, file=path, start=layout.start) if layout.start else replace(source, file=path)
    return replace(image, name=str(path), source=source)


def has_sidecar(path: Path) -> bool:
    """Whether a file beside it may state a no-data value, a scale or a mask."""
    stems = str(path), str(path).removesuffix(path.suffix)
    return any(os.access(stem + suffix, os.F_OK) for stem in stems for suffix in SIDECARS)


def _read_layout(path: Path, file: BinaryIO) -> TiffLayout:
    """Also checks that the file holds all of its tags and strips."""
    size = os.fstat(file.fileno()).st_size
    signature, directory = struct.unpack("<4sI", file.read(8))
    file.seek(directory)
    entries = file.read(12 * int.from_bytes(file.read(2), "little"))
    _require(signature == SIGNATURE and file.read(4) == bytes(4))  # a further image may be a mask
    tags = {}
    for tag, kind, length, inline in struct.iter_unpack("<HHI4s", entries):
        needed, offset = length * TAG_BYTES[kind], int.from_bytes(inline, "little")
        _require(needed <= 4 or offset + needed <= size)
        if tag not in HARMLESS:
            _require(tag in USED and tag not in tags)
            stored = inline[:needed] if needed <= 4 else os.pread(file.fileno(), needed, offset)
            tags[tag] = np.frombuffer(stored, f"<u{TAG_BYTES[kind]}")
    _require(GDAL_METADATA not in tags or not MEANINGFUL.search(tags.pop(GDAL_METADATA).tobytes().lower()))
    starts, sizes = tags.pop(STRIP_STARTS).astype(np.int64), tags.pop(STRIP_SIZES)
    _require((starts + sizes).max() <= size and sizes.all())
    if uncompressed := tags[COMPRESSION].item() == 1:  # else GDAL finds the strips of each file
        tags |= {STRIP_STARTS: starts - starts[0], STRIP_SIZES: sizes}
    key = tuple((tag, values.itemsize, values.tobytes()) for tag, values in tags.items())
    return TiffLayout(key, path, int(starts[0]) if uncompressed else None)


@lru_cache(maxsize=256)
def _open_first(layout: TiffLayout) -> FileImage:
    image = open_geotiff(layout.path, Wanted("data.image"))
    _require(isinstance(image.source, RawCube if layout.start else TiffSource))
    _require("complex" not in image.dtype)
    return replace(image, georeferencing=None, stated_wavelengths=None, bad_bands=(), stamp=None)


def _require(holds: object) -> None:
    if not holds:
        raise ValueError("not a plain TIFF")
