"""From what Hydra composed to the settings of one run."""

import copy
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from ablations.config.command_line import by_key
from ablations.config.composing import written_values
from ablations.config.keys import Values, as_typed, assign, flatten, is_under, read_only, resolved
from ablations.config.rules import BUNDLES, COMMON_RULES, STAGE_RULES, Rule, check_values
from ablations.config.schema import HOOKS, Schema, find_schema
from ablations.console import say
from ablations.errors import InputError
from ablations.import_paths import with_task_moved

Overrides = Mapping[str, str]  # key -> its value, as it was typed
WANDB_MODES = ("disabled", "offline", "online")
say_once = cache(say)


class Composed(NamedTuple):
    values: Values  # with interpolations as they were written
    choices: Mapping[str, Any]  # config group -> its option
    overrides: Overrides

    @classmethod
    def of(cls, config: DictConfig, hydra: DictConfig) -> "Composed":
        typed: Any = OmegaConf.to_container(hydra.overrides.task)  # iterating would resolve them
        return cls(written_values(config), dict(hydra.runtime.choices), by_key(typed))

    def with_overrides(self, changes: Mapping[str, tuple[Any, str]]) -> "Composed":
        """A copy with further overrides. `changes` has each key's value, and that value as it is typed."""
        values, overrides = copy.deepcopy(self.values), dict(self.overrides)
        for key, (value, text) in changes.items():
            assign(values, key, value)
            overrides[key] = text
        return Composed(values, self.choices, overrides)


@dataclass(frozen=True)
class Settings:
    config: DictConfig  # resolved, checked and read-only
    schema: Schema
    rules: dict[str, Rule]
    composed: Composed
    overrides: Overrides  # those that this run uses
    interpolations: dict[str, str]  # keys that only repeat another -> that one
    unused: dict[str, str]  # keys and sections that this run ignores -> why
    name: str = ""  # in `plan.arms`
    rung: str = ""  # in `plan.ladder`
    by: Overrides = field(default_factory=dict)  # on the axes of `plan.by`, even if it ignores them

    @property
    def choices(self) -> Mapping[str, Any]:
        return self.composed.choices

    def why_unused(self, key: str) -> str | None:
        return next((why for section, why in self.unused.items() if is_under(key, [section])), None)


def resolve(composed: Composed) -> Settings:
    raw, choices, overrides = copy.deepcopy(composed.values), composed.choices, composed.overrides
    for group in ("experiment", "sweep", "debug"):
        if group in raw and choices.get(group):
            raise InputError(f"The file of {group}={choices[group]} must begin with: # @package _global_")
    for key, path in flatten(raw).items():  # a user's copy of a built-in task's files may have old paths
        if key.endswith(("._target_", "task.schema")) and isinstance(path, str):
            assign(raw, key, with_task_moved(path))
    refuse_missing(raw, ["task._target_", "task.name", "task.stages"])
    check_values({"task": raw["task"]}, flatten(COMMON_RULES))
    schema, stages = find_schema(raw["task"]), raw["task"]["stages"]
    rules, unruled = schema.all_rules(stages), (*schema.open_sections, *HOOKS, "plan.metric", *BUNDLES)
    unused = apply_presets(raw, overrides) | {"arm": f"{schema.arm_key} names the arm"}
    if (arm := choices.get(schema.arm_key) or flatten(raw).get(schema.arm_key)) is None:
        raise InputError(f"The task's arms are named by {schema.arm_key}, which has no value. Set it.")
    raw["arm"] = as_typed(arm)
    restore_typed_paths(raw, rules, overrides)
    written = flatten(raw)
    interpolated = {key: value for key, value in written.items() if "${" in str(value)}
    for key, value in interpolated.items():
        if re.search(r"\$\{hydra:job\.(num|id)", str(value)):
            raise InputError(
                f"{key}={value} would tie a run to its position in the sweep, so that no other command "
                f"could find it again. List the values, as in {key}=0,1,2."
            )
    # First, so that no resolver meets a bad value.
    check_values({key: value for key, value in written.items() if key not in interpolated}, rules, unruled)
    values = resolved(raw, OmegaConf.create(raw) if interpolated else None)
    check_values(values, rules, unruled)
    refuse_missing(values, [f"{stage}.{key}" for stage in stages for key in STAGE_RULES])

    for stage in stages:
        if f"{stage}.epochs" in overrides and f"{stage}.steps" not in overrides:
            values[stage]["steps"] = None
    if module := flatten(values).get(schema.module_key):
        values["arm"] = module.replace(":", ".").rpartition(".")[2]
    wandb = values["wandb"]  # resolved here, since a site may keep variables from its jobs
    wandb["project"] = wandb["project"] or os.environ.get("WANDB_PROJECT") or "attn-arms"
    wandb["mode"] = wandb_mode(wandb["mode"])
    schema.settle(values, overrides)
    check_stages(values, values["trainer"]["nodes"] * values["trainer"]["devices"])
    make_paths_absolute(values, rules)

    interpolations = {
        key: value[2:-1].removeprefix("oc.select:").partition(",")[0]
        for key, value in interpolated.items()
        if str(value).startswith("${")
    }
    unused |= schema.unused(values, set(interpolations.values()))
    unused |= {f"{stage}.epochs": f"{stage}.steps is set too" for stage in stages if values[stage]["steps"]}
    values["plan"]["unused"] = sorted(unused.keys() - {"arm"})  # for the record
    used = {key: value for key, value in overrides.items() if not is_under(key, unused)}
    return Settings(read_only(values), schema, rules, composed, used, interpolations, unused)


