"""Overrides as users type them, and commands as they would."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from ablations.config.keys import as_typed, flatten, literal

# These have an entry in the defaults list, before `debug`. Hydra would refuse the plus that users expect.
OPTIONAL_GROUPS = ("experiment", "callbacks", "logger")
WORD = re.compile(r"[A-Za-z_/][A-Za-z0-9_/.-]*")
NUMBER = re.compile(r"[-+]?[\d_.]+(e[-+]?\d+)?")


def for_hydra(override: str) -> str:
    """Rewrite an override so that Hydra reads it as it was meant.

    Its grammar refuses a path with accents or brackets, and splits one at its commas.
    """
    key, _, value = override.partition("=")
    if key.removeprefix("+") in OPTIONAL_GROUPS and not value.startswith("{"):
        return override.removeprefix("+")
    if has_braces_on_disk(path := value.strip("'")) and "," not in path:
        return f"{key}={quoted(path)}"
    if not value or value[0] in "'\"" or key.startswith("-") or WORD.fullmatch(value):
        return override
    parts = value.split(",")
    if key in ("out", "run") or is_path(value):
        parts = [value]
    elif not all(map(is_path, parts)) and (value[0] in "[{" or is_readable(override)):
        return override
    return f"{key}=" + ",".join(map(quoted, parts))


def quoted(text: str) -> str:
    """Quote a value for Hydra. A `${` that is part of a file's or a folder's name is no interpolation."""
    return QuotedString(literal(text) if has_braces_on_disk(text) else text, Quote.single).with_quotes()


def has_braces_on_disk(text: str) -> bool:
    return any("${" in path.name and is_path(str(path)) for path in (Path(text), *Path(text).parents))


def is_path(text: str) -> bool:
    return not NUMBER.fullmatch(text) and os.path.exists(text)  # noqa: PTH110 - never raises


def is_readable(override: str) -> bool:
    try:
        return bool(OverridesParser.create().parse_overrides([override]))
    except HydraException:
        return False


def parse_value(text: str) -> Any:
    return OverridesParser.create().parse_override(f"_={text}").value()


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    """Each override's value, by its key. A dict also counts by each key in it, as `finetune={lr:0.1}`."""
    found = {}
    for override in overrides:
        found[key_of(override)] = text = override.partition("=")[2]
        if text.startswith("{") and is_readable(override):
            inner = flatten({key_of(override): parse_value(text)})
            found |= {key: as_typed(value) for key, value in inner.items()}
    return found


def command(installed: str, *arguments: object) -> str:
    """How the user would type one of our commands."""
    script = {"arms-train": "train.py", "arms-eval": "eval.py"}.get(installed)
    in_checkout = sys.argv[0].endswith(".py") and Path("train.py").exists()
    program = f"python {script}" if script and in_checkout else installed
    return f"{program} {shlex.join(map(str, arguments))}"
