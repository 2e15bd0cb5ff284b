"""Train on a user's loss, and score with it and with their further measures."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ablations.models.initialisation import derive_seed
from ablations.task import Batch, Batches, Evaluator, StageModule
from ablations.tasks.own.functions import Functions
from ablations.tasks.own.samples import SAMPLE_DIGESTS, Splits
from ablations.tasks.own.weighted import Weighted, divisor, refuse_ignored_targets

MAX_SHUFFLED = 2**24  # an order of more samples would take too much memory


class OwnBatches(Batches):
    def __init__(self, splits: Splits, seed: int, stage: str, batch_size: int) -> None:
        super().__init__(seed, stage, batch_size, len(splits.sets["train"]))
        self.splits = splits

    def training(self, step: int, positions: range) -> Batch:
        seeds = (derive_seed(self.seed, self.stage, "sample", step, position) for position in positions)
        indices = (self.sample_index(step, position) for position in positions)
        return self.splits.batch("train", zip(indices, seeds, strict=True))

    def digest(self, step: int, positions: range, batch: Batch) -> int:
        fields = {SAMPLE_DIGESTS: batch[SAMPLE_DIGESTS]} if SAMPLE_DIGESTS in batch else batch
        return super().digest(step, positions, fields)

    def sample_index(self, step: int, position: int) -> int:
        if self.epoch_size > MAX_SHUFFLED:
            return derive_seed(self.seed, self.stage, "index", step, position) % self.epoch_size
        return super().sample_index(step, position)


class OwnModule(StageModule):
    batches: OwnBatches

    def __init__(self, network: nn.Module, batches: OwnBatches, functions: Functions) -> None:
        super().__init__(network, batches)
        self.functions = functions
        self.step_weights: list[Tensor] = []  # of this rank's micro-batches so far

    def compilable(self) -> Callable:
        return self.functions.module.loss

    def training_loss(self, batch: Batch) -> Tensor:
        return self.loss(batch)

    def set_activation_checkpointing(self, enabled: bool) -> None:
        """Do nothing: in a user's model, an attribute of that name is their own."""

    def build_optimizer(self) -> torch.optim.Optimizer:
        if self.functions.has("optimizer"):
            return self.functions.optimizer(self.network, self.recipe.lr)
        return super().build_optimizer()

    def lr_at(self, step: int, peak: float) -> float:
        if self.functions.has("schedule"):
            return peak * self.functions.number("schedule", step, self.recipe.steps)
        return super().lr_at(step, peak)

    def losses(self, batch: Batch) -> Weighted:
        return self.functions.losses(self.network, batch, self.compiled)

    def loss(self, batch: Batch) -> Tensor:
        return self.losses(batch).mean()

    def step_loss(self, batch: Batch) -> Tensor:
        """Where a step has several micro-batches, a weighted sum: its divisor is known only with the last."""
        losses, trainer = self.losses(batch), self.trainer
        if losses.weights is None or trainer.accumulate_grad_batches * trainer.world_size == 1:
            return losses.mean()
        total, weight = losses.totals()
        self.step_weights[self.micro_batch :] = [weight]
        if len(self.step_weights) == trainer.accumulate_grad_batches:
            self.mean_weight = divisor(trainer.strategy.reduce(torch.stack(self.step_weights).mean()))
        return total

    def measures(self, batch: Batch) -> dict[str, Tensor]:
        """Each measure's numerator and denominator for each sample, [2,B]."""
        found = self.functions.measures(self.network, batch)
        if found["loss"].weights is None and not found["loss"].values.all():  # too rare for the dry run
            refuse_ignored_targets(lambda: self.losses(batch).values, self.functions.path)
        return {name: measure.sample_totals() for name, measure in found.items()}

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        splits, scores = self.batches.splits, {}
        for each in (split, *splits.tests) if split == "test" else [split]:
            prefix, make = split if each == split else f"test/{each}", partial(splits.fixed, each)
            batches = evaluator.measure(each, len(splits.sets[each]), make, self.measures)
            for name in batches[0]:
                totals, weights = torch.cat([batch[name] for batch in batches], dim=1)
                scores[f"{prefix}/{name}"] = (totals.sum() / weights.sum()).item()
        return scores
