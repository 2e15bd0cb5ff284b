"""Which attention kernels a run uses."""

import math
from typing import Any

import torch
from omegaconf import DictConfig

from ablations import kernels
from ablations.errors import InputError
from ablations.kernels.backends.triton_support import shape_obstacle
from ablations.training.hardware import Hardware
from ablations.training.memory import PeakMemory, buffers_restored
from ablations.training.module import StageModule

# What `scaled_dot_product_attention` turns into. Only its unfused form calls the last.
SDPA_BACKENDS = {
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_scaled_dot_product_flash_attention": "flash",
    "_scaled_dot_product_flash_attention_for_cpu": "flash",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_safe_softmax": "math",
}


def verified_backend(arm: DictConfig, precision: str, device: torch.device, head_dim: int) -> str:
    """The back end that `arm.backend` comes to here. On a GPU it must first agree with the reference."""
    dtype, slots = torch.bfloat16 if precision == "bf16" else torch.float32, math.prod(arm.tile)
    work: dict[str, Any] = {"device": device, "dtype": dtype, "head_dim": head_dim, "tile_slots": slots}
    try:
        name = kernels.resolve_backend(arm.backend, same_length=False, **work)
    except ValueError as error:
        raise InputError(str(error)) from error
    if device.type == "cuda":
        kernels.verify_backend(name, **work)
    return name


def expected_backend(arm: DictConfig, hardware: Hardware, head_dim: int) -> str:
    """The back end that will train. A login node has no GPU to ask, and so assumes a working one."""
    if arm.backend != "auto":
        return arm.backend
    slots = math.prod(arm.tile)
    if (hardware.accelerator, hardware.precision) != ("gpu", "bf16") or shape_obstacle(head_dim, slots):
        return "torch"
    if not torch.cuda.is_available():
        return "triton"
    return kernels.resolve_backend(
        "auto", device="cuda", dtype=torch.bfloat16, head_dim=head_dim, tile_slots=slots
    )


def attention_backends(module: StageModule, samples: int) -> list[str]:
    """The back ends that `scaled_dot_product_attention` picks in a training step on that many samples."""
    batch = module.on_device(module.batches.training(0, range(samples)))
    with buffers_restored(module), torch.compiler.set_stance("force_eager"), PeakMemory() as observer:
        module.train().loss(batch)
    return sorted({SDPA_BACKENDS[name] for name in observer.calls if name in SDPA_BACKENDS})
