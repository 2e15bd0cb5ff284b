"""The global generators, from which users' models and data sets draw."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from ablations.models.initialisation import derive_seed

CPU = torch.device("cpu")


def seed_device(device: torch.device, seed: int) -> None:
    # torch.manual_seed is too slow to call for every micro-batch.
    cuda = device.type == "cuda"
    (torch.cuda.default_generators[device.index] if cuda else torch.default_generator).manual_seed(seed)


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seed the generators of Python, NumPy, the CPU and the device."""
    random.seed(seed)
    np.random.seed(~seed % 2**32)  # from one seed, it would draw the same bits as torch
    for each in {CPU, device}:
        seed_device(each, seed)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed all generators for a block. Those of the CPU are then put back, for the caller's own use."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_all(seed, device)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def importing() -> AbstractContextManager[None]:
    """Seed the import of a user's module, so that what it draws at its top is the same in every job."""
    return seeded(derive_seed("import"))
