"""A record is a dataclass that is stored as versioned JSON, and checked against its types when it is read.

A field's metadata may give its `key` in the file: another name, None to leave it out, or OTHER_KEYS.
"""

import json
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ablations.errors import InputError
from ablations.store.files import write_text
from ablations.store.migrations import format_of, upgraded

T = TypeVar("T")

OTHER_KEYS = "*"
RESTORE = "Restore it, or delete it to redo the work."


@cache
def layout(kind: Any) -> dict[str, tuple[str, Any]]:
    """Key in the file -> the field's name and type."""
    types = get_type_hints(kind)
    keys = {field.name: field.metadata.get("key", field.name) for field in fields(kind)}
    return {key: (name, types[name]) for name, key in keys.items() if key}


def encode(record: Any) -> dict[str, Any]:
    values = {key: getattr(record, name) for key, (name, _) in layout(record.__class__).items()}
    others = values.pop(OTHER_KEYS, {})
    return others | values


def decode(kind: Any, value: Any, key: str = "") -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any or type(value) is kind or (kind is float and type(value) is int and abs(value) < 2**1023):
        return value
    if origin is Literal and value in inner:
        return value
    if origin in (UnionType, Union):  # always `X | None`
        return None if value is None else decode(inner[0], value, key)
    if origin is list and isinstance(value, list):
        return [decode(inner[0], item, key) for item in value]
    if origin is dict and isinstance(value, dict):
        return {name: decode(inner[1], item, name) for name, item in value.items()}
    if hasattr(kind, "__dataclass_fields__") and isinstance(value, dict):
        known = layout(kind)
        value = value | {OTHER_KEYS: {name: item for name, item in value.items() if name not in known}}
        present = {key: field for key, field in known.items() if value.get(key) is not None}
        return kind(**{name: decode(hint, value[key], key) for key, (name, hint) in present.items()})
    raise ValueError(f"{key} cannot be {value!r:.40}")


def write_record(path: Path, record: Any) -> None:
    stored = {"format": format_of(path), **(record if isinstance(record, dict) else encode(record))}
    write_text(path, json.dumps(stored, indent=1, allow_nan=False, default=encode) + "\n")


def read_record(path: Path, kind: type[T], fix: str = RESTORE) -> T:
    try:
        stored = json.loads(path.read_bytes())
        version = checked_format(path, stored)
        del stored["format"]
        return upgraded(path, version, decode(kind, stored))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). {fix}") from error


def checked_format(path: Path, stored: object) -> int:
    version = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is damaged: it states no format. {RESTORE}")
    if version > (newest := format_of(path)):
        raise InputError(
            f"{path} has format {version}, but this release reads up to {newest}. Upgrade attn-arms."
        )
    return version
