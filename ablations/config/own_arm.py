"""The code that a run's settings name and the project does not ship, and what identifies it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from ablations.config.keys import flatten, plain
from ablations.config.own_code import load_own_code
from ablations.config.schema import HOOKS, Schema, find_schema, imported
from ablations.config.sources import OwnCode


@dataclass(frozen=True)
class OwnArm:
    """An arm that the project does not ship under that name."""

    section: Mapping[str, Any]  # of the config
    paths: tuple[str, ...]
    code: OwnCode

    @property
    def only_renamed(self) -> bool:
        """Whether this is a shipped operator under another name, in a YAML file of the user's."""
        return not self.code.identity()

    def identity(self) -> list[Any]:
        options = None if self.only_renamed else json.dumps(self.section, sort_keys=True)
        return [self.paths, options, self.code.identity()]


def targets(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each `_target_` at any depth, in lists too: its key and its value."""
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for name, value in items:
        if name == "_target_" and isinstance(value, str):
            yield f"{key}{name}", value
        else:
            yield from targets(value, f"{key}{name}.")


def arm_paths(section: Any, schema: Schema) -> dict[str, str]:
    """The settings that name the arm's code -> their values."""
    values = flatten({schema.arm_key: section})
    named = {key: value for key, value in values.items() if key.endswith("._target_")}
    return (
        named | {key: values[key] for key in [schema.module_key] if key in values} | schema.own_parts(section)
    )


def find_own_arm(config: DictConfig) -> OwnArm | None:
    """The user's own arm, if the config names one.

    Call this before the arm is built, so that the hashed code is what runs.
    """
    schema = find_schema(config.task)
    paths = arm_paths(section := plain(config.get(schema.arm_key)), schema)
    if list(paths.values()) in ([], [schema.shipped_arms.get(config.arm)]):
        return None
    code = load_own_code(*paths.values())
    for key, path in paths.items():
        imported(key, path)
    return OwnArm(section, tuple(paths.values()), code)


def find_own_code(config: DictConfig) -> dict[str, tuple[str, OwnCode]]:
    """The import path and the code of each setting that names a user's code, by the setting's key."""
    schema, values = find_schema(config.task), plain(config)
    flat = flatten(values)
    paths = dict(targets({name: section for name, section in values.items() if name not in HOOKS}))
    paths |= {key: flat[key] for key in ("task.schema", *schema.code_keys) if flat.get(key)}
    paths |= arm_paths(values.get(schema.arm_key), schema)
    # Telling a shipped module from a user's takes a while, which the shipped arms are spared.
    ours = [path for path in schema.shipped_arms.values() if flat["task._target_"].startswith("ablations.")]
    found = {key: (path, load_own_code(path)) for key, path in paths.items() if path not in ours}
    return {key: (path, code) for key, (path, code) in found.items() if code.sources or code.packages}
