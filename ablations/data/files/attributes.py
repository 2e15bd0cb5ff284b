"""What an array's attributes say of its values: by the CF conventions, and as missions spell the same."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ablations.data.files.rasters import FileImage, Source
from ablations.data.raster import Window
from ablations.errors import InputError

NO_DATA_KEYS = ("fillvalue", "missingvalue", "dataignorevalue", "nodata", "nodatavalue", "nodatavals")
SCALE_KEYS = ("scalefactor", "reflectancescalefactor", "slope")
LIST_ITEM = re.compile(r"[^\s,;{}\[\]()]+")


def normalised(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def text(value: Any) -> str:
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return value if isinstance(value, str) else ""


class Attributes:
    def __init__(self, stated: Mapping[str, Any], where: str) -> None:
        self.stated, self.where = stated, where

    def named(self, *keys: str) -> list[str]:
        """The attributes that spell these keys in any way, in the order of the keys."""
        return [name for key in keys for name in sorted(self.stated, reverse=True) if normalised(name) == key]

    def numbers(self, name: str, *counts: int, dtype: Any = None) -> np.ndarray:
        """`dtype` is the array's own type. With `_Unsigned`, its values are written in the signed one."""
        value = self.stated[name]
        values = np.ravel(LIST_ITEM.findall(text(value).replace("None", "nan")) or value)
        try:
            values = values if values.dtype.kind in "iuf" else values.astype(float)
        except (ValueError, TypeError) as error:
            raise self.wrong(name, "is not a number") from error
        if counts and len(values) not in counts:
            expected = " or ".join(map(str, sorted(set(counts))))
            raise self.wrong(name, f"has {len(values)} values, not {expected}")
        return values.astype(dtype) if dtype == f"u{values.dtype.name}" else values

    def wrong(self, name: str, fault: str) -> InputError:
        return InputError(f"The attribute {name} of {self.where} {fault}. Correct or remove it.")

    def no_data(self, dtype: str) -> tuple[float, ...]:
        lists = (self.numbers(name, dtype=dtype).tolist() for name in self.named(*NO_DATA_KEYS))
        return tuple(dict.fromkeys(mark for marks in lists for mark in marks))

    def scaling(self, bands: int = 1) -> tuple[Any, Any]:
        """The scale and offset: each one number, or one for each band."""
        scales = {name: self.numbers(name, 1, bands).astype(float) for name in self.named(*SCALE_KEYS)}
        name = next((name for name, values in scales.items() if (values != 1).any()), "scale_factor")
        scale, kind = scales.get(name, np.ones(1)), normalised(name)
        if not (np.isfinite(scale).all() and scale.any()):
            raise self.wrong(name, f"is {scale[0]:g}")
        # Only CF's spelling is sure to multiply. NEON's Scale_Factor of 10000 divides, as ENVI's does.
        is_cf = name == "scale_factor"
        divides = kind == "reflectancescalefactor" or (kind == "scalefactor" and not is_cf and min(scale) > 1)
        for other in self.named("addoffset", *(() if is_cf else ("offset", "intercept"))):
            if (offset := self.numbers(other, 1, bands)).any():
                if divides or (normalised(other) != "addoffset" and kind != "slope"):
                    raise InputError(
                        f"{self.where} has {name} and {other}, which programs combine in different ways. "
                        "State them as scale_factor and add_offset, for stored * scale_factor + add_offset."
                    )
                return scale, offset
        return 1 / scale if divides else scale, 0.0

    def describe(self, image: FileImage) -> None:
        """Give the image its no-data values, its scale and offset, and its valid range."""
        image.no_data = self.no_data(image.dtype)
        scale, offset = self.scaling(image.bands)
        image.set_scaling(scale, offset)
        bounds = [-np.inf, np.inf]
        for key, first, count in (("validmin", 0, 1), ("validmax", 1, 1), ("validrange", 0, 2)):
            for name in self.named(key):
                values = self.numbers(name, count, dtype=image.dtype)
                # Floats beside packed integers are in the unpacked unit.
                unpacked = "int" in image.dtype and np.asarray(self.stated[name]).dtype.kind == "f"
                if unpacked and image.scaling is not None:
                    if np.size(scale) + np.size(offset) > 2 or np.min(scale) < 0:
                        raise self.wrong(name, "is not in the stored type")
                    values = np.rint((values - offset) / scale)
                bounds[first : first + count] = values.tolist()
                if bounds[0] > bounds[1]:
                    raise self.wrong(name, "leaves no value valid")
        if np.isfinite(bounds).any():
            image.source = partial(_read_valid, image.source, bounds)


def _read_valid(source: Source, bounds: list[float], window: Window, bands: np.ndarray) -> np.ndarray:
    values = source(window, bands)
    return np.ma.masked_where((values < bounds[0]) | (values > bounds[1]), values)
