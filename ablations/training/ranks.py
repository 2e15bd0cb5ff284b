"""The processes of one run: how they find each other, and how they agree."""

import logging
import os
import socket
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as distributed
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.utilities.rank_zero import rank_zero_only
from omegaconf import DictConfig
from submitit.slurm.slurm import SlurmJobEnvironment

from ablations.console import say
from ablations.errors import InputError
from ablations.training.hardware import Hardware
from ablations.training.signals import StopFlag, Stopped

T = TypeVar("T")


def cluster_environment(hardware: Hardware) -> ClusterEnvironment:
    """Who starts the ranks: torchrun, srun, or else the first rank itself."""
    if hardware.ranks > 1 and TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if hardware.ranks == 1 or not SLURMEnvironment.detect():
        return LightningEnvironment()
    # Lightning would take each task that the job asked for as a rank, whether or not srun has started it.
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == hardware.ranks:
        return SLURMEnvironment(auto_requeue=False)
    if tasks == 1 and hardware.nodes == 1:
        return LightningEnvironment()
    nodes, devices = hardware.nodes, hardware.devices
    raise InputError(
        f"trainer.nodes={nodes} with trainer.devices={devices} needs {nodes * devices} tasks, but SLURM "
        f"started {tasks}. Start it with srun --nodes={nodes} --ntasks-per-node={devices}."
    )


class Ranks:
    def __init__(self, trainer: DictConfig, hardware: Hardware, stop: StopFlag) -> None:
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", module=r"lightning\.")  # advice on a loop that users cannot change
        # By torch's defaults, convolutions in fp32 would round to TF32 and matrix products would not.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.settings, self.hardware, self.stop = trainer, hardware, stop
        self.fabric = Fabric(**self.lightning_arguments())
        if hardware.nodes > 1 and isinstance(cluster_environment(hardware), SLURMEnvironment):
            point_gloo_at_other_nodes()
        self.fabric.launch()
        self.rank, self.size = self.fabric.global_rank, self.fabric.world_size
        self.device, self.leads = self.fabric.device, self.rank == 0
        # Loggers would otherwise take SLURM's number of the task for the rank.
        rank_zero_only.rank = self.rank  # type: ignore[attr-defined]
        # Agreeing on the CPU keeps the GPU's queue from being drained at every step.
        self.group: Any = distributed.new_group(backend="gloo") if self.size > 1 else None

    def lightning_arguments(self) -> dict[str, Any]:
        return {
            "accelerator": "cuda" if self.hardware.accelerator == "gpu" else "cpu",
            "devices": self.hardware.devices,
            "num_nodes": self.hardware.nodes,
            "precision": "bf16-mixed" if self.hardware.precision == "bf16" else "32-true",
            "strategy": "ddp" if self.hardware.ranks > 1 else "auto",
            "plugins": [cluster_environment(self.hardware)],
        }

    def say(self, text: str, style: str | None = None) -> None:
        if self.leads:
            say(text, style)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.group)
        return values

    def from_leader(self, act: Callable[[], T]) -> T:
        """Call `act` on rank 0 alone. All ranks wait for it, and get its answer."""
        answers: list[Any] = self.gather(act() if self.leads else None)
        return answers[0]

    def stop_signal(self) -> int:
        """The signal that any rank has had, or 0."""
        if self.size == 1:
            return self.stop.number
        number = torch.tensor(self.stop.number)
        distributed.all_reduce(number, distributed.ReduceOp.MAX, group=self.group)
        return int(number)

    def raise_if_stopped(self) -> None:
        if number := self.stop_signal():
            raise Stopped(number)


def point_gloo_at_other_nodes() -> None:
    """By itself Gloo listens on the address of the host's name, which on many nodes is a loopback address."""
    job = SlurmJobEnvironment()
    # SLURM lists the nodes in the order of their ranks, and the one before the first is the last.
    if "GLOO_SOCKET_IFNAME" not in os.environ and (name := interface_towards(job.hostnames[job.node - 1])):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def interface_towards(host: str) -> str | None:
    """None if there is no IPv4 route to the host."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((host, 9))  # this only looks up the route: nothing is sent
        for name, addresses in psutil.net_if_addrs().items():
            if probe.getsockname()[0] in (entry.address for entry in addresses):
                return name
    return None
