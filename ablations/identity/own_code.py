"""The code that a run's settings name and the project does not ship, and what identifies it."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from ablations.config.keys import flatten, plain
from ablations.config.schema import HOOKS, Schema, find_schema, imported
from ablations.identity.hashing import fingerprint
from ablations.identity.pinning import load_own_code
from ablations.identity.sources import OwnCode, Source, version_of
from ablations.import_paths import LIBRARIES, in_harness
from ablations.store.migrations import as_hashed
from ablations.store.result import Fingerprints


@dataclass(frozen=True)
class OwnArm:
    """An arm that the project does not ship under that name."""

    section: Mapping[str, Any]  # of the config
    paths: tuple[str, ...]
    code: OwnCode

    @property
    def only_renamed(self) -> bool:
        """Whether this is a shipped operator under another name, in a YAML file of the user's."""
        return not self.code


@dataclass(frozen=True)
class RunCode:
    """All of the user's code in one run."""

    arm: OwnArm | None
    by_key: dict[str, tuple[str, OwnCode]]  # each setting that names some -> its import path, and that code

    @classmethod
    def of(cls, config: DictConfig) -> "RunCode":
        """Call this before the task is built, so that the hashed code is what runs."""
        return cls(find_own_arm(config), find_own_code(config))

    @property
    def has_own_operator(self) -> bool:
        return self.arm is not None and not self.arm.only_renamed

    @property
    def sources(self) -> dict[str, Source]:
        return {name: source for _, code in self.by_key.values() for name, source in code.sources.items()}

    def fingerprints(self) -> Fingerprints:
        return Fingerprints(
            operator=fingerprint(code_identity(self.arm.code)) if self.arm and self.has_own_operator else "",
            own_code={path: fingerprint(code_identity(code)) for path, code in self.by_key.values()},
        )


def code_identity(code: OwnCode) -> list[tuple[str, str]]:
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
    """The settings that name the arm's code -> their values."""
    values = flatten({schema.arm_key: section})
    named = {key: value for key, value in values.items() if key.endswith("._target_")}
    return (
        named | {key: values[key] for key in [schema.module_key] if key in values} | schema.own_parts(section)
    )


def find_own_arm(config: DictConfig) -> OwnArm | None:
    """The user's own arm, if the config names one."""
    schema = find_schema(config.task)
    paths = arm_paths(section := plain(config.get(schema.arm_key)), schema)
    if list(paths.values()) in ([], [schema.shipped_arms.get(config.arm)]):
        return None
    code = load_own_code(*paths.values())
    for key, path in paths.items():
        imported(key, path)
    return OwnArm(section, tuple(paths.values()), code)


def find_own_code(config: DictConfig) -> dict[str, tuple[str, OwnCode]]:
    schema, values = find_schema(config.task), plain(config)
    flat = flatten(values)
    paths = dict(targets({name: section for name, section in values.items() if name not in HOOKS}))
    paths |= {key: flat[key] for key in ("task.schema", *schema.code_keys) if flat.get(key)}
    paths |= arm_paths(values.get(schema.arm_key), schema)
    # Telling a shipped module from a user's takes a while, which the shipped arms are spared.
    ours = [path for path in schema.shipped_arms.values() if in_harness(flat["task._target_"])]
    found = {key: (path, load_own_code(path)) for key, path in paths.items() if path not in ours}
    return {key: (path, code) for key, (path, code) in found.items() if code}
