"""Read `hydra/launcher` and `hydra.launcher.*` as data."""

from collections.abc import Callable
from pathlib import Path

from omegaconf import DictConfig

from ablations.errors import InputError
from ablations.launchers.job import Launcher
from ablations.launchers.local import LocalLauncher


def launcher_for(hydra: DictConfig, conclude: Callable[[Path], None] | None = None) -> Launcher:
    """The launcher that Hydra's own section of the config chooses.

    `conclude` reports on the study in a folder, should its jobs outlive the command.
    """
    kind, name = hydra.launcher._target_.rpartition(".")[2], hydra.runtime.choices["hydra/launcher"]
    if kind == "SlurmLauncher":
        from ablations.launchers.slurm import SlurmLauncher  # submitit takes a moment

        return SlurmLauncher(hydra.launcher, conclude)
    if kind != "BasicLauncher":
        raise InputError(
            f"A study cannot use hydra/launcher={name}. "
            "Leave it out to train here, or use hydra/launcher=slurm_h100."
        )
    return LocalLauncher()
