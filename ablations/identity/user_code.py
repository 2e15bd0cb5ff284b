"""The user's code that a run's settings name, and what identifies it."""

import hashlib
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig

from ablations.config.keys import flatten, plain
from ablations.config.schema import HOOKS, Schema, find_schema, imported
from ablations.identity.hashing import fingerprint
from ablations.identity.snapshot import load_user_code
from ablations.identity.sources import UserCode, version_of
from ablations.import_paths import LIBRARIES, in_harness
from ablations.store.migrations import as_hashed
from ablations.store.result import Fingerprints, Result


class RunCode:
    """All of the user's code in one run. Make it before the task, so that the hashed code is what runs."""

    def __init__(self, config: DictConfig) -> None:
        self.arm = find_custom_arm(config)
        self.operator = load_user_code(*self.arm)  # empty if the arm is a built-in one, under whatever name
        self.by_key = {key: path for key, path in import_paths(config).items() if load_user_code(path)}
        self.sources = load_user_code(*self.by_key.values()).sources
        self.identities = {path: code_identity(load_user_code(path)) for path in self.by_key.values()}
        self.fingerprints = Fingerprints(
            operator=fingerprint(code_identity(self.operator)) if self.operator else "",
            own_code={path: fingerprint(identity) for path, identity in self.identities.items()},
        )

    def edited_since(self, stored: Result) -> str | None:
        """The arm, or else the first import path, whose code is not what a stored run recorded."""
        then, now = stored.fingerprints, self.fingerprints
        if then.operator not in ("", now.operator):
            return stored.arm
        return next((path for path, old in then.own_code.items() if now.own_code.get(path, old) != old), None)


def code_identity(code: UserCode) -> list[tuple[str, str]]:
    """Each module's text and each installed package's version, by name."""
    found = [(name, source.text) for name, source in code.sources.items()]
    found += [(package, version_of(package)) for package in code.packages]
    if any(name.partition(".")[0] in LIBRARIES for name, _ in found):
        # A hash spells `ablations.models` as `models`, but here the two are different packages.
        found.append(("", hashlib.sha256(repr(sorted(found)).encode()).hexdigest()))
    return sorted(found, key=lambda entry: as_hashed(entry[0]))


def targets(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each `_target_` at any depth, in lists too: its key and its value."""
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for name, value in items:
        if name == "_target_" and isinstance(value, str):
            yield f"{key}{name}", value
        else:
            yield from targets(value, f"{key}{name}.")


def arm_paths(section: Any, schema: Schema) -> dict[str, str]:
    """The settings that name the arm's code -> their import paths."""
    values = flatten({schema.arm_key: section})
    keys = [*(key for key in values if key.endswith("._target_")), schema.module_key]
    return {key: values[key] for key in keys if key in values} | schema.own_parts(section)


def find_custom_arm(config: DictConfig) -> list[str]:
    """Import a custom arm, and return its import paths. A built-in arm under its usual name has none."""
    schema = find_schema(config.task)
    paths = arm_paths(plain(config.get(schema.arm_key)), schema)
    if list(paths.values()) == [schema.shipped_arms.get(config.arm)]:
        return []
    load_user_code(*paths.values())
    for key, path in paths.items():
        imported(key, path)
    return list(paths.values())


def import_paths(config: DictConfig) -> dict[str, str]:
    """The settings that may name a user's code -> their import paths."""
    schema, values = find_schema(config.task), plain(config)
    flat = flatten(values)
    paths = dict(targets({name: section for name, section in values.items() if name not in HOOKS}))
    paths |= {key: flat[key] for key in ("task.schema", *schema.code_keys) if flat.get(key)}
    paths |= arm_paths(values.get(schema.arm_key), schema)
    # Telling a built-in module from a user's takes a while, which the built-in arms are spared.
    built_in = schema.shipped_arms.values() if in_harness(flat["task._target_"]) else ()
    return {key: path for key, path in paths.items() if path not in built_in}
