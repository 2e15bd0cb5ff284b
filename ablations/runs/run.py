"""A run: its task, the metric that it aims at, and the stages that it may train."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from ablations.config.glossary import Direction, Measure
from ablations.config.keys import flatten, is_under, plain, with_values
from ablations.config.own_arm import find_own_arm, find_own_code
from ablations.config.schema import Values, find_schema
from ablations.config.settings import Settings
from ablations.config.sources import Source
from ablations.errors import InputError, ModelError
from ablations.runs.agreement import disagreement, taken_in_0_1_0, why_not_reused
from ablations.runs.provenance import own_fingerprints
from ablations.store.identity import as_released, fingerprint, merged, readable, without
from ablations.store.result import Fingerprints
from ablations.store.state import read_state
from ablations.store.study import Check
from ablations.task import task_class
from ablations.training.hardware import Hardware
from ablations.training.hooks import build_callbacks, build_loggers
from ablations.training.optimisers import Recipe
from ablations.training.randomness import importing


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
        self.config, self.hardware, self.group = config, hardware, group
        with importing():
            self.own_arm, self.own_code = find_own_arm(config), find_own_code(config)
        self.schema = find_schema(config.task)
        self.task = task_class(config)(config, hardware)
        self.out, self.name = Path(config.out), f"{readable(config.arm)}-seed{config.seed}"
        metric = self.planned_metric(group)
        self.objective = Objective(metric, config.plan.direction or self.measure(metric).direction)
        values = plain(self.task.config)
        self.hashed = {stage: self.hashed_settings(values, stage) for stage in self.task.stages}
        self.name_folders(self.own_arm.identity() if self.has_own_operator and self.own_arm else None)
        if target := self.target_to_hash():
            self.name_folders(self.own_arm.identity() if self.own_arm else [[target], None, []])
        self.refuse_other_record()

    @property
    def has_own_operator(self) -> bool:
        return self.own_arm is not None and not self.own_arm.only_renamed

    def hashed_settings(self, values: Values, stage: str) -> Values:
        """Every setting that the schema does not exempt, nested as in the config."""
        settings, key = without(values, self.schema.exemptions(values, stage)), self.schema.arm_key
        if self.has_own_operator:
            return settings | {key: as_released(values[key])}  # the arm's identity holds all of it
        return {key: {}} | settings if key in values else settings

    def code_identity(self, stage: str) -> Values | None:
        """The identity of all the user's code that is not the arm's."""
        of_arm = self.own_arm.paths if self.own_arm else ()
        own = {
            key: [path, code.identity()] for key, (path, code) in self.own_code.items() if path not in of_arm
        }
        if not own:
            return None
        # A setting without a rule goes to that code as it is, and there null differs from a default.
        rules, settings = self.schema.all_rules(self.task.stages), flatten(self.hashed[stage])
        return own | {"nulls": sorted(key for key in settings.keys() - rules if settings[key] is None)}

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

    def target_to_hash(self) -> str | None:
        """The `_target_` to hash, if any.

        A shipped operator goes by its arm's name, unless that may mean another one in `out`.
        """
        key = f"{self.schema.arm_key}._target_"
        if self.has_own_operator or not (target := self.resolved_values.get(key)):
            return None
        if (stored := read_state(self.folder).result) and stored.config:
            return None if flatten(stored.config).get(key) == target else target
        stages = [stage.folder for stage in self.stages]
        taken = self.own_arm or taken_in_0_1_0(self.out, self.name, self.config.arm, key, target, stages)
        return target if taken else None

    def refuse_other_record(self) -> None:
        if self.config.fresh or not (stored := read_state(self.folder).result):
            return
        settings = {key: value for own in self.hashed.values() for key, value in flatten(own).items()}
        # These have several spellings: rates in any order, and steps as epochs.
        spelled = {f"{stage}.{key}" for stage in self.task.stages for key in ("lr", "steps")}
        if reason := disagreement(stored, without(settings, spelled), self.fingerprints):
            raise InputError(f"{self.folder} holds another run: {reason}. Move it away, or add fresh=true.")

    def why_new(self) -> str | None:
        """What to tell a user who may expect an earlier run to be reused."""
        if self.operator_identity and not self.own_arm:
            return f"Release 0.1.0 trained another operator as {self.config.arm} here, so this is a new run."
        paths = {key: path for key, (path, _) in self.own_code.items()}
        if not paths:
            return None
        return why_not_reused(self.out, self.name, paths, self.fingerprints, self.task.corrections)

    @cached_property
    def fingerprints(self) -> Fingerprints:
        """The fingerprints that are known before training."""
        data, corrections = self.task.data_fingerprint(), sorted(self.task.corrections)
        return replace(own_fingerprints(self.config), data=data, corrections=corrections)

    def arm_checks(self, baseline: "Run | None" = None) -> list[Check]:
        """The checks of a user's operator or model. The project's tests cover the shipped ones."""
        if not self.has_own_operator:
            return self.task.model_checks()
        comparable = baseline and baseline is not self and baseline.config.task == self.config.task
        theirs = baseline.task.config if baseline and comparable else None
        checks = self.task.check_arm(self.task.config, self.hardware, theirs)
        return checks if any(one.outcome == "failed" for one in checks) else checks + self.task.head_checks()

    @classmethod
    def checked(cls, settings: Settings, hardware: Hardware, group: str = "") -> "Run":
        """Build a run from a command's settings, and trace any mistake in them to its override."""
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
        """The config with its derived values written in. A result records it, and a job is sent it."""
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
        return {name: source for _, code in self.own_code.values() for name, source in code.sources.items()}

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
        stages, settings = [], dict(self.hashed[name])
        section, data = (
            settings.pop(name),
            flatten({"data": settings.pop("data")} if "data" in settings else {}),
        )
        derived = {
            "stage": name,
            "earlier": earlier and earlier.identity,
            "operator": self.operator_identity,
            "code": self.code_identity(name),
            "corrections": sorted(self.task.corrections) or None,
            "precision": self.hardware.precision,
            "val_samples": self.config.evaluation.val_samples,
            "data": merged(data, self.task.data_identity(name)),
        }
        shared = merged(settings, derived, self.task.model_identity(name))
        for lr in self.lrs(name):
            recipe = self.task.recipe(name, lr)
            identity = fingerprint(merged(shared, {"recipe": section | asdict(recipe)}))
            stages.append(
                Stage(name, recipe, identity, self.out / "stages" / f"{name}-{self.name}-{identity}")
            )
        return stages
