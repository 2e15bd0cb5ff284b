"""The launcher for SLURM."""

import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from ablations.config.keys import plain
from ablations.config.settings import Settings
from ablations.errors import InputError
from ablations.launchers.allocation import asks_for_gpus, check_placement, cluster_of, settle_allocation
from ablations.launchers.job import Job, Sequel
from ablations.launchers.queue import amend_submissions, job_name, read_submissions, slurm_folder
from ablations.launchers.sbatch import running_frozen_code
from ablations.launchers.submitter import Submitter, command_lock, submission_lock
from ablations.launchers.waiting import answered_queue, cancel, cancel_command
from ablations.store.study import Study

if TYPE_CHECKING:
    from ablations.runs.run import Run
    from ablations.training.hardware import Hardware

BRIEF_MINUTES = 28
MACHINE_KEYS = ("partition", "constraint", "gres", "gpus_per_node", "cpus_per_task")


class SlurmLauncher:
    trains_here = False

    def __init__(self, stated: DictConfig, conclude: Callable[[Path], None] | None) -> None:
        """`conclude` reports on a study that has outlived its command. Without it, jobs are brief."""
        self.stated, self.conclude, self.allocation = stated, conclude, settle_allocation(stated)
        self.cluster = cluster_of(self.allocation)
        self.machine: object = [plain(self.allocation[key]) for key in MACHINE_KEYS]
        if not conclude:  # a short job finds a gap in the queue
            least = BRIEF_MINUTES + self.allocation.signal_delay_s // 60
            self.allocation.timeout_min = min(self.allocation.timeout_min, least)
            self.allocation.max_num_timeout = 0

    def briefly(self) -> "SlurmLauncher":
        return SlurmLauncher(self.stated, conclude=None)

    def check(self, settings: Settings) -> None:
        check_placement(settings.config, self.allocation)

    def require_tools(self) -> None:
        if not shutil.which("sbatch"):
            raise InputError(
                "This machine has no sbatch. Launch from a login node, or leave out hydra/launcher."
            )

    def hardware(self, trainer: DictConfig) -> "Hardware":
        from ablations.training.hardware import hardware_for

        asked = self.allocation
        return hardware_for(trainer, asks_for_gpus(asked), asked.nodes, asked.tasks_per_node)

    @contextmanager
    def serving(self, study: Study, runs: Collection["Run"]) -> Iterator[None]:
        from ablations.runs.provenance import snapshot_code

        config, earlier = next(iter(runs)).config, read_submissions(study.folder)
        queued = answered_queue(study).keys() & earlier.jobs.values()
        if queued and (config.fresh or earlier.cluster != self.cluster):
            change = "fresh=true cannot start over" if config.fresh else "The cluster cannot change"
            raise InputError(
                f"{change} while this study has jobs in the queue. First: {cancel_command(study)}"
            )
        own = (key for key in self.allocation if key not in ("_target_", "submitit_folder"))
        options = {str(key): plain(self.allocation[key]) for key in own}
        options["name"] = job_name(study.folder)
        options["additional_parameters"] |= {"clusters": self.cluster} if self.cluster else {}
        options = running_frozen_code(options, snapshot_code(study.out))  # once, for all waves
        launch_id = uuid.uuid4().hex
        self.submitter = Submitter(options, launch_id, not (config.detach and self.conclude), self.conclude)
        slurm_folder(study).mkdir(exist_ok=True)
        with command_lock(study.folder, launch_id):
            self.take_over(study)
            try:
                yield
                self.take_over(study, only_from=launch_id)
            finally:
                if not self.conclude:
                    cancel(study)

    def take_over(self, study: Study, only_from: str | None = None) -> None:
        """Make the study this command's, and cancel the follow-up job that it had."""
        with submission_lock(study.folder):
            if only_from in (None, (earlier := read_submissions(study.folder)).launch):
                if earlier.follow_up:
                    cancel(study, earlier.follow_up)
                launch = self.submitter.launch_id
                amend_submissions(study.folder, launch=launch, cluster=self.cluster, follow_up="", stall="")

    def launch(self, study: Study, jobs: list[Job], sequel: Sequel | None = None) -> None:
        self.submitter.launch(study, jobs, sequel)
