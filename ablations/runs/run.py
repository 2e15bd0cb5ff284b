"""A run: its task, the metric that it aims at, and the stages that it may train."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from ablations.config.glossary import Direction, Measure
from ablations.config.keys import flatten, is_under, plain, with_values
from ablations.config.own_arm import find_own_arm
from ablations.config.own_code import Source
from ablations.config.settings import Settings
from ablations.errors import InputError, ModelError
from ablations.store.identity import fingerprint, readable
from ablations.store.state import read_state
from ablations.store.study import Check
from ablations.task import task_class
from ablations.training.hardware import Hardware
from ablations.training.hooks import build_callbacks, build_loggers
from ablations.training.optimisers import Recipe


@dataclass(frozen=True)
class Stage:
    name: str
    recipe: Recipe
    identity: str
    folder: Path


class Objective(NamedTuple):
    metric: str
    direction: Direction


class Run:
    """A chain of stages. Where `lr` is a list, a stage has one candidate for each of its values."""

    def __init__(self, config: DictConfig, hardware: Hardware, group: str = "") -> None:
        self.config, self.hardware, self.group, self.own_arm = config, hardware, group, find_own_arm(config)
        self.task = task_class(config)(config, hardware)
        self.out, self.name = Path(config.out), f"{readable(config.arm)}-seed{config.seed}"
        metric = self.planned_metric(group)
        self.objective = Objective(metric, config.plan.direction or self.measure(metric).direction)
        if self.own_arm is None or self.own_arm.only_renamed:
            self.name_folders(operator=None)
        if self.own_arm and not (self.own_arm.only_renamed and self.stored_with_same_operator()):
            self.name_folders(self.own_arm.identity())

    def name_folders(self, operator: object) -> None:
        self.operator_identity = operator
        # Every stage that the run might train, whichever candidates win.
        self.stages: list[Stage] = []
        layer: list = [None]
        for name in self.task.stages:
            layer = [stage for earlier in layer for stage in self.candidates(name, earlier)]
            self.stages += layer
        choosing = {name: self.chosen_by(name) for name in self.task.stages if len(self.lrs(name)) > 1}
        identity = {
            "stages": [stage.identity for stage in layer],
            "chosen_by": {
                name: metric if direction == self.measure(metric).direction else [metric, direction]
                for name, (metric, direction) in choosing.items()
            },
            "test_samples": self.config.evaluation.test_samples,
        }
        self.folder = self.out / f"{self.name}-{fingerprint(identity)}"

    def stored_with_same_operator(self) -> bool:
        """Release 0.1.0 did not hash `_target_`. Where it was the same, its folders serve."""
        stored, key = read_state(self.folder).result, self.task.schema.arm_key
        return bool(stored and stored.config.get(key, {}).get("_target_") == self.config[key]._target_)

    def arm_checks(self, baseline: "Run | None" = None) -> list[Check]:
        """Nothing for a shipped operator, which the project's tests cover."""
        if self.own_arm is None or self.own_arm.only_renamed:
            return []
        comparable = baseline and baseline is not self and baseline.config.task == self.config.task
        theirs = baseline.task.config if baseline and comparable else None
        return self.task.check_arm(self.task.config, self.hardware, theirs)

    @classmethod
    def checked(cls, settings: Settings, hardware: Hardware, group: str = "") -> "Run":
        """For a command's own settings, in which a mistake can be traced to an override."""
        config = settings.config
        if config.trainer.accumulate == "auto":  # until the built runs can be measured
            config = with_values(config, {"trainer.accumulate": 1})
        try:
            run = cls(config, hardware, group)
        except ModelError as error:
            typed = [f"{key}={text}" for key, text in settings.overrides.items() if is_under(key, error.keys)]
            suspects = ", ".join(typed) or f"the settings of {' and '.join(error.keys)}"
            raise InputError(f"{error}\nCheck {suspects}.") from error
        build_callbacks(run.config)
        build_loggers(run.config, run.folder)
        return run

    def with_values(self, changes: Mapping[str, Any]) -> "Run":
        return Run(with_values(self.config, changes), self.hardware, self.group) if changes else self

    @cached_property
    def resolved_config(self) -> DictConfig:
        """With what was derived written in. It is what a result records, and what a job is sent."""
        return with_values(self.task.config, self.derived)

    @cached_property
    def resolved_values(self) -> dict[str, Any]:
        """The same by dotted key, and quicker to get."""
        return flatten(plain(self.task.config)) | self.derived

    @property
    def derived(self) -> dict[str, Any]:
        trainer = {f"trainer.{key}": value for key, value in asdict(self.hardware).items()}
        return trainer | {"plan.metric": self.objective.metric, "fresh": False}

    @property
    def sources(self) -> dict[str, Source]:
        """The user's own code, which travels with a job."""
        return self.own_arm.code.sources if self.own_arm else {}

    @property
    def folders(self) -> list[Path]:
        return [self.folder, *(stage.folder for stage in self.stages)]

    def planned_metric(self, group: str) -> str:
        metric, offered = plain(self.config.plan.metric) or self.task.metrics[0], self.task.metrics
        if isinstance(metric, dict):
            metric = {str(value): name for value, name in metric.items()}.get(group)
            if metric is None:
                raise InputError(
                    f"plan.metric names no metric for '{group}'. Give one for each value of plan.by."
                )
        if metric not in offered:
            raise InputError(
                f"plan.metric={metric} is not a metric of this run. Choose from {', '.join(offered)}."
            )
        return metric

    def measure(self, metric: str) -> Measure:
        if measure := self.task.schema.glossary.measure(metric):
            return measure
        raise InputError(f"The task does not say whether more {metric} is better. Add it to its glossary.")

    def lrs(self, stage: str) -> list[float]:
        lrs = plain(self.config[stage].lr)
        return sorted(map(float, lrs if isinstance(lrs, list) else [lrs]))

    def chosen_by(self, stage: str) -> Objective:
        """The plan's direction holds wherever validation takes the plan's measure for the tested model."""
        metric = self.task.validation_metric(stage, self.objective.metric)
        as_planned = stage == self.task.stages[-1] and self.measure(metric) is self.measure(
            self.objective.metric
        )
        return Objective(metric, self.objective.direction if as_planned else self.measure(metric).direction)

    def candidates(self, name: str, earlier: Stage | None) -> list[Stage]:
        config, stages = self.config, []
        shared = {
            "stage": name,
            "earlier": earlier and earlier.identity,
            "arm": config.arm,
            "operator": self.operator_identity,
            "seed": config.seed,
            "precision": self.hardware.precision,
            "val_samples": config.evaluation.val_samples,
            "data": self.task.data_identity(name),
            **self.task.model_identity(name),
        }
        for lr in self.lrs(name):
            recipe = self.task.recipe(name, lr)
            identity = fingerprint({**shared, "recipe": plain(config[name]) | asdict(recipe)})
            stages.append(
                Stage(name, recipe, identity, self.out / "stages" / f"{name}-{self.name}-{identity}")
            )
        return stages
