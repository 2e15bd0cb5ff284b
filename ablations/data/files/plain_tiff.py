"""Ordinary TIFFs in strips. Asking GDAL for a tile's tags takes longer than reading a sample of it.

Only a file of which every tag is understood is taken. Any other, damaged ones included, is left to GDAL,
which also decodes compressed strips.
"""

import math
import os
import re
import struct
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ablations.data.files.access import MAX_WHOLE_BYTES
from ablations.data.files.geotiff import TiffSource, first_page, raw_cube
from ablations.data.files.rasters import FileImage
from ablations.data.files.stored import RawCube

# The size, type, compression and strips of the values, then GDAL's metadata and no-data value.
USED = {256, 257, 258, 259, 262, 273, 277, 278, 279, 284, 317, 338, 339, 42112, 42113}
# Descriptions, resolutions and georeferencing.
HARMLESS = {269, 270, 282, 283, 296, 305, 306, 33432, 33550, 33922, 34264, 34735, 34736, 34737}
COMPRESSION, STRIP_STARTS, STRIP_SIZES, GDAL_METADATA, GDAL_NO_DATA = 259, 273, 279, 42112, 42113
# Text, short, long, rational and double.
TAG_TYPES = {
    kind: np.dtype(code) for kind, code in {2: "u1", 3: "<u2", 4: "<u4", 5: "<u8", 12: "<f8"}.items()
}
DTYPES = ("uint8", "uint16", "int16", "int32", "float32")
LOSSLESS = (5, 8, 32946, 50000)  # LZW, Deflate by its two numbers, and Zstandard
MEANINGFUL = re.compile(rb"scale|slope|offset|no.?data|fill|missing|ignore|alpha|image_structure")
SIGNATURE = b"II*\0"  # little-endian, and not BigTIFF
SIDECARS = (".aux.xml", ".aux", ".msk", ".MSK", ".hdr", ".HDR", ".Hdr")

Tags = tuple[tuple[int, str, bytes], ...]  # each one's number, type and values


@dataclass(frozen=True)
class Directory:
    """The bytes of the tags that bear on the values. Files that agree in them are laid out alike."""

    tags: Tags
    path: Path = field(compare=False)


def open_plain_tiff(path: Path) -> FileImage | None:
    """It reads the values that `open_image` would, but knows neither wavelengths nor georeferencing."""
    try:
        with path.open("rb") as file:
            image = _interpret(Directory(_tags(file), path))
    except Exception:  # `open_image` says what is wrong
        return None
    raw = replace(image.source, file=path) if isinstance(image.source, RawCube) else None
    source = raw or TiffSource(path, np.dtype(image.dtype))
    return None if has_sidecar(path) else replace(image, name=str(path), source=source)


def has_sidecar(path: Path) -> bool:
    """Whether a file beside it may state a no-data value, a scale or a mask."""
    name = str(path)
    stems = name, name.removesuffix(path.suffix)
    return any(os.access(stem + suffix, os.F_OK) for stem in stems for suffix in SIDECARS)


def _tags(file: BinaryIO) -> Tags:
    """Also checks that the file holds all of its tags and strips."""
    size = os.fstat(file.fileno()).st_size
    signature, start = struct.unpack("<4sI", file.read(8))
    _require(signature == SIGNATURE)
    file.seek(start)
    (count,) = struct.unpack("<H", file.read(2))
    entries = file.read(12 * count)
    _require(file.read(4) == bytes(4))  # a further image may be a mask
    tags = {}
    for tag, kind, length, inline in struct.iter_unpack("<HHI4s", entries):
        needed, offset = length * TAG_TYPES[kind].itemsize, int.from_bytes(inline, "little")
        _require(needed <= 4 or offset + needed <= size)
        if tag not in HARMLESS:
            _require(tag in USED and tag not in tags)
            stored = inline[:needed] if needed <= 4 else os.pread(file.fileno(), needed, offset)
            tags[tag] = np.frombuffer(stored, TAG_TYPES[kind])
    _require(GDAL_METADATA not in tags or not MEANINGFUL.search(tags.pop(GDAL_METADATA).tobytes().lower()))
    _require(np.add(tags[STRIP_STARTS], tags[STRIP_SIZES], dtype=np.int64).max() <= size)
    if tags[COMPRESSION].item() in LOSSLESS:  # GDAL finds the strips, which differ in every file
        tags[STRIP_STARTS] = tags[STRIP_SIZES] = tags[STRIP_SIZES] > 0
    return tuple((tag, values.dtype.char, values.tobytes()) for tag, values in tags.items())


@lru_cache(maxsize=256)  # tifffile would add a quarter to a sample's time, and tiles have few layouts
def _interpret(directory: Directory) -> FileImage:
    """An image that stands for every file with these tags."""
    path = directory.path
    with first_page(path) as page:
        _require(page.photometric == 1 and not any(page.extrasamples))  # or a band is alpha
        _require(page.dtype.name in DTYPES and page.bitspersample == 8 * page.dtype.itemsize)
        # Only a small integer is sure to mean here what it means to GDAL, which rounds others.
        no_data = (int(page.tags[GDAL_NO_DATA].value),) if GDAL_NO_DATA in page.tags else ()
        _require(all(abs(mark) <= 2**24 for mark in no_data))
        _require(len(page.databytecounts) == math.prod(page.chunked) and all(page.databytecounts))
        _require(math.prod(page.chunks) * page.dtype.itemsize <= MAX_WHOLE_BYTES)
        raw = raw_cube(path, page)
        _require(raw is not None or page.compression in LOSSLESS)
        return FileImage(
            name=str(path),
            rows=page.imagelength,
            columns=page.imagewidth,
            bands=page.samplesperpixel,
            dtype=page.dtype.name,
            source=raw or TiffSource(path, page.dtype),
            no_data=no_data,
        )


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("not a plain TIFF")
