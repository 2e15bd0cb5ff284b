"""Submit a study as job arrays that wait for the stages that they share, and follow it."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from omegaconf import DictConfig
from submitit import AutoExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import Checkpointable

from ablations.config.keys import plain
from ablations.config.settings import Settings
from ablations.console import say
from ablations.errors import InputError
from ablations.launchers.allocation import asks_for_gpus, check_placement, settle_allocation
from ablations.launchers.job import Job
from ablations.launchers.queue import (
    States,
    add_job_ids,
    fail_lost_runs,
    job_name,
    read_queue,
    run_states,
    slurm_folder,
    stage_states,
    write_shared_stages,
)
from ablations.launchers.worker import work
from ablations.store.study import Study
from ablations.training.signals import Interruption, Stopped

if TYPE_CHECKING:
    from ablations.runs.run import Run
    from ablations.training.hardware import Hardware

BRIEF_MINUTES = 28
USUAL_ARRAY_SIZE = 1001
MACHINE_KEYS = ("partition", "constraint", "gres", "gpus_per_node", "cpus_per_task")


class SlurmLauncher:
    trains_here = False

    def __init__(self, stated: DictConfig, brief: bool = False) -> None:
        self.stated, self.brief, self.allocation = stated, brief, settle_allocation(stated)
        self.machine: object = [plain(self.allocation[key]) for key in MACHINE_KEYS]
        if brief:  # a short job finds a gap in the queue
            least = BRIEF_MINUTES + self.allocation.signal_delay_s // 60
            self.allocation.timeout_min = min(self.allocation.timeout_min, least)
            self.allocation.max_num_timeout = 0

    def briefly(self) -> "SlurmLauncher":
        return SlurmLauncher(self.stated, brief=True)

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
        queue = read_queue(study)
        if queue and next(iter(runs)).config.fresh:
            raise InputError(
                f"fresh=true cannot start over while this study has jobs in the queue. First: {cancel(study)}"
            )
        if queue:
            say(f"Waiting for the jobs of this study that are already in the queue ({len(queue)}).")
        if queue != {}:
            follow(study)
        # Once, so that all waves run the same code.
        own = (key for key in self.allocation if key not in ("_target_", "submitit_folder", "name"))
        self.options = {str(key): plain(self.allocation[key]) for key in own}
        self.executor = cache(partial(executor_for, self.options, study))
        try:
            yield
        finally:
            if self.brief:
                subprocess.run(shlex.split(cancel(study)), check=False)

    def launch(self, study: Study, jobs: list[Job]) -> None:
        slurm_folder(study).mkdir(exist_ok=True)
        write_shared_stages(study, jobs)
        submit(self.executor(), self.options, study, jobs)
        if self.brief:
            await_jobs(study)
        else:
            say("Waiting for them. Ctrl-C leaves the jobs running.")
            follow(study)
        fail_lost_runs(study, jobs)


class Requeueable(Checkpointable):
    """A job's entry point, of the kind that submitit requeues on SLURM's warning."""

    def __call__(self, job: Job) -> None:
        work(job)


def executor_for(options: dict[str, Any], study: Study) -> AutoExecutor:
    """Submitit's executor with the launcher's options, set to run a copy of the code as it is now."""
    from ablations.runs.provenance import snapshot_code

    # A job finds modules as this process does, but for ours. Python would put the working folder first.
    working = [Path.cwd()] if Path.cwd() in (Path(entry).absolute() for entry in sys.path) else []
    search_path = shlex.quote(":".join(map(str, [snapshot_code(study.out), *working])))
    setup = [
        *(options["setup"] or []),
        f"cd {shlex.quote(str(Path.cwd()))}",
        f'export PYTHONSAFEPATH=1 PYTHONPATH={search_path}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        "export SLURM_KILL_BAD_EXIT=1",  # one failed rank ends the others
    ]
    if options["cpus_per_task"]:  # since SLURM 22.05, srun may not inherit it from sbatch
        setup.append(f"export SRUN_CPUS_PER_TASK={options['cpus_per_task']}")
    options = options | {"name": job_name(study), "setup": setup}
    executor = AutoExecutor(
        slurm_folder(study) / "%j", "slurm", slurm_max_num_timeout=options.pop("max_num_timeout")
    )
    generic = {field.name for field in fields(BaseQueueConf)}
    executor.update_parameters(**{key if key in generic else f"slurm_{key}": v for key, v in options.items()})
    return executor


def submit(executor: AutoExecutor, options: dict[str, Any], study: Study, jobs: list[Job]) -> None:
    stages, runs = arrays_of(jobs, longest_array())
    # SLURM limits each array by itself. So arrays take turns in lanes, which split the study's limit.
    limit = options["array_parallelism"]
    lanes = min(limit, len(runs))
    limited = 0 < limit < len(jobs)
    executor.update_parameters(slurm_array_parallelism=limit // lanes if limited else limit)
    ids: dict[str, str] = {}
    submitted: list[str] = []
    for index, array in enumerate(stages + runs):
        Interruption.raise_again()
        needed = [ids[name] for name in array[0].needs]
        ahead = submitted[index % lanes :: lanes] if limited else []
        executor.update_parameters(
            slurm_additional_parameters=with_dependencies(options["additional_parameters"], needed, ahead)
        )
        try:
            with fit_for_other_nodes():
                new = [queued.job_id for queued in executor.map_array(Requeueable(), array)]
        except (FailedJobError, FailedSubmissionError) as error:
            raise refusal(error, len(ids)) from error
        ids |= zip((job.name for job in array), new, strict=True)
        add_job_ids(study, ids)
        submitted.append(new[0].partition("_")[0])
    noun = "job" if len(submitted) == 1 else "jobs"
    say(f"Submitted as {noun} {', '.join(submitted)}, with logs in {slurm_folder(study)}.")


def longest_array() -> int:
    """The most jobs that this cluster takes in one array. A single job is submitted as no array."""
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)
    return max(min(map(int, limits), default=USUAL_ARRAY_SIZE), 1)


def arrays_of(jobs: list[Job], longest: int) -> tuple[list[list[Job]], list[list[Job]]]:
    """Group jobs into arrays: one for each job that others need, and one for the jobs with the same needs."""
    needed = {name for job in jobs for name in job.needs}
    arrays = defaultdict(list)
    for job in jobs:
        if job.name not in needed:
            arrays[job.needs].append(job)
    cut = [array[i : i + longest] for array in arrays.values() for i in range(0, len(array), longest)]
    return [[job] for job in jobs if job.name in needed], cut


def with_dependencies(parameters: dict[str, Any], needed: list[str], ahead: list[str]) -> dict[str, Any]:
    """The `sbatch` parameters of a job that waits for `needed` to succeed, and for `ahead` to end."""
    conditions = [f"afterany:{job}" for job in ahead] + [f"afterok:{job}" for job in needed]
    if needed:
        parameters = parameters | {"kill_on_invalid_dep": "yes"}  # or a failure leaves it pending for ever
    elif own := parameters.get("dependency"):  # the user's, which other jobs inherit from those they need
        conditions.append(str(own))
    return parameters | ({"dependency": ",".join(conditions)} if conditions else {})


def refusal(error: Exception, accepted: int) -> InputError:
    lines = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()]
    advice = "Check the hydra.launcher settings, such as partition, account, gres and timeout_min."
    if accepted:
        advice = (
            f"It had accepted {accepted}, which go on. The same command waits for them, and submits the rest."
        )
    return InputError(f"SLURM refused the jobs: {'; '.join(filter(None, lines))}\n{advice}")


@contextmanager
def fit_for_other_nodes() -> Iterator[None]:
    """Hide from sbatch the variables that hold only here: W&B's socket, and an interactive job's tasks."""
    pattern = "WANDB_SERVICE$" + ("|SLURM_(?!CONF)|SLURMD_|SRUN_" if "SLURM_JOB_ID" in os.environ else "")
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if re.match(pattern, name)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def follow(study: Study) -> None:
    try:
        await_jobs(study)
    except (KeyboardInterrupt, Stopped):
        say(f"\nThe jobs go on, and the same command waits for them again. To end them: {cancel(study)}")
        sys.exit(128 + (Interruption.number or signal.SIGINT))


def await_jobs(study: Study) -> None:
    shown, began = None, time.monotonic()
    while (queue := read_queue(study)) != {}:
        line = tally({name: own for name, own in run_states(study, queue).items() if own[1]})
        if stages := stage_states(study, queue):
            line = f"runs: {line}; shared stages: {tally(stages)}"
        if queue is None:
            line = "squeue does not answer. Still trying."
        if line != shown:
            say(f"{time.strftime('%H:%M:%S')}  {(shown := line)}")
        time.sleep(min(30, 2 + (time.monotonic() - began) / 100))  # a long study asks less often


def tally(states: States) -> str:
    counts = Counter(state.status for state, _ in states.values())
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def cancel(study: Study) -> str:
    return shlex.join(["scancel", f"--name={job_name(study)}"])
