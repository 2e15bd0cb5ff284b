"""Train on a user's loss, and score with it and with their further measures."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ablations.tasks.own.functions import Functions
from ablations.tasks.own.samples import OwnBatches, size_of
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator
from ablations.training.module import StageModule


class OwnModule(StageModule):
    batches: OwnBatches

    def __init__(self, network: nn.Module, batches: OwnBatches, functions: Functions) -> None:
        super().__init__(network, batches)
        self.functions = functions
        self.compiled: Callable | None = None

    def prepare_network(self, *, compile: bool) -> None:
        """Compile the loss if asked.

        Blocks are not seeded one by one, or one that runs twice would drop the same units.
        """
        if compile:
            torch.compiler.reset()
            self.compiled = torch.compile(self.functions.module.loss)

    def set_activation_checkpointing(self, enabled: bool) -> None:
        """Do nothing: in a user's model, an attribute of that name is their own."""

    def losses(self, batch: Batch) -> Tensor:
        """[B] or [B,T]."""
        given = self.batches.splits.as_given(batch)
        return self.functions.losses(self.network, given, size_of(batch), self.compiled)

    def loss(self, batch: Batch) -> Tensor:
        return self.losses(batch).float().mean()

    def measures(self, batch: Batch) -> dict[str, Tensor]:
        """Each measure of each sample, [B]."""
        # Of a copy, since either function may change its batch in place.
        found = {"loss": self.losses({name: value.clone() for name, value in batch.items()})}
        found |= self.functions.scores(self.network, self.batches.splits.as_given(batch), size_of(batch))
        return {
            name: values.cpu().double().reshape(len(values), -1).mean(1) for name, values in found.items()
        }

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        splits = self.batches.splits
        parts = evaluator.measure(split, len(splits.sets[split]), partial(splits.fixed, split), self.measures)
        return {
            f"{split}/{name}": torch.cat([part[name] for part in parts]).mean().item() for name in parts[0]
        }
