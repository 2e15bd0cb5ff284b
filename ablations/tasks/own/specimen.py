"""One arm's model and data, and the few samples that it is tried on before training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice

import torch
from torch import Tensor

from ablations.data.imagery import evenly
from ablations.errors import InputError
from ablations.models.counting import Count, count_flops
from ablations.models.initialisation import derive_seed, scramble
from ablations.tasks.own.functions import Functions
from ablations.tasks.own.module import OwnModule
from ablations.tasks.own.samples import OwnBatches, Splits
from ablations.training.batches import Batch
from ablations.training.randomness import seeded

SAMPLES = 4


@dataclass(frozen=True)
class Specimen:
    """Builds and runs a user's model for the checks.

    It keeps no model, since a study holds one for each arm.
    """

    functions: Functions
    splits: Splits
    device: torch.device
    in_bf16: bool  # only on a card, where some kernels insist on it

    def module(self, seed: int = 0) -> OwnModule:
        batches = OwnBatches(self.splits, seed, "checks", SAMPLES)
        return OwnModule(self.functions.model(seed), batches, self.functions).to(self.device)

    def scrambled(self, module: OwnModule) -> OwnModule:
        """The module with noise on its weights, since a gate that starts shut would hide every mistake."""
        scramble(module.network)
        with torch.no_grad():
            bears_it = self.losses(module, self.batch()).isfinite().all()
        return module if bears_it else self.module()

    def batch(self, samples: int = SAMPLES) -> Batch:
        """Evenly spaced training samples."""
        indices = islice(cycle(evenly(len(self.splits.sets["train"]), samples)), samples)
        return {name: value.to(self.device) for name, value in self.splits.fixed("train", indices).items()}

    @contextmanager
    def running(self, seed: int = 0) -> Iterator[None]:
        """Seed a block and set its precision, so that passes in two such blocks get the same dropout."""
        with (
            seeded(derive_seed("checks", seed), self.device),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.in_bf16),
            torch.compiler.set_stance("force_eager"),
        ):
            yield

    def losses(self, module: OwnModule, batch: Batch, *, training: bool = False, seed: int = 0) -> Tensor:
        with self.running(seed):
            return module.train(training).losses({name: value.clone() for name, value in batch.items()})

    def agree(self, first: Tensor, second: Tensor) -> bool:
        tolerance = 1e-3 if self.device.type == "cuda" else 1e-5
        first, second = (values.float().nan_to_num(0, 0, 0) for values in (first, second))
        return not second.numel() or bool((first - second).abs().max() <= tolerance * second.abs().max())

    @cached_property
    def score_names(self) -> list[str]:
        """The names of the further scores. Finding them also refuses a loss or a score of the wrong shape."""
        module, shapes = self.module().eval(), []
        for samples in (2, 3):
            with torch.no_grad(), self.running():
                given = self.splits.as_given(self.batch(samples))
                found = {"loss": self.losses(module, self.batch(samples))}
                found |= self.functions.scores(module.network, given, samples)
            shapes.append({name: list(values.shape) for name, values in found.items()})
        for name in found:
            if [own.get(name) for own in shapes] == [[2, 2], [3, 3]]:
                raise InputError(
                    f"The {name} of {self.functions.path} has the shape [B,B]. Most likely a tensor [B,1] "
                    "meets one of [B], and is broadcast. It must be [B] or [B,T]."
                )
        return list(found)[1:]

    @cached_property
    def count(self) -> Count:
        """The FLOPs of one sample's loss."""
        module = self.module()
        flops, unseen = count_flops(lambda: self.losses(module, self.batch()))
        return Count(flops // SAMPLES, unseen)
