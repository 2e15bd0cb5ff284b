"""Unpacked copies of tiles, band by band, in a folder that any number of jobs share.

A copy is a line of JSON and then the bands, each followed by a checksum. The checksums are seeded with the
source's path and version, so a copy that is stale, damaged or half written is never used, only made again.
Nothing is evicted: an epoch visits every tile once, so no tile is worth more than another.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_hexdigest

from ablations.console import say
from ablations.data.files.access import reading, version
from ablations.data.files.geotiff import TiffSource
from ablations.data.files.plain_tiff import has_sidecar
from ablations.data.files.rasters import FileImage
from ablations.data.raster import Image, Window
from ablations.errors import InputError

FORMAT = 1
CHECKSUM_BYTES = 8
HEADER_FIELDS = ("rows", "columns", "bands", "dtype", "no_data", "scaling")


class TileCache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self.max_bytes = folder / f"tiles-{FORMAT}", max_bytes
        self.full = False

    def read(self, path: Path, opened: Callable[[], Image], window: Window, bands: np.ndarray) -> np.ndarray:
        """What `opened().read(window, bands)` gives, where `opened` opens the file at `path`."""
        if has_sidecar(path):  # it could change while the tile does not
            return opened().read(window, bands)
        with reading(path):
            seed = xxh3_64_intdigest(os.fsencode(f"{path}{version(path)}"))
        name = xxh3_128_hexdigest(os.fsencode(path))
        copy = self.folder / name[:2] / name
        with suppress(OSError, ValueError, InputError):
            return read_copy(copy, seed, window, bands)
        image = opened()
        try:
            if self.write(copy, seed, image):
                with suppress(ValueError, InputError):
                    return read_copy(copy, seed, window, bands)
        except OSError as error:
            if not self.full:
                say(f"Cannot write to data.cache ({error}), so tiles without a copy are read from data.root.")
            self.full = True
        return image.read(window, bands)

    def write(self, copy: Path, seed: int, image: Image) -> bool:
        """In place and with no lock: jobs that copy one tile at once write the same bytes."""
        if not isinstance(image, FileImage) or (isinstance(image.source, TiffSource) and image.source.masked):
            return False
        fields = {name: getattr(image, name) for name in HEADER_FIELDS}
        text = json.dumps(fields, default=np.ndarray.tolist).encode()
        header = b"%s %s\n" % (xxh3_64_hexdigest(text, seed).encode(), text)
        band_bytes = image.rows * image.columns * np.dtype(image.dtype).itemsize
        if not self.reserve(copy, len(header) + image.bands * (band_bytes + CHECKSUM_BYTES)):
            return False
        stored = image.read_stored(image.extent, np.arange(image.bands))
        with copy.open("r+b") as file:
            file.write(header)
            for band, values in enumerate(np.ascontiguousarray(stored, image.dtype)):
                file.writelines([values.data, xxh3_64_digest(values.data, seed ^ band)])
        return True

    def reserve(self, copy: Path, size: int) -> bool:
        """Give the copy its final size, if that fits. So not even a killed job can break the bound."""
        if self.full and not copy.exists():
            return False
        copy.parent.mkdir(parents=True, exist_ok=True)
        ledger = self.folder / "bytes"
        with FileLock(self.folder / "lock"):
            try:
                used = int(ledger.read_text())
            except (FileNotFoundError, ValueError):
                used = sum(path.stat().st_size for path in self.folder.glob("*/*"))
            growth = size - (copy.stat().st_size if copy.exists() else 0)
            if growth > 0 and used + growth > self.max_bytes:
                self.full = True
                return False
            ledger.unlink(missing_ok=True)  # if this job dies here, the next one counts again
            copy.touch()
            os.truncate(copy, size)
            ledger.write_text(str(used + growth))
        return True


def read_copy(copy: Path, seed: int, window: Window, bands: np.ndarray) -> np.ndarray:
    def read_bands(window: Window, bands: np.ndarray) -> np.ndarray:
        plane = np.empty((fields["rows"], fields["columns"]), fields["dtype"])
        values, checksum = np.empty((len(bands), *window[2:]), plane.dtype), bytearray(CHECKSUM_BYTES)
        wanted, stride = plane[window.slices], plane.nbytes + CHECKSUM_BYTES
        for index, band in enumerate(bands.tolist()):
            os.preadv(file.fileno(), [plane.data, checksum], len(header) + band * stride)
            if checksum != xxh3_64_digest(plane.data, seed ^ band):
                raise ValueError(f"band {band} fails its checksum")
            values[index] = wanted
        return values

    with copy.open("rb") as file:
        checksum, _, text = (header := file.readline()).rstrip().partition(b" ")
        if checksum != xxh3_64_hexdigest(text, seed).encode():
            raise ValueError("the header fails its checksum")
        fields = json.loads(text)
        fields["scaling"] = fields["scaling"] and np.array(fields["scaling"])
        return FileImage(name=str(copy), source=read_bands, **fields).read(window, bands)
