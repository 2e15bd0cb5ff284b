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
from ablations.data.files.geotiff import TiffSource, end_of_blocks, first_page, raw_cube
from ablations.data.files.rasters import FileImage
from ablations.data.files.stored import RawCube

# The size, type, compression and strips of the values, then GDAL's metadata and no-data value.
USED = {256, 257, 258, 259, 262, 273, 277, 278, 279, 284, 317, 338, 339, 42112, 42113}
# Descriptions, resolutions and georeferencing.
HARMLESS = {269, 270, 282, 283, 296, 305, 306, 33432, 33550, 33922, 34264, 34735, 34736, 34737}
GDAL_METADATA, GDAL_NO_DATA = 42112, 42113
TYPE_BYTES = {2: 1, 3: 2, 4: 4, 5: 8, 12: 8}  # text, short, long, rational and double
DTYPES = ("uint8", "uint16", "int16", "int32", "float32")
LOSSLESS = (5, 8, 32946, 50000)  # LZW, Deflate by its two numbers, and Zstandard
MEANINGFUL = re.compile(rb"scale|slope|offset|no.?data|fill|missing|ignore|alpha|image_structure")
SIGNATURE = b"II*\0"  # little-endian, and not BigTIFF
SIDECARS = (".aux.xml", ".aux", ".msk", ".MSK", ".hdr", ".HDR", ".Hdr")


@dataclass(frozen=True)
class Directory:
    """The bytes of the tags that bear on the values. Files that agree in them are laid out alike."""

    tags: tuple[tuple[int, int, bytes], ...]  # each one's number, type and values
    path: Path = field(compare=False)


def open_plain_tiff(path: Path) -> FileImage | None:
    """It reads the values that `open_image` would, but knows neither wavelengths nor georeferencing."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            image, end = _interpret(Directory(_tags(file, size), path))
    except Exception:  # `open_image` says what is wrong
        return None
    if end > size or has_sidecar(path):
        return None
    source = image.source
    source = (
        replace(source, file=path) if isinstance(source, RawCube) else TiffSource(path, np.dtype(image.dtype))
    )
    return replace(image, name=str(path), source=source)


def has_sidecar(path: Path) -> bool:
    """Whether a file beside it may state a no-data value, a scale or a mask."""
    name = str(path)
    stems = name, name.removesuffix(path.suffix)
    return any(os.access(stem + suffix, os.F_OK) for stem in stems for suffix in SIDECARS)


def _tags(file: BinaryIO, size: int) -> tuple[tuple[int, int, bytes], ...]:
    signature, start = struct.unpack("<4sI", file.read(8))
    _require(signature == SIGNATURE)
    file.seek(start)
    (count,) = struct.unpack("<H", file.read(2))
    entries = file.read(12 * count)
    _require(file.read(4) == bytes(4))  # a further image may be a mask
    tags = []
    for tag, kind, length, inline in struct.iter_unpack("<HHI4s", entries):
        needed, offset = length * TYPE_BYTES[kind], int.from_bytes(inline, "little")
        _require(needed <= 4 or offset + needed <= size)
        if tag not in HARMLESS:
            stored = inline[:needed] if needed <= 4 else os.pread(file.fileno(), needed, offset)
            _require(tag in USED and not (tag == GDAL_METADATA and MEANINGFUL.search(stored.lower())))
            tags.append((tag, kind, b"" if tag == GDAL_METADATA else stored))
    return tuple(tags)


@lru_cache(maxsize=256)  # tifffile would add a quarter to a sample's time, and tiles have few layouts
def _interpret(directory: Directory) -> tuple[FileImage, int]:
    """An image that stands for every file with these tags, and the bytes that such a file needs."""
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
        ), end_of_blocks(page)


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("not a plain TIFF")
