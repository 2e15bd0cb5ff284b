"""Run a model over a split so that each sample counts once, however many ranks share the work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from omegaconf import DictConfig
from torch.utils.data import DataLoader

from ablations.data.dataset import evenly
from ablations.models.initialisation import derive_seed
from ablations.training.batches import Batch, loader, received
from ablations.training.randomness import seed_device
from ablations.training.ranks import Ranks

T = TypeVar("T")
Loaders = dict[tuple[str, int], tuple[Callable, DataLoader]]  # a split and its size -> `make` and its loader


@dataclass
class Evaluator:
    ranks: Ranks
    settings: DictConfig  # the config's `evaluation`
    around_first_batch: Callable[[], AbstractContextManager] = nullcontext
    # If given, it keeps each split's loader, and so its workers, for as long as `make` stays the same.
    loaders: Loaders | None = None

    def samples(self, split: str, count: int) -> list[int]:
        return evenly(count, self.settings.val_samples if split == "val" else self.settings.test_samples)

    def measure(
        self, split: str, count: int, make: Callable[[list[int]], Batch], measure: Callable[[Batch], T]
    ) -> list[T]:
        """`measure(make(indices))` for the batches of a split of `count` samples, in order, on all ranks.

        Ranks take whole batches, so neither the batches nor the order of any sum depend on their number.
        """
        ranks, size = self.ranks, self.settings.batch_size
        samples = self.samples(split, count)
        batches = [samples[first : first + size] for first in range(0, len(samples), size)]
        mine = batches[ranks.rank :: ranks.size]
        kept = {} if self.loaders is None else self.loaders
        earlier, loaded = kept.get((split, count), (None, None))
        if loaded is None or not is_same_call(make, earlier):
            loaded = loader(make, mine, ranks.settings, ranks.device, persistent=self.loaders is not None)
            kept[split, count] = make, loaded
        results = []
        # Eager, so that scores do not depend on whether training was compiled.
        with torch.no_grad(), ranks.fabric.autocast(), torch.compiler.set_stance("force_eager"):
            for indices, batch in zip(mine, loaded, strict=True):
                if ranks.stop.number:
                    break
                seed_device(ranks.device, derive_seed(split, indices[0]))
                with self.around_first_batch() if indices is batches[0] else nullcontext():
                    results.append(measure(ranks.fabric.to_device(received(batch))))
        ranks.raise_if_stopped()
        by_rank = ranks.gather(results)
        return [by_rank[index % ranks.size][index // ranks.size] for index in range(len(batches))]


def is_same_call(first: object, second: object) -> bool:
    """Whether two functions are one, or are partials of one function with the very same arguments."""
    if isinstance(first, partial) and isinstance(second, partial) and not (first.keywords or second.keywords):
        return first.func == second.func and list(map(id, first.args)) == list(map(id, second.args))
    return first == second
