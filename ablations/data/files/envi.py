"""ENVI: a text header beside raw values.

The header is parsed here because GDAL pads a short data file with zeros, refuses a byte-order mark and
stops at a long line. GDAL still interprets the map keys.
"""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ablations.data.files.access import check_bands, read_text
from ablations.data.files.gdal import georeferencing_of, open_dataset
from ablations.data.files.stored import Contents, RawCube, StatedWavelengths
from ablations.data.files.units import from_band_names
from ablations.errors import InputError

DATA_SUFFIXES = ("", ".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin", ".envi", ".cube", ".rfl")
RARE_SUFFIXES = (".pix", ".hyspex")
DATA_TYPES = {
    "1": "u1",
    "2": "i2",
    "3": "i4",
    "4": "f4",
    "5": "f8",
    "12": "u2",
    "13": "u4",
    "14": "i8",
    "15": "u8",
}
INTERLEAVES = {"bsq": "brc", "bil": "rbc", "bip": "rcb"}
MAP_KEYS = ("map info", "coordinate system string", "projection info", "geo points", "rpc info")
PIXEL_SIZE = r"(\d*\.?\d+(?:e[-+]?\d+)?)\s*,\s*(\d*\.?\d+(?:e[-+]?\d+)?)(?:\s*,\s*units\s*=\s*(\w+))?"
METRES = {"meters": 1.0, "km": 1000.0, "kilometers": 1000.0, "feet": 0.3048}


class Header:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = re.sub(r"(?m)^[ \t]*;.*$", "", read_text(path))
        if not text.lstrip().upper().startswith("ENVI"):
            raise InputError(
                f"{path} is not an ENVI header: its first line is not ENVI. Export the image again."
            )
        self.fields: dict[str, str] = {}
        for key, value in re.findall(r"(?m)^([^=\n]+)=(\s*\{[^}]*\}?|.*)", text):
            name, value = " ".join(key.lower().replace("_", " ").split()), value.strip()
            if value.startswith("{") and not value.endswith("}"):
                raise InputError(
                    f"{path} is truncated: the list `{name}` has no closing brace. Copy it again."
                )
            self.fields[name] = value.strip("{}").strip()

    def wrong(self, key: str, expected: str) -> InputError:
        value = " ".join(self.fields.get(key, "")[:40].split())
        found = f"has `{key} = {value}`" if key in self.fields else f"lacks `{key}`"
        return InputError(f"{self.path} {found}. Correct the header: it should be {expected}.")

    def integer(self, key: str, default: str = "") -> int:
        value = self.fields.get(key, default)
        if not value.isdecimal():
            raise self.wrong(key, "an integer")
        return int(value)

    def choice(self, key: str, options: dict[str, str], default: str = "") -> str:
        value = self.fields.get(key, default).lower()
        if value not in options:
            raise self.wrong(key, f"one of {', '.join(options)}")
        return options[value]

    def words(self, key: str) -> list[str]:
        return self.fields.get(key, "").replace(",", " ").split()

    def numbers(self, key: str, count: int) -> np.ndarray | None:
        words = self.words(key)
        if words and len(words) != count:
            raise InputError(
                f"{self.path} has {len(words)} values in `{key}`, not {count}. Correct the header."
            )
        try:
            return np.array(words, np.float64) if words else None
        except ValueError as error:
            raise self.wrong(key, "numeric") from error

    @property
    def describes_tiff(self) -> bool:
        return "tiff" in self.fields.get("file type", "").lower()

    def describe_bands(self, contents: Contents) -> None:
        if centres := self.words("wavelength") or self.words("wavelengths"):
            contents.wavelengths = StatedWavelengths(centres, self.fields.get("wavelength units", ""))
        elif not contents.wavelengths:
            contents.wavelengths = from_band_names(self.fields.get("band names", "").split(","))
        if (good := self.numbers("bbl", contents.bands)) is not None:
            contents.bad_bands = tuple(np.flatnonzero(good == 0).tolist())
        if (ignored := self.numbers("data ignore value", 1)) is not None:
            contents.no_data += (ignored.item(),)
        if (gains := self.numbers("data gain values", contents.bands)) is not None:
            contents.scale = gains
        if (offsets := self.numbers("data offset values", contents.bands)) is not None:
            contents.offset = offsets

    def describe_reflectance(self, contents: Contents) -> None:
        """Each of these keys starts from the stored values, so none applies on top of another gain."""
        if not contents.scaled:
            gains, offsets = (
                self.numbers(f"data reflectance {kind} values", contents.bands) for kind in ("gain", "offset")
            )
            contents.scale, contents.offset = 1 if gains is None else gains, 0 if offsets is None else offsets
        factor = self.numbers("reflectance scale factor", 1)
        if factor is not None and factor.item() and np.all(np.equal(contents.scale, 1)):  # 0 stands for none
            if not 0 < factor.item() < np.inf:
                raise self.wrong("reflectance scale factor", "above 0")
            contents.scale, contents.offset = 1 / factor, contents.offset / factor

    def describe_location(self, contents: Contents) -> None:
        contents.georeferencing = contents.georeferencing or map_georeferencing(self.fields)
        row, column = (self.numbers(f"{axis} start", 1) for axis in "yx")
        if row is not None and column is not None:
            contents.start = int(row.item()), int(column.item())
        size = re.fullmatch(PIXEL_SIZE, self.fields.get("pixel size", "").lower())
        if size and (unit := size[3] or "meters") in METRES:
            contents.resolution_m = round((float(size[1]) * float(size[2])) ** 0.5 * METRES[unit], 6) or None

    def frame_offsets(self, kind: str) -> tuple[int, int]:
        """The bytes before and after each frame."""
        words = self.words(key := f"{kind} frame offsets") or ["0"]
        if len(words) > 2 or not all(word.isdecimal() for word in words):
            raise self.wrong(key, "two integers")
        return int(words[0]), int(words[-1])

    def refuse(self, key: str, fix: str) -> InputError:
        return InputError(f"{self.path} has `{key} = {self.fields[key][:60]}`, which is not read. {fix}")


