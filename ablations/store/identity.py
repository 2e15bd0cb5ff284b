"""A folder's name follows from all that can change its result, and from nothing else."""

import hashlib
import json
import re
from collections.abc import Container
from typing import Any


def fingerprint(settings: Any) -> str:
    return hashlib.sha256(json.dumps(canonical(settings), sort_keys=True).encode()).hexdigest()[:12]


def canonical(value: Any) -> Any:
    """A value as it is hashed.

    Nulls are left out, so a new key that is null by default keeps stored hashes valid.
    """
    if isinstance(value, dict):
        return {key: canonical(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_released(settings: Any) -> Any:
    """Settings as earlier releases hashed them: without keys of these three names, at any depth."""
    dropped = ("_target_", "backend", "epochs")
    return json.loads(json.dumps(settings), object_hook=lambda part: without(part, dropped))


def without(settings: dict[str, Any], keys: Container[str], prefix: str = "") -> dict[str, Any]:
    """Nested settings, less those with these dotted keys, and less the sections that this empties."""
    kept = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        rest = without(value, keys, f"{key}.") if isinstance(value, dict) else value
        if key not in keys and (rest or rest is value or not value):
            kept[name] = rest
    return kept


def merged(*parts: dict[str, Any]) -> dict[str, Any]:
    """Like `|`, but no part can hide another's value: where they differ, both stay."""
    whole: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            if value is not None:
                whole[key] = value if whole.get(key, value) == value else [whole[key], value]
    return whole


def readable(name: str) -> str:
    return re.sub(r"[^\w.]+", "_", name)[:40]
