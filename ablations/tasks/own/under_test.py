"""One arm's model and data, and the few samples that it is tried on before training."""

import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from ablations.data.imagery import evenly
from ablations.models.counting import Count, count_flops
from ablations.operators.soundness import ModelUnderTest
from ablations.tasks.own.functions import Functions
from ablations.tasks.own.samples import READ_TWICE
from ablations.tasks.own.watching import Watching
from ablations.training.batches import Batch

SAMPLES = 4


@dataclass(frozen=True)
class OwnUnderTest(ModelUnderTest):
    """It keeps no model, since a study holds one of these for each arm."""

    functions: Functions
    device: torch.device
    in_bf16: bool

    def build(self, seed: int) -> nn.Module:
        return self.functions.model(seed).to(self.device)

    def indices(self, count: int) -> list[int]:
        """That many evenly spaced training samples."""
        return list(islice(cycle(evenly(len(self.functions.splits.sets["train"]), count)), count))

    def samples(self, indices: list[int], split: str = "train") -> Batch:
        return {
            name: value.to(self.device) for name, value in self.functions.splits.fixed(split, indices).items()
        }

    def batch(self, index: int = 0) -> Batch:
        indices = self.indices(2 * SAMPLES)
        if self.functions.has("collate"):
            return self.samples(indices[index::2])
        # Cut from one batch, so that the two have strings of one width.
        return {name: value[index::2] for name, value in self.samples(indices).items()}

    def f(self, model: nn.Module, batch: Batch) -> Tensor:
        losses = self.functions.losses(model, batch)
        return losses.values if losses.weights is None else losses.terms()[0]

    def keeps_samples_apart(self, model: nn.Module, training: bool) -> bool | None:
        """Where a batch's rows cannot be swapped, whether its loss is the sum of those of its halves."""
        with self.running():
            losses = self.functions.losses(model.eval(), self.batch())
        if losses.weights is None and not self.functions.has("collate"):
            return super().keeps_samples_apart(model, training)
        if training and not self.functions.has("collate") and losses.values.shape[:1] == (SAMPLES,):
            return super().keeps_samples_apart(model, training)
        state = copy.deepcopy(model.state_dict())

        def totals(indices: list[int], seed: int = 0) -> Tensor:
            batch = self.samples(indices)
            with self.running(seed), Watching():
                found = self.functions.losses(model.train(training), batch).totals()
            model.load_state_dict(state)
            return torch.stack(found)

        # The smallest and the largest, so that the whole has more padding than its halves.
        by_size = sorted(self.indices(16), key=lambda i: sum(map(torch.numel, self.samples([i]).values())))
        halves = by_size[:2], by_size[-2:]
        whole = totals([*halves[0], *halves[1]])
        if all(map(self.agree, totals(halves[0]) + totals(halves[1]), whole)):
            return True
        return False if all(map(self.agree, totals([*halves[0], *halves[1]], seed=1), whole)) else None

    def ignored_seed(self) -> str | None:
        """Whether `data` gives other samples when called again. Validation is the quickest split to load."""
        splits, again = self.functions.splits, copy.copy(self.functions.splits)
        again.sets = {"val": splits.load("val")}
        if again.digests("val", READ_TWICE) == splits.digests("val", READ_TWICE):
            return None
        return f"{splits.call('val')} gives other samples each time. Give its generator a fixed seed."

    @cached_property
    def count(self) -> Count:
        """The FLOPs of one sample's loss."""
        model, batch = self.build(0), self.samples(self.indices(SAMPLES))
        flops, unseen = count_flops(lambda: self.run(model, batch))
        return Count(flops // SAMPLES, unseen)
