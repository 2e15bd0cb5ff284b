"""`task=own`: one stage, `fit`, of a user's model on their data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
import yaml
from omegaconf import DictConfig, OmegaConf

from ablations.config.keys import Values, flatten, plain, with_values
from ablations.config.schema import CONF, imported
from ablations.data.dataset import evenly
from ablations.identity.hashing import fingerprint
from ablations.identity.sketch import first_digest
from ablations.models.initialisation import digests
from ablations.operators.model_checks import MODEL_CHECKS, judge_flops
from ablations.task import Check, Glossary, Hardware, InputError, Measure, StageModule, Subset, Task, shared
from ablations.tasks.own.causality import Lookahead, causality_checks, measure_lookahead
from ablations.tasks.own.leakage import leakage_check
from ablations.tasks.own.module import OwnBatches, OwnModule
from ablations.tasks.own.samples import SPLITS
from ablations.tasks.own.schema import SCHEMA, direction_of
from ablations.tasks.own.under_test import OwnUnderTest
from ablations.training.signals import process_rank

HOW_TO_STATE = "write flops(model), for one sample"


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
        # A stored config may be older than `own.tests`.
        options, self.tests = yaml.safe_dump(plain(config.own.options)), tuple(config.own.get("tests", ()))
        source = imported("own.module", path), path, options, self.tests, device, in_bf16
        self.subject: OwnUnderTest = shared(OwnUnderTest, source)
        self.functions, self.splits = self.subject.functions, self.subject.functions.splits
        self.config = with_values(config, {"own.options": self.functions.options})
        self.corrections, given, scores = self.subject.corrections, self.functions.given, self.subject.scores
        prefixes = ["test", *(f"test/{name}" for name in self.tests)]
        self.metrics = [f"{prefix}/{name}" for prefix in prefixes for name in ("loss", *scores)]
        for_recipe = [key for key in self.functions.options if key not in given["model"] | given["data"]]
        self.schema = replace(
            SCHEMA,
            glossary=SCHEMA.glossary | self.glossary_of(scores),
            batch_keys=("own.module", *(f"own.options.{key}" for key in given["data"])),
            recipe_keys=tuple(f"own.options.{key}" for key in for_recipe),
        )
        for key, function in self.subject.replaced_settings.items():
            if plain(config.fit[key]) != plain(OmegaConf.load(CONF / "stage/default.yaml"))[key]:
                fix = "Leave it out, or let the function take it."
                raise InputError(f"fit.{key} is not used, since {path}.{function}() sets that itself. {fix}")
        if self.functions.has("schedule"):
            steps = self.recipe("fit", 0).steps
            if not sum(self.functions.number("schedule", step, steps) for step in evenly(steps, 64)):
                raise InputError(f"{path}.schedule() gives 0 at every step, so nothing would be learned.")

    def glossary_of(self, scores: list[str]) -> Glossary:
        """A glossary of the scores whose better direction is known."""
        plan, measures = plain(self.config.plan), {}
        for name in scores:
            planned = any(str(one).endswith(f"/{name}") for one in flatten({"": plan["metric"]}).values())
            if direction := (planned and plan["direction"]) or direction_of(name):
                measures[name] = Measure(name, direction)
            elif planned:
                raise InputError(f"Is more {name} better? Say so with plan.direction=max, or min.")
        return Glossary(measures, {name: Subset("test set", name) for name in self.tests})

    def batches(self, stage: str) -> OwnBatches:
        return OwnBatches(self.splits, self.config.seed, stage, self.config[stage].batch_size)

    def module(self, stage: str) -> OwnModule:
        return OwnModule(self.functions.model(self.config.seed), self.batches(stage), self.functions)

    def initialise(self, module: StageModule, earlier: Path | None, device: torch.device) -> None:
        module.initial_weights = digests(module.network)
        module.to(device)

    @cached_property
    def identity(self) -> Values:
        """Each split's length, and a digest of evenly spaced samples of it."""
        return {
            split: [len(self.splits.sets[split]), first_digest(Path(self.config.out), digest, sketch)]
            for split, (digest, sketch, _) in self.splits.summaries.items()
        }

    def data_files(self) -> list[str]:
        return list(self.splits.files)

    def mixes_samples(self, module: StageModule) -> bool:
        return self.subject.mixes_samples()

    def data_identity(self, stage: str) -> Values:
        return {split: self.identity[split] for split in SPLITS}

    def test_identity(self) -> Values | None:
        return {split: self.identity[split] for split in self.tests} or None

    def data_fingerprint(self) -> str:
        """A digest of the held-out samples alone, so that arms that augment differently still pair."""
        return fingerprint({split: self.identity[split] for split in self.identity if split != "train"})

    def validation_metric(self, stage: str, test_metric: str) -> str:
        return f"val/{test_metric.rpartition('/')[2]}"

    def model_checks(self) -> list[Check]:
        stated_by = "flops" if self.functions.has("flops") else None
        checks = self.subject.run_checks(
            **MODEL_CHECKS,
            FLOPs=lambda subject: judge_flops(subject.count.unseen, stated_by, HOW_TO_STATE),
            Causality=lambda subject: (self.lookahead.outcome, self.lookahead.detail),
        )
        # An arm that sees the future also sees its padding, and that is not the cause to name.
        if checks[-1].name == "Samples" and self.functions.has("collate") and (seen := self.lookahead.seen):
            checks.append(Check("Causality", "failed", f"{seen[min(seen)]}, and so on its padding."))
        return checks

    @cached_property
    def lookahead(self) -> Lookahead:
        return measure_lookahead(self.subject)

    def checks(self, module: StageModule) -> list[Check]:
        return self.split_checks()

    def split_checks(self) -> list[Check]:
        check = Check("Leakage", *shared(leakage_check, self.splits))
        return [allowed_if(self.config.own.allow_leaks, check)]

    def group_checks(self, arms: Mapping[str, Task]) -> list[Check]:
        found = {label: task.lookahead for label, task in arms.items() if isinstance(task, OwnTask)}
        checks = [allowed_if(self.config.own.allow_lookahead, check) for check in causality_checks(found)]
        if others := [label for label in arms if arms[label].data_fingerprint() != self.data_fingerprint()]:
            detail = (
                f"{others[0]} is scored on other samples than {next(iter(arms))}, so their scores do not "
                "compare. Let options change only the split train, or keep them apart with "
                "plan.by=[own.options.NAME]."
            )
            checks.append(Check("Data", "failed", detail))
        return checks

    def costs(self, module: StageModule) -> dict[str, float]:
        stated = self.functions.has("flops")
        flops = self.functions.number("flops", module.network) if stated else self.subject.count.flops
        return {"flops": flops} if flops else {}

    def unverified_costs(self, module: StageModule) -> list[str]:
        return ["flops"] if self.functions.has("flops") or self.subject.count.unseen else []

    def stated_costs(self, module: StageModule) -> list[str]:
        return ["flops"] if self.functions.has("flops") else []


def allowed_if(allowed: bool, check: Check) -> Check:
    """A failure as a warning without its remedies, if the user has allowed it."""
    if allowed and check.outcome == "failed":
        return Check(check.name, "warning", check.detail.partition(" If ")[0])
    return check
