"""Read `hydra/launcher` and `hydra.launcher.*` as data."""

from omegaconf import DictConfig

from ablations.errors import InputError
from ablations.launchers.job import Conclude, Launcher
from ablations.launchers.local import LocalLauncher


def launcher_for(hydra: DictConfig, conclude: Conclude = None) -> Launcher:
    """The launcher that Hydra's own section of the config chooses."""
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
