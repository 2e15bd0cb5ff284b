"""The memory that training holds, and a step's peak."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ablations.models.counting import Observer
from ablations.training.module import StageModule
from ablations.training.named_streams import storage_of

LARGE_BYTES = 20_000_000  # smaller models can pile up, since a collection takes tenths of a second


def peak_memory(module: StageModule, samples: int) -> int:
    """Bytes for weights, optimiser and one step on that many samples, whatever else the device holds."""
    batch, device = module.on_device(module.batches.training(0, range(samples))), module.device
    module.train().zero_grad()
    with buffers_restored(module):
        if device.type == "cuda":
            gc.collect()  # what is freed in mid-step would count against the step
            before = torch.cuda.memory_allocated(device)
            torch.cuda.reset_peak_memory_stats(device)
            module.loss(batch).backward()
            peak = torch.cuda.max_memory_allocated(device) - before
        else:
            with torch.compiler.set_stance("force_eager"), PeakMemory() as memory:
                module.loss(batch).backward()
            peak = memory.peak
    return peak + lasting_bytes(module)


@contextmanager
def buffers_restored(module: StageModule) -> Iterator[None]:
    """Restore the buffers after a pass that is no training step, so that BatchNorm learns nothing."""
    buffers = [buffer.clone() for buffer in module.buffers()]
    yield
    for buffer, saved in zip(module.buffers(), buffers, strict=True):
        buffer.copy_(saved)


def lasting_bytes(module: StageModule) -> int:
    """The bytes of the weights, and of the two moments that Adam keeps for each trained one."""
    return sum(p.numel() * p.element_size() * (3 if p.requires_grad else 1) for p in module.parameters())


def make_room_for(module: StageModule) -> None:
    """Free the earlier stages' weights and optimisers, which reference cycles hold on to."""
    if lasting_bytes(module) >= LARGE_BYTES:
        gc.collect()


class PeakMemory(Observer):
    """The most bytes that tensors made inside the block held at once.

    A process's resident size would not do: it remembers the arm that ran before.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.total = self.peak = 0
        self.calls: list[str] = []  # the names of the operators that computed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "is_view", False) or not (results := storages(result)):
            return result
        self.calls.append(getattr(func, "overloadpacket", func).__name__)
        given = {id(storage) for storage in storages((args, kwargs))}
        for storage in results:
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self.release, id(storage))
        self.peak = max(self.peak, self.total)
        return result

    def release(self, key: int) -> None:
        self.total -= self.live.pop(key)


def storages(values: Any) -> list[torch.UntypedStorage]:
    return [storage for leaf in tree_leaves(values) if (storage := storage_of(leaf)) is not None]
