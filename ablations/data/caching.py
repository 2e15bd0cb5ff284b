"""Rasters cached for reading at random: a training step may want hundreds of tiny windows."""

import pickle
import shutil
import tempfile
import weakref
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from ablations.console import say
from ablations.data.files.rasters import FileImage, RawCube
from ablations.data.raster import Image, Labels, MemoryImage, MemoryLabels, Window, description

MEMORY_BYTES = 2**27
BLOCK_BYTES = 2**25

# By their contents: the data sets of a study may differ only in how they cut one image.
HELD: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def float_bytes(image: Image) -> int:
    return 4 * image.rows * image.columns * image.bands


def held_once(values: np.ndarray) -> np.ndarray:
    key = values.shape, values.dtype, xxh3_128_digest(np.ascontiguousarray(values).data)
    return HELD.setdefault(key, values)


def in_memory(image: Image) -> MemoryImage:
    return MemoryImage(**description(image), cube=held_once(image.read(image.extent, np.arange(image.bands))))


def quick_labels(labels: Labels) -> Labels:
    if 8 * labels.rows * labels.columns > MEMORY_BYTES // 4:
        return labels
    return MemoryLabels.of(labels.name, held_once(labels.read(labels.extent)))


def quick_image(image: Image) -> Image:
    """A small image is held in memory. A large one stays on disk, unpacked if it is stored in chunks."""
    if not isinstance(image, FileImage):
        return image
    if float_bytes(image) <= MEMORY_BYTES:
        return in_memory(image)
    if image.chunk is None:
        return image
    folder, needed = tempfile.gettempdir(), 2 * float_bytes(image)
    if needed > shutil.disk_usage(folder).free:
        fix = f"Set TMPDIR to a folder with {needed / 1e9:.1f} GB free."
        say(f"{folder} has too little room to unpack {image.name}, so reading will be slow. {fix}")
        return image
    return unpacked(image, image.chunk)


@dataclass(kw_only=True, eq=False)
class UnpackedImage(Image):
    original: Image
    file: IO[bytes]  # float32 [rows, columns, bands]; it has no name, so that no crash can leave it behind

    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        shape = self.rows, self.columns, self.bands
        return RawCube(self.file.fileno(), 0, shape, np.dtype(np.float32), "rcb")(window, bands)

    def __reduce__(self) -> Any:
        """A worker that is spawned, not forked, cannot inherit the file."""
        return replace, (self.original,)


def unpacked(image: Image, chunk: tuple[int, int]) -> UnpackedImage:
    """Goes through the file in its own order, so that each chunk is decoded once."""
    copy = UnpackedImage(**description(image), original=image, file=tempfile.TemporaryFile())  # noqa: SIM115
    digest = xxh3_128(pickle.dumps(description(image)))
    weakref.finalize(copy, copy.file.close)
    height, width = chunk
    rows = max(1, BLOCK_BYTES // (4 * width * image.bands))
    for chunks in image.extent.tiles(height * max(1, rows // height), width):
        for block in chunks.tiles(rows, width):
            lines = image.read(block, np.arange(image.bands)).transpose(1, 2, 0)
            for row, line in enumerate(lines, block.row):
                copy.file.seek(4 * (row * image.columns + block.column) * image.bands)
                copy.file.write(stored := line.tobytes())
                digest.update(stored)
    copy.file.flush()
    return HELD.setdefault(digest.digest(), copy)
