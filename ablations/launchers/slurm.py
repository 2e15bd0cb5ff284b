"""The launcher for SLURM, and the allocation that each of its jobs asks for."""

import copy
import math
import os
import shutil
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from ablations.config.keys import plain
from ablations.config.settings import Settings, check_stages
from ablations.errors import InputError
from ablations.launchers.job import Conclude, Launch
from ablations.launchers.queue import answered_queue, cancel_command, job_name, read_submissions
from ablations.launchers.sbatch import from_snapshot, with_parameters, with_time_limit
from ablations.launchers.submitter import Submitter
from ablations.store.study import Study

if TYPE_CHECKING:
    from ablations.runs.run import Run
    from ablations.training.hardware import Hardware

SIGNAL_SLACK_SECONDS = 60  # SLURM may send its warning this much too early
BRIEF_MINUTES = 28  # a short job finds a gap in the queue
MACHINE_KEYS = ("partition", "constraint", "gres", "gpus_per_node", "cpus_per_task")


class SlurmLauncher:
    trains_here = False

    def __init__(self, stated: DictConfig, conclude: Conclude) -> None:
        self.allocation, self.conclude = resolve_allocation(stated), conclude
        self.cluster = cluster_of(stated)
        self.ranks = self.allocation.nodes, self.allocation.tasks_per_node
        self.machine: object = [plain(self.allocation[key]) for key in MACHINE_KEYS]

    def check(self, points: list[Settings], launches: bool) -> None:
        for config in (point.config for point in points):
            if config.parallel not in ("auto", 1):
                raise InputError(
                    f"parallel={config.parallel} applies only without hydra/launcher. "
                    "Under SLURM, hydra.launcher.array_parallelism limits the jobs."
                )
            if set(config.out) & set("%:\\"):  # SLURM rewrites two, and PYTHONPATH splits at the third
                raise InputError(f"A job cannot use out={config.out}. Name a folder without %, : or \\.")
            if (config.trainer.nodes, config.trainer.devices) not in ((1, 1), self.ranks):
                raise InputError(
                    "Under SLURM the launcher sets trainer.nodes and trainer.devices. "
                    "Use hydra.launcher.nodes and hydra.launcher.gpus_per_node."
                )
            check_stages(config, math.prod(self.ranks))
        if launches and not shutil.which("sbatch"):
            raise InputError("This machine has no sbatch. Use a login node, or leave out hydra/launcher.")

    def hardware(self, trainer: DictConfig) -> "Hardware":
        from ablations.training.hardware import hardware_for

        return hardware_for(trainer, asks_for_gpus(self.allocation), *self.ranks)

    def serving(self, study: Study, runs: list["Run"], brief: bool = False) -> AbstractContextManager[Launch]:
        from ablations.runs.provenance import snapshot_code

        config, earlier = runs[0].config, read_submissions(study.folder)
        queued = answered_queue(study.folder).keys() & earlier.jobs.values()
        if queued and (config.fresh or earlier.cluster != self.cluster):
            change = "fresh=true cannot start over" if config.fresh else "The cluster cannot change"
            first = cancel_command(study.folder)
            raise InputError(f"{change} while this study has jobs in the queue. First: {first}")
        keys = (key for key in self.allocation if key not in ("_target_", "submitit_folder"))
        options = {str(key): plain(self.allocation[key]) for key in keys} | {"name": job_name(study.folder)}
        options = with_parameters(from_snapshot(options, snapshot_code(study.out)), clusters=self.cluster)
        if brief:
            options = with_time_limit(options, BRIEF_MINUTES) | {"max_num_timeout": 0}
        conclude = None if brief else self.conclude
        return Submitter(study.folder, options, brief or not config.detach, conclude).in_charge(self.cluster)


def asks_for_gpus(launcher: DictConfig) -> bool:
    return bool(launcher.gpus_per_node or "gpu" in (launcher.gres or ""))


def resolve_allocation(stated: DictConfig) -> DictConfig:
    """A copy that asks once each for GPUs, cores and memory: sbatch refuses two ways."""
    launcher, gpus = copy.deepcopy(stated), stated.gpus_per_node
    for key, least in {"nodes": 1, "gpus_per_node": 0, "max_num_timeout": 0}.items():
        if (launcher[key] or 0) < least:
            raise InputError(f"hydra.launcher.{key}={launcher[key]} is not valid. The minimum is {least}.")
    if launcher.timeout_min * 60 <= (warning := launcher.signal_delay_s + SIGNAL_SLACK_SECONDS):
        raise InputError(
            f"hydra.launcher.timeout_min={launcher.timeout_min} leaves no time to train: "
            f"a job is told to stop up to {warning} s before its limit. Ask for more minutes."
        )
    # A plain number from here on, and 1 where it would follow a job's lack of GPUs.
    follows_none = not gpus and OmegaConf.is_interpolation(launcher, "tasks_per_node")
    launcher.tasks_per_node = 1 if follows_none else launcher.tasks_per_node
    if launcher.nodes * launcher.tasks_per_node > 1:
        if launcher.gpus_per_task:
            raise InputError(
                "hydra.launcher.gpus_per_task would hide each rank's GPU from the others, and DDP needs them "
                "all. Use hydra.launcher.gpus_per_node."
            )
        if not launcher.get("use_srun", True):
            raise InputError("Only srun starts several ranks. Leave out use_srun=false, or ask for one GPU.")
    if launcher.cpus_per_gpu:
        launcher.cpus_per_task = None
    if launcher.gpus_per_task:  # of the one task
        gpus, launcher.gpus_per_task = launcher.gpus_per_task, None
    if gpus is not None:
        entries = [with_gpu_count(entry, gpus) for entry in (launcher.gres or "").split(",")]
        launcher.gres = ",".join(filter(None, entries)) or None
        launcher.gpus_per_node = None if gpus == 0 or "gpu" in (launcher.gres or "") else gpus
    if launcher.mem_gb or launcher.mem_per_cpu or not asks_for_gpus(launcher):
        launcher.mem_per_gpu = None
    return launcher


def cluster_of(launcher: DictConfig) -> str:
    """The cluster that the jobs go to, if it is not this one. Then `squeue` and `scancel` need it too."""
    stated = launcher.additional_parameters
    cluster = str(stated.get("clusters") or stated.get("cluster") or "")
    cluster = cluster or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")
    if "," in cluster or cluster == "all":
        raise InputError(f"A study's jobs wait for each other, so clusters={cluster} cannot be. Name one.")
    return cluster


def with_gpu_count(entry: str, gpus: int) -> str:
    """One entry of `gres`. That of the GPUs gets their number: `gpu:h100` becomes `gpu:h100:4`."""
    name, *details = entry.split(":")
    if name != "gpu":
        return entry
    if details and details[-1].isdigit() and int(details.pop()) != gpus:
        raise InputError(
            f"hydra.launcher.gres={entry} disagrees with hydra.launcher.gpus_per_node={gpus}. "
            "Give the kind of GPU in gres, and their number in gpus_per_node."
        )
    return ":".join([name, *details, str(gpus)]) if gpus else ""
