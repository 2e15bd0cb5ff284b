"""`task=own`: one stage, `fit`, of a user's model on their data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import ModuleType

import torch
import yaml
from omegaconf import DictConfig

from ablations.config.glossary import Glossary, Measure
from ablations.config.keys import flatten, plain, with_values
from ablations.config.schema import Values, imported
from ablations.errors import InputError
from ablations.identity.hashing import fingerprint
from ablations.models.initialisation import digests
from ablations.store.study import Check
from ablations.task import Task, shared
from ablations.tasks.own.causality import Foresight, causality_checks, foresight
from ablations.tasks.own.checks import soundness_checks
from ablations.tasks.own.functions import Functions
from ablations.tasks.own.leakage import leakage_check
from ablations.tasks.own.module import OwnModule
from ablations.tasks.own.samples import OwnBatches, Splits
from ablations.tasks.own.schema import SCHEMA, direction_of
from ablations.tasks.own.specimen import Specimen
from ablations.training.hardware import Hardware
from ablations.training.module import StageModule
from ablations.training.signals import process_rank


class OwnTask(Task):
    schema = SCHEMA
    keeps_initialisation = True

    def __init__(self, config: DictConfig, hardware: Hardware) -> None:
        super().__init__(config, hardware)
        if self.stages != ["fit"]:
            raise InputError("task=own has the one stage fit. For others, see docs/adding-a-task.md.")
        path, device = config.own.module, torch.device("cpu")
        if hardware.accelerator == "gpu" and torch.cuda.is_available():
            device = torch.device("cuda", process_rank(config.trainer) % torch.cuda.device_count())
        in_bf16 = device.type == "cuda" and hardware.precision == "bf16"
        options = yaml.safe_dump(plain(config.own.options))
        self.specimen: Specimen = shared(
            specimen_of, (imported("own.module", path), path, options, device, in_bf16)
        )
        self.functions, self.splits = self.specimen.functions, self.specimen.splits
        self.config = with_values(config, {"own.options": self.functions.options})
        scores = self.specimen.score_names
        self.metrics += [f"test/{name}" for name in scores]
        self.schema = replace(
            SCHEMA,
            glossary=SCHEMA.glossary | self.glossary_of(scores),
            batch_keys=("own.module", *(f"own.options.{key}" for key in self.functions.given["data"])),
        )

    def glossary_of(self, scores: list[str]) -> Glossary:
        """A glossary of the scores whose better direction is known."""
        plan, measures = plain(self.config.plan), {}
        for name in scores:
            planned = f"test/{name}" in flatten({"metric": plan["metric"]}).values()
            if direction := (planned and plan["direction"]) or direction_of(name):
                measures[name] = Measure(name, direction)
            elif planned:
                raise InputError(f"Is more {name} better? Say so with plan.direction=max, or min.")
        return Glossary(measures)

    def batches(self, stage: str) -> OwnBatches:
        return OwnBatches(self.splits, self.config.seed, stage, self.config[stage].batch_size)

    def module(self, stage: str) -> OwnModule:
        return OwnModule(self.functions.model(self.config.seed), self.batches(stage), self.functions)

    def initialise(self, module: StageModule, earlier: Path | None, device: torch.device) -> None:
        module.initial_weights = digests(module.network)
        module.to(device)

    def data_identity(self, stage: str) -> Values:
        return self.splits.identity

    def data_fingerprint(self) -> str:
        """A digest of the held-out samples alone, so that arms that augment differently still pair."""
        return fingerprint({split: self.splits.identity[split] for split in ("val", "test")})

    @cached_property
    def foresight(self) -> Foresight:
        return foresight(self.specimen)

    def model_checks(self) -> list[Check]:
        checks = soundness_checks(self.specimen)
        return (
            checks if any(check.outcome == "failed" for check in checks) else [*checks, self.foresight.check]
        )

    def checks(self, module: StageModule) -> list[Check]:
        check = shared(leakage_check, self.splits)
        if check.outcome == "failed" and self.config.own.allow_leaks:
            return [Check("Leakage", "warning", check.detail.partition(" If ")[0])]
        return [check]

    def group_checks(self, arms: Mapping[str, Task]) -> list[Check]:
        own = {label: task.foresight for label, task in arms.items() if isinstance(task, OwnTask)}
        checks, first = list(causality_checks(own)), next(iter(arms))
        if others := [label for label in arms if arms[label].data_fingerprint() != self.data_fingerprint()]:
            detail = (
                f"{others[0]} is scored on other samples than {first}, so their scores do not compare. Let "
                "options change only the split train, or keep them apart with plan.by=[own.options.NAME]."
            )
            checks.append(Check("Data", "failed", detail))
        return checks

    def costs(self, module: StageModule) -> dict[str, float]:
        return {"flops": flops} if (flops := self.specimen.count.flops) else {}

    def unverified_costs(self, module: StageModule) -> list[str]:
        return ["flops"] if self.specimen.count.unseen else []


def specimen_of(source: tuple[ModuleType, str, str, torch.device, bool]) -> Specimen:
    """The module itself is part of `source`, so that edited code is never taken for the old."""
    module, path, options, device, in_bf16 = source
    functions = Functions(path, yaml.safe_load(options))
    splits = shared(Splits, (module.data, path, yaml.safe_dump(functions.given["data"])))
    return Specimen(functions, splits, device, in_bf16)