def header_beside(data: Path) -> Header | None:
    names = [stem + suffix for stem in (data.name, data.stem) for suffix in (".hdr", ".HDR", ".Hdr")]
    return next((Header(path) for name in names if (path := data.with_name(name)).is_file()), None)


def data_beside(header: Header) -> Path:
    suffixes = ("", ".tif", ".tiff") if header.describes_tiff else DATA_SUFFIXES
    stem = header.path.stem
    for suffix_group in (suffixes[:1], suffixes[1:], RARE_SUFFIXES):
        paths = [
            header.path.with_name(stem + case(suffix))
            for suffix in suffix_group
            for case in (str.lower, str.upper)
        ]
        found = {path.stat().st_ino: path for path in reversed(paths) if path.is_file()}
        if len(found) > 1:
            names = " and ".join(sorted(path.name for path in found.values()))
            raise InputError(
                f"{header.path} could describe {names}. Name the data file instead of the header."
            )
        if found:
            return found.popitem()[1]
    raise InputError(
        f"{header.path} has no data file beside it, such as {stem}{suffixes[1]}. "
        "Put it there, or name the data file instead of the header."
    )


def open_envi(data: Path, header: Header) -> Contents:
    """The stored values. The header's `describe` methods add what they mean."""
    export = "Export it as an ENVI Standard image or a GeoTIFF."
    if re.search("library|meta|virtual", header.fields.get("file type", ""), re.I):
        raise header.refuse("file type", export)
    if header.fields.get("read procedures"):
        raise header.refuse("read procedures", export)
    sizes = {"r": header.integer("lines"), "c": header.integer("samples"), "b": header.integer("bands")}
    check_bands(str(header.path), sizes["b"])
    if header.integer("file compression", "0"):
        raise InputError(
            f"{data} is compressed. Unpack it with gunzip, and drop `file compression` from its header."
        )
    order = header.choice("byte order", {"0": "<", "1": ">"}, default="0")
    dtype = np.dtype(order + header.choice("data type", DATA_TYPES))
    axes = header.choice("interleave", INTERLEAVES, default="bsq" if sizes["b"] == 1 else "")
    if any(header.frame_offsets("minor")):
        raise header.refuse("minor frame offsets", export)
    before, after = header.frame_offsets("major")
    if (before or after) and axes == "brc":  # programs disagree on whether a frame is then a band or a line
        raise header.refuse("major frame offsets", f"It is read only with BIL and BIP. {export}")
    shape, start = tuple(sizes[axis] for axis in axes), header.integer("header offset", "0")
    frame = before + math.prod(shape[1:]) * dtype.itemsize + after
    size, end = data.stat().st_size, start + shape[0] * frame
    # A little padding is harmless. A whole spare row or band means that the header describes another cube.
    if not end <= size < end + max(frame, 512):
        fix = (
            "It is truncated: copy it again, or correct the header." if size < end else "Correct the header."
        )
        raise InputError(
            f"{data} has {size:,} bytes, but {header.path.name} describes {end:,} "
            f"({sizes['r']} x {sizes['c']} x {sizes['b']} of {dtype.name}). {fix}"
        )
    cube = RawCube(data, start + before, shape, dtype, axes, before + after)
    return Contents(cube, sizes["b"], sizes["r"], sizes["c"], dtype)


def map_georeferencing(fields: dict[str, str]) -> dict[str, Any] | None:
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
