"""ENVI: a text header beside raw values.

The header is parsed here because GDAL pads a short data file with zeros, refuses a byte-order mark and
stops at a long line. GDAL still interprets the map keys.
"""

import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ablations.data.files.access import check_bands, read_text
from ablations.data.files.attributes import Attributes
from ablations.data.files.gdal import georeferencing_of, open_dataset
from ablations.data.files.rasters import FileImage, RawCube, zeros_in
from ablations.data.files.units import StatedWavelengths, from_band_names
from ablations.errors import InputError

DATA_SUFFIXES = (".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin", ".envi", ".cube", ".rfl")
RARE_SUFFIXES = (".pix", ".hyspex")
DATA_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
INTERLEAVES = {"bsq": "brc", "bil": "rbc", "bip": "rcb"}
MAP_KEYS = ("map info", "coordinate system string", "projection info", "geo points", "rpc info")
PIXEL_SIZE = r"(\d*\.?\d+(?:e[-+]?\d+)?)\s*,\s*(\d*\.?\d+(?:e[-+]?\d+)?)(?:\s*,\s*units\s*=\s*(\w+))?"
METRES = {"meters": 1.0, "km": 1000.0, "kilometers": 1000.0, "feet": 0.3048}
EXPORT = "Export it as an ENVI Standard image or a GeoTIFF."
REFUSED = {  # for each key, what marks a value that cannot be read, and the fix
    "file type": ("library|meta|virtual", EXPORT),
    "read procedures": (".", EXPORT),
    "minor frame offsets": (r"[^\s,0]", EXPORT),
    "file compression": ("[^0]", "Unpack the data file with gunzip, and drop that line."),
}


class Header(Attributes):
    def __init__(self, path: Path) -> None:
        text = re.sub(r"(?m)^[ \t]*;.*$", "", read_text(path))
        if not text.lstrip().upper().startswith("ENVI"):
            raise InputError(f"{path} does not start with ENVI, so it is no ENVI header. Export it again.")
        fields = {}
        for key, value in re.findall(r"(?m)^([^=\n]+)=(\s*\{[^}]*\}?|.*)", text):
            name, value = " ".join(key.lower().replace("_", " ").split()), value.strip()
            if value.startswith("{") and not value.endswith("}"):
                raise InputError(f"{path} is truncated: `{name}` has no closing brace. Copy it again.")
            fields[name] = value.strip("{}").strip()
        super().__init__(fields, str(path))
        self.describes_tiff = "tiff" in fields.get("file type", "").lower()

    def wrong(self, name: str, fault: str, fix: str = "Correct the header.") -> InputError:
        if name not in self.stated:
            return InputError(f"{self.where} lacks `{name}`. {fix}")
        value = " ".join(self.stated[name][:60].split())
        return InputError(f"{self.where} has `{name} = {value}`, which {fault}. {fix}")

    def integer(self, key: str, default: str = "") -> int:
        if not (value := self.stated.get(key, default)).isdecimal():
            raise self.wrong(key, "is not an integer")
        return int(value)

    def choice(self, key: str, options: Mapping[Any, str], default: str = "") -> str:
        by_text = {str(option): meaning for option, meaning in options.items()}
        if (value := self.stated.get(key, default).lower()) not in by_text:
            raise self.wrong(key, f"is not one of {', '.join(by_text)}")
        return by_text[value]

    def words(self, key: str) -> list[str]:
        return self.stated.get(key, "").replace(",", " ").split()

    def listed(self, key: str, count: int, default: Any = ()) -> np.ndarray:
        return self.numbers(key, count) if self.words(key) else np.ravel(default)

    def describe(self, image: FileImage) -> None:
        """Give the image what the header says of its bands and of its position."""
        if centres := self.words("wavelength") or self.words("wavelengths"):
            image.stated_wavelengths = StatedWavelengths(centres, self.stated.get("wavelength units", ""))
        elif not image.stated_wavelengths:
            image.stated_wavelengths = from_band_names(self.stated.get("band names", "").split(","))
        if self.words("bbl"):
            image.bad_bands = zeros_in(self.numbers("bbl", image.bands))
        image.no_data += tuple(self.listed("data ignore value", 1).tolist())
        self.describe_gains(image, "data")
        image.georeferencing = image.georeferencing or map_georeferencing(self.stated)
        if len(start := [*self.listed("y start", 1), *self.listed("x start", 1)]) == 2:
            image.start = int(start[0]), int(start[1])
        size = re.fullmatch(PIXEL_SIZE, self.stated.get("pixel size", "").lower())
        if size and (unit := size[3] or "meters") in METRES:
            image.resolution_m = round((float(size[1]) * float(size[2])) ** 0.5 * METRES[unit], 6) or None

    def describe_gains(self, image: FileImage, prefix: str) -> None:
        scale, offset = image.scale_and_offset()
        scale = self.listed(f"{prefix} gain values", image.bands, scale)
        image.set_scaling(scale, self.listed(f"{prefix} offset values", image.bands, offset))

    def describe_reflectance(self, image: FileImage) -> None:
        """Each of these keys starts from the stored values, so none applies on top of another gain."""
        if image.scaling is None:
            self.describe_gains(image, "data reflectance")
        (factor,), (scale, offset) = self.listed("reflectance scale factor", 1, 0), image.scale_and_offset()
        if factor and (scale == 1).all():  # 0 stands for none
            if not 0 < factor < np.inf:
                raise self.wrong("reflectance scale factor", "is not above 0")
            image.set_scaling(1 / factor, offset / factor)