def wandb_mode(asked: str) -> str:
    """`WANDB_MODE` may turn W&B down, but never up."""
    limit = {"dryrun": "offline"}.get(stated := os.environ.get("WANDB_MODE", "").lower(), stated)
    if limit not in WANDB_MODES or WANDB_MODES.index(asked) <= WANDB_MODES.index(limit):
        return asked
    if asked == "online":
        say_once(f"WANDB_MODE={stated} keeps W&B {limit}, though wandb.mode=online.")
    return limit


def apply_presets(raw: Values, overrides: Overrides) -> dict[str, str]:
    """Apply a preset such as `debug=smoke` to the task's stages.

    Returns the stages that it named in vain, each with the reason.
    """
    presets, stages = raw.pop("presets"), set(raw["task"]["stages"])
    for stage in stages - set(presets["stages"]):
        if isinstance(section := raw.setdefault(stage, {}), dict):
            section |= {k: v for k, v in presets["other_stages"].items() if f"{stage}.{k}" not in overrides}
    lacking = set(presets["stages"]) - stages
    for stage in lacking:
        raw.pop(stage, None)
    return dict.fromkeys(lacking, f"task={raw['task']['name']} has no such stage")


def refuse_missing(values: Values, required: Iterable[str] = ()) -> None:
    flat = flatten(values)
    if missing := [key for key in (*flat, *required) if flat.get(key, "???") == "???"]:
        raise InputError(f"{min(missing)} has no default. Set it: {min(missing)}=...")


def restore_typed_paths(values: Values, rules: Mapping[str, Rule], overrides: Overrides) -> None:
    """Give back the typed text of a path that Hydra has read as a number, such as `2024.10`."""
    for key, value in flatten(values).items():
        if key in rules and rules[key].is_path and isinstance(value, int | float):
            assign(values, key, overrides.get(key, str(value)))


def make_paths_absolute(values: Values, rules: Mapping[str, Rule]) -> None:
    """Make every path setting absolute, since a job or a later `eval.py` may start in another folder."""
    for key, value in flatten(values).items():
        if key in rules and rules[key].is_path and value:
            assign(values, key, str(Path(value).expanduser().absolute()))


def check_stages(config: Mapping[Any, Any], ranks: int) -> None:
    accumulate = config["trainer"]["accumulate"]
    parts = ranks if accumulate == "auto" else ranks * accumulate
    for stage in config["task"]["stages"]:
        steps, epochs, batch_size = (config[stage][key] for key in ("steps", "epochs", "batch_size"))
        if steps is None and epochs is None:
            raise InputError(f"{stage}.steps and {stage}.epochs are both null. Set one of them.")
        if steps != 0 and batch_size % parts:
            raise InputError(
                f"{stage}.batch_size={batch_size} is split into nodes x devices x trainer.accumulate = "
                f"{parts} micro-batches. Make it a multiple of {parts}."
            )


def refuse_unused(keys: Iterable[str], runs: Collection[Settings]) -> None:
    """Refuse an override that no run uses. It is most likely a mistake, and would pass for an ablation."""
    for key in keys:
        reasons = [reason for run in runs if (reason := run.why_unused(key))]
        if reasons and not any(key in run.overrides for run in runs):
            raise InputError(f"No run of this command uses {key}: {reasons[0]}. Leave it out.")
