"""Launch on this machine: in the command's own process, or side by side in a pool."""

import platform
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from ablations.config.settings import Settings
from ablations.console import say
from ablations.errors import InputError
from ablations.launchers.job import Job
from ablations.launchers.worker import work
from ablations.store.study import Study

if TYPE_CHECKING:
    from ablations.launchers.pool import Pool
    from ablations.runs.run import Run
    from ablations.training.hardware import Hardware


class LocalLauncher:
    trains_here = True
    machine: object = platform.node()
    pool: "Pool | None" = None

    def check(self, settings: Settings) -> None:
        if (settings.config.trainer.nodes, settings.config.trainer.devices) != (1, 1):
            raise InputError(
                "A local multirun cannot use several devices: each rank would run the whole sweep. "
                "Use hydra/launcher=slurm_h100, or start each run alone, without -m."
            )

    def require_tools(self) -> None:
        pass

    def hardware(self, trainer: DictConfig) -> "Hardware":
        from ablations.training.hardware import local_hardware

        return local_hardware(trainer)

    def briefly(self) -> "LocalLauncher":
        return LocalLauncher()

    @contextmanager
    def serving(self, study: Study, runs: Collection["Run"]) -> Iterator[None]:
        from ablations.launchers.pool import Pool
        from ablations.launchers.slots import make_slots, thread_count

        parallel = next(iter(runs)).config.parallel
        if parallel != 1 and any(map(is_in_main, runs)):
            say(
                "Another process cannot import what this script or notebook defines, so runs take turns here."
            )
            parallel = 1
        slots = make_slots(parallel, runs)
        if parallel in (1, "auto") and len(slots) == 1:
            with thread_count(slots[0].threads):
                yield
        else:
            with Pool(slots) as self.pool:
                yield

    def launch(self, study: Study, jobs: list[Job]) -> None:
        if self.pool:
            self.pool.launch(study, jobs)
            return
        needed = {name for job in jobs for name in job.needs}
        for job in jobs:
            if job.name not in needed:  # nothing waits here, so the first run that needs a stage trains it
                work(job)


def is_in_main(run: "Run") -> bool:
    return any(str(value).startswith("__main__") for value in run.resolved_values.values())
