"""What each job asks SLURM for."""

import copy
import os

from omegaconf import DictConfig, OmegaConf

from ablations.config.settings import check_stages
from ablations.errors import InputError

SIGNAL_SLACK_SECONDS = 60  # SLURM may send its warning this much too early


def asks_for_gpus(launcher: DictConfig) -> bool:
    return bool(launcher.gpus_per_node or "gpu" in (launcher.gres or ""))


def check_placement(config: DictConfig, launcher: DictConfig) -> None:
    """The launcher says how many processes a run has."""
    if config.parallel not in ("auto", 1):
        raise InputError(
            f"parallel={config.parallel} applies only without hydra/launcher. "
            "Under SLURM, hydra.launcher.array_parallelism limits the jobs."
        )
    if set(config.out) & set("%:\\"):  # SLURM rewrites two, and PYTHONPATH splits at the third
        raise InputError(f"A job cannot use out={config.out}. Name a folder without %, : or \\ in its path.")
    if (config.trainer.nodes, config.trainer.devices) not in (
        (1, 1),
        (launcher.nodes, launcher.tasks_per_node),
    ):
        raise InputError(
            "Under SLURM the launcher sets trainer.nodes and trainer.devices. "
            "Use hydra.launcher.nodes and hydra.launcher.gpus_per_node."
        )
    check_stages(config, launcher.nodes * launcher.tasks_per_node)


def settle_allocation(stated: DictConfig) -> DictConfig:
    """A copy that asks once each for GPUs, cores and memory: sbatch refuses two ways."""
    launcher = copy.deepcopy(stated)
    for key, least in {"nodes": 1, "gpus_per_node": 0, "max_num_timeout": 0}.items():
        if (launcher[key] or 0) < least:
            raise InputError(
                f"hydra.launcher.{key}={launcher[key]} is not valid. It must be at least {least}."
            )
    notice = launcher.signal_delay_s + SIGNAL_SLACK_SECONDS
    if launcher.timeout_min * 60 <= notice:
        raise InputError(
            f"hydra.launcher.timeout_min={launcher.timeout_min} leaves no time to train: "
            f"a job is told to stop up to {notice} s before its limit. Ask for more minutes."
        )
    gpus = launcher.gpus_per_node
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
        launcher.gpus_per_node = gpus = launcher.gpus_per_task
        launcher.gpus_per_task = None
    if gpus is not None:
        entries = [counted(entry, gpus) for entry in (launcher.gres or "").split(",")]
        launcher.gres = ",".join(filter(None, entries)) or None
        if gpus == 0 or "gpu" in (launcher.gres or ""):
            launcher.gpus_per_node = None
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


def counted(entry: str, gpus: int) -> str:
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
