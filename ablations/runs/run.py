"""A run: its task, the metric that it aims at, and the stages that it may train."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from ablations.config.glossary import Direction, Measure
from ablations.config.keys import flatten, is_under, plain, with_values
from ablations.config.schema import find_schema
from ablations.config.settings import Settings
from ablations.errors import InputError, ModelError
from ablations.identity.corrections import model_corrections
from ablations.identity.run import Identity, Stage, learning_rates
from ablations.identity.user_code import RunCode
from ablations.store.study import Check
from ablations.task import task_class
from ablations.training.hardware import Hardware
from ablations.training.hooks import build_callbacks, build_loggers
from ablations.training.randomness import importing


class Objective(NamedTuple):
    metric: str
    direction: Direction


class Run:
    def __init__(self, config: DictConfig, hardware: Hardware, group: str = "") -> None:
        self.config, self.hardware, self.group = config, hardware, group
        with importing():
            self.code = RunCode(config)
        self.schema = find_schema(config.task)
        self.task = task_class(config)(config, hardware)
        for stage in self.task.stages if self.task.has_users_model() else ():
            with importing():
                self.task.corrections |= model_corrections(self.task.module(stage).network)
        metric = self.planned_metric(group)
        self.objective = Objective(metric, config.plan.direction or self.measure(metric).direction)
        choosing = {name: self.chosen_by(name) for name in self.task.stages if len(self.lrs(name)) > 1}
        chosen_by = {
            name: metric if direction == self.measure(metric).direction else [metric, direction]
            for name, (metric, direction) in choosing.items()
        }
        self.identity = found = Identity(config, self.schema, self.code, self.task, chosen_by)
        self.out, self.name, self.folder, self.stages = found.out, found.name, found.folder, found.stages

    def arm_checks(self, baseline: "Run | None" = None) -> list[Check]:
        """The checks of a user's operator or model. The project's tests cover the built-in ones."""
        if not self.code.operator:
            return self.task.model_checks()
        comparable = baseline and baseline is not self and baseline.config.task == self.config.task
        theirs = baseline.task.config if baseline and comparable else None
        checks = self.task.check_arm(self.task.config, self.hardware, theirs)
        return checks if any(one.outcome == "failed" for one in checks) else checks + self.task.head_checks()

    @classmethod
    def checked(cls, settings: Settings, hardware: Hardware, group: str = "") -> "Run":
        """Build a run from a command's settings, and trace any mistake in them to its override."""
        config = settings.config
        if config.trainer.compile == "cuda_graphs" and hardware.accelerator != "gpu":
            raise InputError("trainer.compile=cuda_graphs needs a GPU. On a CPU, set trainer.compile=true.")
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
        """The config with its derived values written in. A result records it, and a job is sent it."""
        return with_values(self.task.config, self.derived)

    @cached_property
    def resolved_values(self) -> dict[str, Any]:
        """`resolved_config` by dotted key, which is quicker to get."""
        return flatten(plain(self.task.config)) | self.derived

    @property
    def derived(self) -> dict[str, Any]:
        trainer = {f"trainer.{key}": value for key, value in asdict(self.hardware).items()}
        return trainer | {"plan.metric": self.objective.metric, "fresh": False, "detach": False}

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
        return learning_rates(self.config, stage)

    def chosen_by(self, stage: str) -> Objective:
        """What chooses among a stage's candidates. `plan.direction` holds only for the last stage."""
        metric = self.task.validation_metric(stage, self.objective.metric)
        measure = self.measure(metric)
        as_planned = stage == self.task.stages[-1] and measure is self.measure(self.objective.metric)
        return Objective(metric, self.objective.direction if as_planned else measure.direction)

    def candidates(self, name: str, earlier: Stage | None) -> list[Stage]:
        """The candidates to train. The job of a shared stage has narrowed its config to one."""
        return [one for one in self.identity.candidates(name, earlier) if one.recipe.lr in self.lrs(name)]
