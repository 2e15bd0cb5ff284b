"""Settings as a hash, and as a part of a folder's name."""

import hashlib
import json
import re
from typing import Any

from ablations.store.migrations import as_hashed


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
    if isinstance(value, str):
        return as_hashed(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def readable(name: str) -> str:
    return re.sub(r"[^\w.]+", "_", name)[:40]
