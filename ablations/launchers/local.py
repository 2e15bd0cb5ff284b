"""Launch on this machine: in the command's own process, or side by side in a pool."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from ablations.config.settings import Settings
from ablations.console import say
from ablations.errors import InputError
from ablations.launchers.job import Job, Launch, Sequel
from ablations.launchers.worker import work
from ablations.store.study import Study

if TYPE_CHECKING:
    from ablations.runs.run import Run
    from ablations.training.hardware import Hardware


class LocalLauncher:
    trains_here = True
    machine: object = platform.node()

    def check(self, points: list[Settings], launches: bool) -> None:
        if any(point.config.trainer.nodes * point.config.trainer.devices > 1 for point in points):
            raise InputError(
                "A local multirun cannot use several devices: each rank would run the whole sweep. "
                "Use hydra/launcher=slurm_h100, or start each run alone, without -m."
            )
        if points[0].config.detach:
            raise InputError("detach=true leaves a study to a cluster. Add hydra/launcher=slurm_h100.")

    def hardware(self, trainer: DictConfig) -> "Hardware":
        from ablations.training.hardware import local_hardware

        return local_hardware(trainer)

    @contextmanager
    def serving(self, study: Study, runs: list["Run"], brief: bool = False) -> Iterator[Launch]:
        from ablations.launchers.pool import Pool
        from ablations.launchers.slots import make_slots, threads_of

        parallel = runs[0].config.parallel
        values = (str(value) for run in runs for value in run.resolved_values.values())
        if parallel != 1 and any(value.startswith("__main__") for value in values):
            say("No other process can import what this script or notebook defines, so runs take turns here.")
            parallel = 1
        slots = make_slots(runs, parallel)
        self.in_pool = parallel not in (1, "auto") or len(slots) > 1
        with Pool(slots) as self.pool, nullcontext() if self.in_pool else threads_of(runs, parallel):
            yield self.launch

    def launch(self, study: Study, jobs: list[Job], sequel: Sequel | None) -> None:
        needed, left = {name for job in jobs for name in job.needs}, list(jobs)
        if not self.in_pool:  # nothing waits here, so the first run that needs a stage trains it
            left = [replace(job, needs=()) for job in jobs if job.name not in needed]
        while left and not self.in_pool:
            if type(work(left.pop(0))).__name__ == "AcceleratorError":
                say("This process cannot use CUDA after that error, so another trains the remaining runs.")
                self.in_pool = True
        if left:
            self.pool.launch(study, left)
