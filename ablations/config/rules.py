"""Rules for single values, and those of the settings that every run has. Constructors check the rest."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ablations.config.keys import as_typed, flatten, is_under, unknown_key
from ablations.errors import InputError


class Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    wording: str  # completes "It must be ..."
    is_path: bool = False

    def __or__(self, other: "Rule") -> "Rule":
        wording = f"{self.wording}, or {other.wording}"
        return Rule(lambda value: self.accepts(value) or other.accepts(value), wording, self.is_path)


def number(fits: Callable[[float], bool], wording: str) -> Rule:
    return Rule(lambda value: type(value) in (int, float) and math.isfinite(value) and fits(value), wording)


def whole(lowest: int) -> Rule:
    return Rule(lambda value: type(value) is int and value >= lowest, f"a whole number from {lowest} up")


def one_of(*options: str) -> Rule:
    return Rule(lambda value: value in options, " or ".join(options))


def list_of(item: Rule, wording: str, fits: Callable[[list], bool] = lambda values: True) -> Rule:
    return Rule(lambda one: isinstance(one, list) and all(map(item.accepts, one)) and fits(one), wording)


NULL = Rule(lambda value: value is None, "null")
SWITCH = Rule(lambda value: isinstance(value, bool), "true or false")
TEXT = Rule(lambda value: isinstance(value, str) and bool(value), "a name")
PATH = Rule(TEXT.accepts, "a path", is_path=True)
COUNT = whole(1)
POSITIVE = number(lambda value: value > 0, "a finite number above 0")
NOT_NEGATIVE = number(lambda value: value >= 0, "a finite number from 0 up")
BELOW_ONE = number(lambda value: 0 <= value < 1, "at least 0 and below 1")

KEYS = list_of(TEXT, "a list of settings, such as [model.depth]")
LOOKS = list_of(
    whole(3),
    "up to 20 rising numbers of seeds from 3 up, such as [5,10,15]",
    lambda looks: 0 < len(looks) <= 20 and looks == sorted(set(looks)),
)
SEED_COUNT = Rule(lambda count: COUNT.accepts(count) and count <= 20, "a number of seeds up to 20")
SEEDS = list_of(whole(0), "a list of as many different ones", lambda new: 0 < len(new) == len(set(new)) <= 20)
TAG = Rule(lambda tag: TEXT.accepts(tag) and len(tag) <= 64, "a tag")
STUDY_NAME = Rule(
    lambda name: isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]{0,39}", name)),
    "a name of up to 40 letters, digits, dots, hyphens and underscores",
)
OVERRIDES = "a list of overrides for each"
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
COMMON_RULES: dict[str, Any] = {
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
        "tags": list_of(TAG, "a list of names of up to 64 characters"),
        "notes": Rule(TEXT.accepts, "a text in quotes") | NULL,
    },
    "plan": {
        "name": STUDY_NAME | NULL,
        "varies": KEYS | NULL,
        "by": KEYS,
        "baseline": TEXT | NULL,
        "metric": TEXT | NULL,
        "direction": one_of("max", "min") | NULL,
        "margin": NOT_NEGATIVE | NULL,
        "arms": Rule(lambda arms: not arms, OVERRIDES + " name, such as {wide:['model.dim=48']}"),
        "match": one_of("parameters", "flops") | NULL,
        "looks": LOOKS | NULL,
        "tune": Rule(TEXT.accepts, "one setting, such as finetune.lr") | NULL,
        "tune_seeds": SEED_COUNT | SEEDS | NULL,
        "ladder": Rule(NULL.accepts, OVERRIDES + " rung, such as {short:[],long:['finetune.steps=4000']}"),
        "choose": one_of("best", "cheapest") | NULL,
        "cost": TEXT | NULL,
        "max_gpu_hours": POSITIVE | NULL,
    },
}


def check_values(values: Mapping[str, Any], rules: Mapping[str, Rule], unruled: Collection[str] = ()) -> None:
    """Every key needs a rule, except inside the `unruled` sections."""
    for key, value in flatten(values).items():
        section = f"{key}."
        if key in rules:
            if not rules[key].accepts(value):
                raise InputError(f"{key}={as_typed(value)} is not valid. It must be {rules[key].wording}.")
        elif inner := [known for known in rules if known.startswith(section)]:
            raise InputError(f"{key} is a section, not one value. Set its keys, such as {inner[0]}.")
        elif not is_under(key, unruled):
            raise unknown_key(key, {*rules, *(known.partition(".")[0] for known in rules)})
