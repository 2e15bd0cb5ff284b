"""A training step's peak memory, from tensors that hold no data. It needs neither the GPU nor the memory."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from ablations.kernels.block_sparse import attend
from ablations.kernels.tiling import cached_tiling
from ablations.training.hardware import Hardware
from ablations.training.memory import PeakMemory, lasting_bytes
from ablations.training.module import StageModule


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
