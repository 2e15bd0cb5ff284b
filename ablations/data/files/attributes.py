"""What an array's attributes say of its values: by the CF conventions, and as missions spell the same."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ablations.data.files.stored import Contents, Valid
from ablations.errors import InputError

NO_DATA_KEYS = ("fillvalue", "missingvalue", "dataignorevalue", "nodata", "nodatavalue", "nodatavals")
SCALE_KEYS = ("scalefactor", "reflectancescalefactor", "slope")


def plain(name: str) -> str:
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
        return [name for key in keys for name in sorted(self.stated, reverse=True) if plain(name) == key]

    def numbers(self, name: str, counts: tuple[int, ...] = ()) -> np.ndarray:
        value = self.stated[name]
        words = re.findall(r"[^\s,;{}\[\]()]+", text(value).replace("None", "nan"))
        values = np.ravel(words or value)
        try:
            values = values if values.dtype.kind in "iuf" else values.astype(float)
        except (ValueError, TypeError) as error:
            raise self.wrong(name, "is not a number") from error
        if counts and len(values) not in counts:
            raise self.wrong(
                name, f"has {len(values)} values, not {' or '.join(map(str, sorted({*counts})))}"
            )
        return values

    def wrong(self, name: str, fault: str) -> InputError:
        return InputError(f"The attribute {name} of {self.where} {fault}. Correct or remove it.")

    def stored(self, name: str, dtype: np.dtype, counts: tuple[int, ...] = ()) -> np.ndarray:
        """Values in the array's own type. With `_Unsigned`, they are written in another."""
        values = self.numbers(name, counts)
        signed = (dtype.kind, values.dtype.kind, values.itemsize) == ("u", "i", dtype.itemsize)
        return values.astype(dtype) if signed else values

    def no_data(self, dtype: np.dtype) -> tuple[float, ...]:
        marks = [mark for name in self.named(*NO_DATA_KEYS) for mark in self.stored(name, dtype).tolist()]
        return tuple(dict.fromkeys(marks))

    def scaling(self, bands: int = 1) -> tuple[Any, Any]:
        """The scale and offset: each one number, or one for each band."""
        scales = {name: self.numbers(name, (1, bands)).astype(float) for name in self.named(*SCALE_KEYS)}
        name = next((name for name, values in scales.items() if (values != 1).any()), "scale_factor")
        scale, kind = scales.get(name, np.ones(1)), plain(name)
        if not (np.isfinite(scale).all() and scale.any()):
            raise self.wrong(name, f"is {scale[0]:g}")
        # Only CF's spelling is sure to multiply. NEON's Scale_Factor of 10000 divides, as ENVI's does.
        divides = kind == "reflectancescalefactor" or (
            kind == "scalefactor" and name != "scale_factor" and (scale > 1).all()
        )
        for other in self.named("addoffset", *(() if name == "scale_factor" else ("offset", "intercept"))):
            if (offset := self.numbers(other, (1, bands))).any():
                if divides or (plain(other) != "addoffset" and kind != "slope"):
                    raise InputError(
                        f"{self.where} has {name} and {other}, which programs combine in different ways. "
                        "State them as scale_factor and add_offset, for stored * scale_factor + add_offset."
                    )
                return scale, offset
        return 1 / scale if divides else scale, 0.0

    def limit(self, contents: Contents) -> None:
        """Mask what lies outside the valid range, once the scale is known."""
        bounds = [-np.inf, np.inf]
        for key, sides in (("validmin", [0]), ("validmax", [1]), ("validrange", [0, 1])):
            for name in self.named(key):
                values = self.stored(name, contents.dtype, (len(sides),))
                # Floats beside packed integers are in the unpacked unit.
                unpacked = contents.dtype.kind in "iu" and np.asarray(self.stated[name]).dtype.kind == "f"
                if unpacked and contents.scaled:
                    if np.size(contents.scale) + np.size(contents.offset) > 2 or np.min(contents.scale) < 0:
                        raise self.wrong(name, "is not in the stored type")
                    values = np.rint((values - contents.offset) / contents.scale)
                for side, value in zip(sides, values.tolist(), strict=True):
                    bounds[side] = value
                if bounds[0] > bounds[1]:
                    raise self.wrong(name, "leaves no value valid")
        if np.isfinite(bounds).any():
            contents.source = Valid(contents.source, (), *bounds)
