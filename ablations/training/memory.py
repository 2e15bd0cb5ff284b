"""A training step's peak memory: measured, or estimated from tensors that hold no data."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ablations.kernels.block_sparse import attend
from ablations.kernels.tiling import cached_tiling
from ablations.models.counting import Observer
from ablations.training.hardware import Hardware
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


class MemoryEstimate(NamedTuple):
    lasting: int  # weights and optimiser
    step: int  # the peak on top of them, for a device's part of a batch without gradient accumulation
    calls: int  # the kernels that the host must launch for it

    def total(self, accumulate: int) -> int:
        # Under gradient accumulation the gradients last too. They take a third of what Adam's weights do.
        return self.lasting + self.step // accumulate + (self.lasting // 3 if accumulate > 1 else 0)


class FusedKernels(TorchFunctionMode):
    """Makes the CPU's operators keep for the backward pass what a GPU's would."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self.on_gpu = on_gpu

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is attend:  # it keeps its inputs and its output, as flash attention does
            return F.scaled_dot_product_attention(*(x.contiguous() for x in args[:3]))
        if func is Tensor.__int__:  # a seed
            return 0
        if self.on_gpu and func is F.scaled_dot_product_attention:  # dropout unfuses it only on a CPU
            return func(*args[:4], **kwargs | {"dropout_p": 0.0})
        if self.on_gpu and func is F.multi_head_attention_forward and not kwargs["need_weights"]:
            return func(*args, **kwargs | {"training": False})  # likewise; a mode sees no call inside it
        if self.on_gpu and func is F.dropout and kwargs["training"] and kwargs["p"]:  # a mask of bytes
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if self.on_gpu and func in (F.layer_norm, F.softmax, Tensor.softmax):  # CUDA's autocast widens these
            return func(args[0].float(), *args[1:], **kwargs)
        if self.on_gpu and func is torch.addcmul:  # and gives all of these the widest type
            widest = reduce(torch.promote_types, (x.dtype for x in args))
            return func(*(x.to(widest) for x in args), **kwargs)
        return func(*args, **kwargs)


def estimate_memory(module: StageModule, hardware: Hardware, checkpointing: bool) -> MemoryEstimate | None:
    """Estimate a step's peak memory, or None if shapes depend on values.

    The module must be on the CPU, and is used up.
    """
    batches, samples = module.batches, module.batches.batch_size // hardware.ranks
    largest = max(batches.one_of_each_shape().values(), key=lambda one: sum(x.nbytes for x in one.values()))
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.train().set_activation_checkpointing(checkpointing)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=hardware.precision == "bf16")
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.compiler.set_stance("force_eager"):
            batch = {
                name: x.new_empty((samples, *x.shape[1:]) if batches.by_sample(name, x, 1) else x.shape)
                for name, x in largest.items()
            }
            with PeakMemory() as memory, FusedKernels(hardware.accelerator == "gpu"):
                with autocast:
                    loss = module.loss(batch)
                torch.autograd.grad(loss, trained, allow_unused=True)
    except RuntimeError:  # how fake tensors refuse whatever needs their values, `.numpy()` included
        return None
    finally:
        cached_tiling.cache_clear()  # its new tables hold no data
    buckets = sum(parameter.nbytes for parameter in trained) if hardware.ranks > 1 else 0  # DDP's
    return MemoryEstimate(lasting_bytes(module) + buckets, memory.peak, len(memory.calls))
