"""A batch is a function of the seed and the step, so arms share batches and a resumed run repeats none."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info
from xxhash import xxh3_64_intdigest

from ablations.errors import InputError, shortage
from ablations.models.initialisation import derive_seed, digest
from ablations.training.workers import count_workers, prepare_worker

Batch = dict[str, Tensor]

DIGEST = "_digest"  # the loader adds this key to a training batch
DIGESTS = 2**64
MIN_STEPS_SEARCHED, MAX_STEPS_SEARCHED = 8, 100  # for shapes; the search goes on only if they vary


class Batches(ABC):
    """A stage's training data."""

    shared: tuple[str, ...] = ()  # the tensors that belong to a whole batch, and have no axis of samples
    max_first_samples = 64

    def __init__(self, seed: int, stage: str, batch_size: int, epoch_size: int) -> None:
        self.seed, self.stage, self.batch_size, self.epoch_size = seed, stage, batch_size, epoch_size

    @abstractmethod
    def training(self, step: int, positions: range) -> Batch:
        """The samples at these positions of the step's batch. They must not depend on how it is sliced."""

    def stream(self, *path: int | str) -> np.random.Generator:
        return stream(self.seed, self.stage, *path)

    def sample_index(self, step: int, position: int) -> int:
        """Each epoch visits every sample once, in an order of its own."""
        epoch, offset = divmod(step * self.batch_size + position, self.epoch_size)
        return int(epoch_order(self.seed, self.stage, epoch, self.epoch_size)[offset])

    def first(self, step: int = 0) -> Batch:
        """A batch for calibration and fingerprints."""
        return self.training(step, range(min(self.batch_size, self.max_first_samples)))

    def one_of_each_shape(self) -> dict[int, Batch]:
        """The first step that draws each shape of batch, with one sample of it."""
        found: dict[tuple, tuple[int, Batch]] = {}
        for step in range(MAX_STEPS_SEARCHED):
            if step == MIN_STEPS_SEARCHED and len(found) == 1:
                break
            sample = self.training(step, range(1))
            found.setdefault(tuple(value.shape for value in sample.values()), (step, sample))
        return dict(found.values())

    def fingerprint(self) -> str:
        """A digest of every tensor of the first two batches."""
        digests = [f"{name}{digest(value)}" for step in (0, 1) for name, value in self.first(step).items()]
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:12]

    def by_sample(self, name: str, value: Tensor, samples: int) -> bool:
        return name not in self.shared and value.shape[:1] == (samples,)

    def digest(self, step: int, positions: range, batch: Batch) -> int:
        """A sum over the samples, each with its step and position, so it does not depend on the slicing."""
        total = 0
        for name, value in batch.items():
            rows = len(positions) if self.by_sample(name, value, len(positions)) else 1
            samples = value.detach().reshape(rows, -1).contiguous().view(torch.uint8).numpy()
            for position, row in zip(positions, cycle(map(xxh3_64_intdigest, samples)), strict=False):
                total += xxh3_64_intdigest(f"{step}/{position}/{name}/{row}".encode())
        return total % DIGESTS


def cloned(batch: Batch) -> Batch:
    return {name: value.clone() for name, value in batch.items()}


def stream(*path: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*path))


@lru_cache(maxsize=2)
def epoch_order(seed: int, stage: str, epoch: int, size: int) -> np.ndarray:
    return stream(seed, stage, "order", epoch).permutation(size)


class Requests(Dataset):
    def __init__(self, make: Callable[[Any], Batch], requests: Sequence[Any]) -> None:
        self.make, self.requests = make, requests

    def __len__(self) -> int:
        return len(self.requests)

    def __getitem__(self, index: int) -> Batch | str:
        try:
            batch = self.make(self.requests[index])
            if get_worker_info():
                # Left to the queue's thread, a failure would only be printed, and the trainer wait for ever.
                for value in filter(torch.is_tensor, batch.values()):
                    value.share_memory_()
            return batch
        except Exception as error:  # a worker's would arrive wrapped in a traceback
            if (lack := shortage(error)) or isinstance(error, InputError):
                return lack or str(error)
            raise


def received(batch: Batch | str) -> Batch:
    if isinstance(batch, str):
        raise InputError(batch)
    return batch


def loader(
    make: Callable[[Any], Batch],
    requests: Sequence[Any],
    trainer: DictConfig,
    device: torch.device,
    persistent: bool = False,
) -> DataLoader:
    """Yields `make(request)` for each request in order; pass each item through `received`."""
    on_gpu = device.type == "cuda"
    workers = count_workers(trainer, on_gpu, len(requests))
    return DataLoader(
        Requests(make, requests),
        batch_size=None,
        num_workers=workers,
        persistent_workers=persistent and workers > 0,
        pin_memory=on_gpu,
        worker_init_fn=prepare_worker,
    )
