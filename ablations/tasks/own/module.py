"""Train on a user's loss, and score with it and with their further measures."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from ablations.tasks.own.functions import Functions
from ablations.tasks.own.samples import OwnBatches
from ablations.tasks.own.watching import refuse_ignored_targets
from ablations.tasks.own.weighted import Weighted, divisor
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator
from ablations.training.module import StageModule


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

    def measures(self, batch: Batch) -> dict[str, tuple[Tensor, ...]]:
        """The terms of each measure's numerator and denominator."""
        found = self.functions.measures(self.network, {name: value.clone() for name, value in batch.items()})
        if found["loss"].weights is None and not found["loss"].values.all():  # too rare for the dry run
            refuse_ignored_targets(lambda: self.losses(batch).values, self.functions.path)
        return {
            name: tuple(
                terms.cpu().reshape(len(terms) if terms.ndim else 1, -1).sum(1)
                for terms in own.terms(torch.float64)
            )
            for name, own in found.items()
        }

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        splits, scores = self.batches.splits, {}
        for each, prefix in (metric_prefixes(splits.tests) if split == "test" else {split: split}).items():
            parts = evaluator.measure(
                each, len(splits.sets[each]), partial(splits.fixed, each), self.measures
            )
            for name in parts[0]:
                total, weight = (
                    torch.cat(terms).sum() for terms in zip(*(p[name] for p in parts), strict=True)
                )
                scores[f"{prefix}/{name}"] = (total / weight).item()
        return scores


def metric_prefixes(tests: Iterable[str]) -> dict[str, str]:
    """Each test split -> how the names of its metrics begin."""
    return {"test": "test"} | {name: f"test/{name}" for name in tests}
