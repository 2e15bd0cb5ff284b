"""Dotted config keys."""

import copy
import difflib
import re
from collections.abc import Container, Iterable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ablations.errors import InputError

Values = dict[str, Any]  # settings, nested as in the config
INTERPOLATION = re.compile(r"(\\*)\$\{")  # with any backslashes before it, which count in pairs


def plain(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    written = OmegaConf.to_container(node)  # resolving is slow, even where there is nothing to resolve
    return resolved(written, node) if "${" in str(written) else written


def resolved(raw: Any, node: Any) -> Any:
    """The node's values. `raw` holds them as they were written."""
    if not isinstance(raw, dict):
        return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    return {
        key: resolved(item, node[key]) if "${" in str(item) else copy.deepcopy(item)
        for key, item in raw.items()
    }


def read_only(values: dict[str, Any]) -> DictConfig:
    """A read-only config of resolved values. A `${` in one of them, as in a path, stays text."""
    config = OmegaConf.create(literal(values))
    OmegaConf.set_readonly(config, True)
    OmegaConf.set_struct(config, True)
    return config


def literal(value: Any) -> Any:
    """Escape a value, so that OmegaConf gives it back unchanged."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return INTERPOLATION.sub(r"\1\1\\${", value) if isinstance(value, str) and "${" in value else value


def with_values(config: DictConfig, changes: Mapping[str, Any]) -> DictConfig:
    """A read-only copy in which some keys have other values."""
    values = plain(config)
    for key, value in changes.items():
        assign(values, key, value)
    return read_only(values)


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    reduce(getitem, sections, values)[name] = value


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def is_under(key: str, parents: Iterable[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{parent}." for parent in parents))


def suggestion(name: str, known: Iterable[str]) -> str | None:
    known = sorted(known)
    same_leaf = [key for key in known if key != name and key.split(".")[-1] == name.split(".")[-1]]
    close = difflib.get_close_matches(name, known, 1, cutoff=0.85)
    return next(iter(close or same_leaf or difflib.get_close_matches(name, known, 1)), None)


def unknown_key(key: str, known: Iterable[str]) -> InputError:
    meant = suggestion(key, known)
    return InputError(
        f"There is no setting {key}. " + (f"Did you mean {meant}?" if meant else "--help lists them.")
    )


def as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def without(settings: dict[str, Any], keys: Container[str], prefix: str = "") -> dict[str, Any]:
    """Nested settings, less those with these dotted keys, and less the sections that this empties."""
    kept = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        rest = without(value, keys, f"{key}.") if isinstance(value, dict) else value
        if key not in keys and (rest or rest is value or not value):
            kept[name] = rest
    return kept
