"""A task's schema: its settings, and what the harness must know of them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import yaml

from ablations.config.glossary import Glossary
from ablations.config.keys import Values, flatten
from ablations.config.rules import COMMON_RULES, STAGE_RULES, Rule
from ablations.config.rules import LOOKS as LOOKS
from ablations.errors import InputError
from ablations.identity.snapshot import load_user_code
from ablations.import_paths import PACKAGE, advice_on_path

CONF = (PACKAGE / "conf").resolve()
HOOKS = ("callbacks", "logger")  # sections of Lightning objects, with any keys


@dataclass(frozen=True, kw_only=True)
class Schema:
    """All that is known of a task without building it (docs/adding-a-task.md)."""

    arm_key: str  # the config group, or the setting, whose value names the arm
    glossary: Glossary
    rules: Values = field(default_factory=dict)  # for its own settings, nested like them
    open_sections: tuple[str, ...] = ()  # their keys depend on the option chosen, so need no rule
    # Repairs or refuses values that are valid one by one, given the keys that were overridden.
    settle: Callable[[Values, Collection[str]], None] = lambda values, overridden: None
    # The keys that a run ignores, each with the reason, given the keys that other settings interpolate.
    unused: Callable[[Values, Collection[str]], dict[str, str]] = lambda values, interpolated: {}
    # What a reader of the report must know about runs with these values.
    cautions: Callable[[Values], list[str]] = lambda values: []

    # The settings or sections that stay out of a run's identity, by their full paths -> the reason.
    exempt: dict[str, str] = field(default_factory=dict)
    # Settings that were added later -> the value, their old behaviour, at which they stay out of it.
    added: dict[str, Any] = field(default_factory=dict)
    fingerprinted: tuple[str, ...] = ()  # keys of `data` whose effect a built-in data class hashes instead
    stage_of: dict[str, str] = field(default_factory=dict)  # a section that one stage alone reads -> which
    code_keys: tuple[str, ...] = ()  # besides each `_target_`, the settings that hold an import path

    shipped_arms: dict[str, str] = field(default_factory=dict)  # name -> `_target_`; any other is a user's
    module_key: str = ""  # an arm that has this setting wraps the class that it names, and takes its name
    # Further settings that name a user's code -> their import paths, given the arm's section.
    own_parts: Callable[[Values], dict[str, str]] = lambda arm: {}
    mlp_keys: tuple[str, str] | None = None  # for plan.match: an MLP's ratio, and the width it multiplies

    baseline: str | None = None  # the arm that a study compares with, unless its plan says
    sweep: str | None = None  # the study that a single run suggests
    first_sweep: str | None = None  # a quicker one, which a run on the default data suggests instead
    checks: tuple[str, ...] = ()  # those that are listed even if no arm has what they test
    batch_keys: tuple[str, ...] = ()  # besides `data` and batch sizes, what changes the batches
    weight_keys: tuple[str, ...] = ()  # what changes the initial weights
    recipe_keys: tuple[str, ...] = ()  # besides the stages' own, what changes only the optimiser
    check_keys: dict[str, tuple[str, ...]] = field(default_factory=dict)  # varying these excuses a warning
    named_sections: tuple[str, ...] = ()  # besides stages, those that a label names in full
    group_keys: dict[str, str] = field(default_factory=dict)  # groups that set a key of another name

    eval_rules: dict[str, Rule] = field(default_factory=dict)  # for its own options of eval.py
    # For `eval.py data=...`: the data to score, from the run's own, the group's, and the keys overridden.
    other_data: Callable[[Values, Values, Collection[str]], Values] | None = None

    def all_rules(self, stages: Collection[str]) -> dict[str, Rule]:
        return flatten(COMMON_RULES | dict.fromkeys(stages, STAGE_RULES)) | flatten(self.rules)


def imported(key: str, path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        advice = "." in path and advice_on_path(path)
        cause = advice or f"{error}. It must be installed, or in the current folder."
        raise InputError(f"Cannot import {key}={path}: {cause}") from error


def find_schema(task: Mapping[str, Any]) -> Schema:
    """The task's schema. Where `task.schema` names it, the task's class and torch are not imported."""
    load_user_code(task.get("schema") or task["_target_"])
    if task.get("schema"):
        schema = imported("task.schema", task["schema"])
    else:
        schema = getattr(imported("task._target_", task["_target_"]), "schema", None)
    if not isinstance(schema, Schema):
        raise InputError(f"task={task['name']} has no Schema. Give its class one, as `schema`.")
    return schema


def built_in_schemas() -> dict[str, Schema]:
    options = (yaml.safe_load(file.read_bytes()) for file in sorted(CONF.glob("task/*.yaml")))
    return {option["task"]["name"]: find_schema(option["task"]) for option in options}
