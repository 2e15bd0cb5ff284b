"""The settings that every run has, and what a task says of its own."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import yaml

from ablations.config.glossary import Glossary
from ablations.config.keys import flatten
from ablations.config.rules import (
    BELOW_ONE,
    COUNT,
    NOT_NEGATIVE,
    NULL,
    PATH,
    POSITIVE,
    SWITCH,
    TEXT,
    Rule,
    list_of,
    one_of,
    whole,
)
from ablations.errors import InputError
from ablations.identity.pinning import load_own_code
from ablations.import_paths import PACKAGE, advice_on_path

Values = dict[str, Any]

CONF = (PACKAGE / "conf").resolve()
HOOKS = ("callbacks", "logger")  # sections of Lightning objects, with any keys
KEYS = list_of(TEXT, "a list of settings, such as [model.depth]")
LOOKS = list_of(
    whole(3),
    "up to 20 rising numbers of seeds from 3 up, such as [5,10,15]",
    lambda looks: 0 < len(looks) <= 20 and looks == sorted(set(looks)),
)
PILOT_SEEDS = Rule(
    lambda count: COUNT.accepts(count) and count <= 20, "a number of seeds up to 20"
) | list_of(
    whole(0), "a list of as many different ones", lambda seeds: 0 < len(seeds) == len(set(seeds)) <= 20
)
BUNDLES = ("plan.arms", "plan.ladder")  # sections with any keys, each a list of overrides
STAGE_RULES = {
    "steps": COUNT | NULL,
    "epochs": POSITIVE | NULL,
    "batch_size": COUNT,
    "lr": POSITIVE | list_of(POSITIVE, "a list of different ones", lambda lrs: 0 < len(lrs) == len(set(lrs))),
    "optimizer": one_of("adamw", "muon"),
    "betas": list_of(BELOW_ONE, "two numbers below 1, such as [0.9,0.95]", lambda pair: len(pair) == 2),
    "weight_decay": NOT_NEGATIVE,
    "warmup": BELOW_ONE,
    "clip": POSITIVE,
}
COMMON_RULES: Values = {
    "seed": whole(0),
    "out": PATH,
    "fresh": SWITCH,
    "stale": one_of("stop", "retrain"),
    "detach": SWITCH,
    "parallel": COUNT | one_of("auto"),
    "arm": TEXT,
    "task": {
        "_target_": TEXT,
        "schema": TEXT | NULL,
        "name": TEXT,
        "stages": list_of(TEXT, "a list of stages", bool),
    },
    "evaluation": {"batch_size": COUNT, "val_samples": COUNT | NULL, "test_samples": COUNT | NULL},
    "trainer": {
        **dict.fromkeys(["devices", "nodes", "log_every", "checkpoint_every", "validations"], COUNT),
        **dict.fromkeys(["activation_checkpointing", "deterministic"], SWITCH),
        "compile": SWITCH | one_of("cuda_graphs"),
        "accelerator": one_of("auto", "cpu", "gpu"),
        "precision": one_of("auto", "fp32", "bf16"),
        "accumulate": COUNT | one_of("auto"),
        "workers": whole(0) | one_of("auto"),
        "gpu_memory_gb": POSITIVE | NULL,
    },
    "wandb": {
        "mode": one_of("offline", "online", "disabled"),
        **dict.fromkeys(["project", "entity"], TEXT | NULL),
        "tags": list_of(
            TEXT, "a list of names of up to 64 characters", lambda tags: all(len(t) < 65 for t in tags)
        ),
        "notes": Rule(TEXT.accepts, "a text in quotes") | NULL,
    },
    "plan": {
        "name": Rule(
            lambda name: isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]{0,39}", name)),
            "a name of up to 40 letters, digits, dots, hyphens and underscores",
        )
        | NULL,
        "varies": KEYS | NULL,
        "by": KEYS,
        "baseline": TEXT | NULL,
        "metric": TEXT | NULL,
        "direction": one_of("max", "min") | NULL,
        "margin": NOT_NEGATIVE | NULL,
        "arms": Rule(
            lambda arms: not arms, "a list of overrides for each name, such as {wide:['model.dim=48']}"
        ),
        "match": one_of("parameters", "flops") | NULL,
        "looks": LOOKS | NULL,
        "tune": Rule(TEXT.accepts, "one setting, such as finetune.lr") | NULL,
        "tune_seeds": PILOT_SEEDS | NULL,
        "ladder": Rule(
            lambda rungs: rungs is None,
            "a list of overrides for each rung, such as {short:[],long:['finetune.steps=4000']}",
        ),
        "choose": one_of("best", "cheapest") | NULL,
        "cost": TEXT | NULL,
        "max_gpu_hours": POSITIVE | NULL,
    },
}


@dataclass(frozen=True, kw_only=True)
class Schema:
    """All that is known of a task without building it (docs/adding-a-task.md)."""

    arm_key: str  # the config group, or the setting, whose value names the arm
    glossary: Glossary
    rules: Values = field(default_factory=dict)  # for its own settings, nested like them
    open_sections: tuple[str, ...] = ()  # their keys depend on the option chosen, so need no rule
    # Mends or refuses values that are valid one by one, given the keys that were overridden.
    settle: Callable[[Values, Collection[str]], None] = lambda values, overridden: None
    # The keys that a run ignores, each with the reason, given the keys that other settings interpolate.
    unused: Callable[[Values, Collection[str]], dict[str, str]] = lambda values, interpolated: {}
    # What a reader of the report must know about runs with these values.
    cautions: Callable[[Values], list[str]] = lambda values: []

    # The settings or sections that stay out of a run's identity, by their full paths -> the reason.
    exempt: dict[str, str] = field(default_factory=dict)
    # Settings that were added later -> the value, their old behaviour, at which they stay out of it.
    added: dict[str, Any] = field(default_factory=dict)
    fingerprinted: tuple[str, ...] = ()  # keys of `data` whose effect a shipped data class hashes instead
    stage_of: dict[str, str] = field(
        default_factory=dict
    )  # sections that one stage alone reads -> that stage
    code_keys: tuple[str, ...] = ()  # besides each `_target_`, the settings that hold an import path

    shipped_arms: dict[str, str] = field(default_factory=dict)  # name -> `_target_`; any other is a user's
    module_key: str = ""  # an arm that has this setting wraps the class that it names, and takes its name
    # Further settings that name a user's code -> their import paths, given the arm's section.
    own_parts: Callable[[Values], dict[str, str]] = lambda arm: {}
    mlp_keys: tuple[str, str] | None = (
        None  # for plan.match: an MLP's ratio, and the width that it multiplies
    )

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

    def __post_init__(self) -> None:
        object.__setattr__(self, "added", {"trainer.deterministic": False} | self.added)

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
    load_own_code(task.get("schema") or task["_target_"])
    if task.get("schema"):
        schema = imported("task.schema", task["schema"])
    else:
        schema = getattr(imported("task._target_", task["_target_"]), "schema", None)
    if not isinstance(schema, Schema):
        raise InputError(f"task={task['name']} has no Schema. Give its class one, as `schema`.")
    return schema


def shipped_schemas() -> dict[str, Schema]:
    options = (yaml.safe_load(file.read_bytes()) for file in sorted(CONF.glob("task/*.yaml")))
    return {option["task"]["name"]: find_schema(option["task"]) for option in options}
