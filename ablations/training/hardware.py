"""What `trainer`'s `auto` values come to, on the machine that will train, and how that computes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from lightning.fabric.plugins.environments import SLURMEnvironment
from omegaconf import DictConfig

from ablations.errors import InputError
from ablations.store.result import EAGER, SHARED_GPU

RUNS_PER_GPU = "ATTN_ARMS_RUNS_PER_GPU"  # a variable that the pool sets for its workers


@dataclass(frozen=True)
class Hardware:
    accelerator: str  # cpu or gpu
    precision: str  # fp32 or bf16
    nodes: int
    devices: int  # on each node

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices


def hardware_for(trainer: DictConfig, has_gpu: bool, nodes: int, devices: int) -> Hardware:
    accelerator = trainer.accelerator if trainer.accelerator != "auto" else "gpu" if has_gpu else "cpu"
    usual = "bf16" if accelerator == "gpu" else "fp32"
    return Hardware(accelerator, usual if trainer.precision == "auto" else trainer.precision, nodes, devices)


def local_hardware(trainer: DictConfig) -> Hardware:
    has_gpu = trainer.accelerator != "cpu" and torch.cuda.is_available()
    hardware = hardware_for(trainer, has_gpu, trainer.nodes, trainer.devices)
    if hardware.accelerator == "gpu" and torch.cuda.device_count() < trainer.devices:
        raise InputError(
            f"trainer.accelerator=gpu with trainer.devices={trainer.devices}, but this machine has "
            f"{torch.cuda.device_count()} CUDA devices. Ask for fewer, or set trainer.accelerator=cpu."
        )
    if trainer.nodes > 1 and not (SLURMEnvironment.detect() or "MASTER_ADDR" in os.environ):
        raise InputError(
            f"trainer.nodes={trainer.nodes} would wait for nodes that nobody starts. "
            "Use -m hydra/launcher=slurm_h100 with hydra.launcher.nodes."
        )
    return hardware


def step_mode(trainer: DictConfig) -> str:
    """What changes a step's time besides the hardware, in words for the record."""
    mode = {False: EAGER, True: "compiled", "cuda_graphs": "CUDA graphs"}[trainer.compile]
    is_shared = int(os.environ.get(RUNS_PER_GPU, 1)) > 1
    holds = {mode: True, "deterministic": trainer.get("deterministic"), SHARED_GPU: is_shared}
    return ", ".join(words for words in holds if holds[words])


@contextmanager
def determinism(trainer: DictConfig) -> Iterator[None]:
    """Allow only kernels that repeat exactly for a block, if the settings ask for that."""
    if not trainer.get("deterministic"):
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn, was_enabled = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
    benchmarked, warned = cudnn.benchmark, torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        cudnn.benchmark = benchmarked
        torch.use_deterministic_algorithms(was_enabled, warn_only=warned)