def data_and_header(path: Path) -> tuple[Path, Header | None]:
    """The data file and the header beside it, from the path of either."""
    if path.suffix.lower() != ".hdr":
        names = [stem + suffix for stem in (path.name, path.stem) for suffix in (".hdr", ".HDR", ".Hdr")]
        return path, next(map(Header, filter(Path.is_file, map(path.with_name, names))), None)
    header, fix = Header(path), "Name the data file instead of the header."
    usual = (".tif", ".tiff") if header.describes_tiff else DATA_SUFFIXES
    for suffixes in (("",), usual, RARE_SUFFIXES):
        files = [path.with_name(path.stem + end) for suffix in suffixes for end in (suffix, suffix.upper())]
        found = {file.stat().st_ino: file for file in reversed(files) if file.is_file()}
        if len(found) > 1:
            names = sorted(file.name for file in found.values())
            raise InputError(f"{path} could describe {' and '.join(names)}. {fix}")
        if found:
            return found.popitem()[1], header
    raise InputError(f"{path} has no data file beside it, such as {path.stem}{usual[0]}. {fix}")


def open_envi(data: Path, header: Header) -> FileImage:
    """The stored values. The header's `describe` methods add what they mean."""
    for key, (pattern, fix) in REFUSED.items():
        if re.search(pattern, header.stated.get(key, ""), re.I):
            raise header.wrong(key, "is not read", fix)
    sizes = {"r": header.integer("lines"), "c": header.integer("samples"), "b": header.integer("bands")}
    check_bands(header.where, sizes["b"])
    order = header.choice("byte order", {0: "<", 1: ">"}, default="0")
    dtype = np.dtype(order + header.choice("data type", DATA_TYPES))
    axes = header.choice("interleave", INTERLEAVES, default="bsq" if sizes["b"] == 1 else "")
    padding = header.words("major frame offsets") or ["0"]  # the bytes before and after each frame
    if len(padding) > 2 or not all(map(str.isdecimal, padding)):
        raise header.wrong("major frame offsets", "is not two integers")
    before, after = int(padding[0]), int(padding[-1])
    if (before or after) and axes == "brc":  # programs disagree on whether a frame is then a band or a line
        raise header.wrong("major frame offsets", "is read only with BIL and BIP", EXPORT)
    shape, start = tuple(sizes[axis] for axis in axes), header.integer("header offset", "0")
    frame = before + math.prod(shape[1:]) * dtype.itemsize + after
    size, end = data.stat().st_size, start + shape[0] * frame
    # A little padding is harmless. A whole spare row or band means that the header describes another cube.
    if not end <= size < end + max(frame, 512):
        fix = "It is truncated: copy it again, or correct" if size < end else "Correct"
        raise InputError(
            f"{data} has {size:,} bytes, but {Path(header.where).name} describes {end:,} "
            f"({sizes['r']} x {sizes['c']} x {sizes['b']} of {dtype.name}). {fix} the header."
        )
    source = RawCube(data, start + before, shape, dtype, axes, before + after)
    return FileImage.of(data, source, dtype, shape, axes)


def map_georeferencing(fields: Mapping[str, str]) -> dict[str, Any] | None:
    lines = [f"{key} = {{{fields[key]}}}" for key in MAP_KEYS if key in fields]
    if not lines:
        return None
    with tempfile.TemporaryDirectory() as folder:
        pixel = Path(folder, "pixel.img")
        pixel.write_bytes(bytes(2))
        text = "\n".join(["ENVI", "samples = 1", "lines = 1", "bands = 1", "data type = 2", *lines, ""])
        pixel.with_suffix(".hdr").write_text(text, encoding="utf-8")
        with open_dataset(pixel, driver="ENVI") as dataset:
            return georeferencing_of(dataset)
