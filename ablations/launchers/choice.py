"""Read `hydra/launcher` and `hydra.launcher.*` as data."""

from omegaconf import DictConfig

from ablations.errors import InputError
from ablations.launchers.job import Launcher
from ablations.launchers.local import LocalLauncher

ON_THIS_MACHINE = ("BasicLauncher", "LocalLauncher", "JoblibLauncher")  # `parallel` serves for all three


def launcher_for(hydra: DictConfig) -> Launcher:
    """The launcher that Hydra's own section of the config chooses."""
    kind, name = hydra.launcher._target_.rpartition(".")[2], hydra.runtime.choices["hydra/launcher"]
    if kind == "SlurmLauncher":
        from ablations.launchers.slurm import SlurmLauncher  # submitit takes a moment

        return SlurmLauncher(hydra.launcher)
    if kind not in ON_THIS_MACHINE or hydra.launcher.get("tasks_per_node", 1) != 1:
        raise InputError(
            f"A study cannot use hydra/launcher={name} like this. "
            "Leave it out to train here, or use hydra/launcher=slurm_h100."
        )
    return LocalLauncher()
