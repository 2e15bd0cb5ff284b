"""Keep a study going on SLURM, whether or not its command is still there.

A command submits a wave of jobs, and behind it a small follow-up job. While the command lives, it submits the
next wave itself and replaces that job. Once it has gone, the follow-up job does the same in its place.
"""

import os
import resource
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from submitit.helpers import Checkpointable

from ablations.config.keys import read_only
from ablations.console import say
from ablations.errors import InputError
from ablations.launchers.job import Detached, Job, Sequel
from ablations.launchers.queue import (
    amend_submissions,
    fail_lost_runs,
    has_ended,
    is_alive,
    queued_jobs,
    read_queue,
    read_submissions,
    run_states,
    slurm_folder,
    stage_states,
    studies_with,
    write_shared_stages,
)
from ablations.launchers.sbatch import Options, Refused, arrays_of, longest_array, submit, waiting_for
from ablations.launchers.waiting import answered_queue, cancel, follow
from ablations.launchers.worker import work
from ablations.runs.unfinished import cause_of
from ablations.store.folders import is_held, lock_of
from ablations.store.study import Study, load_study
from ablations.training.signals import JOB_MARK, Interruption, process_rank

FOLLOW_UP_MINUTES = 60
NOT_FOR_A_FOLLOW_UP = ("hold", "begin", "dependency")
RESOURCES = ("gres", "gpus", "gpus_per_node", "gpus_per_task", "cpus_per_gpu", "mem_per_gpu", "mem_per_cpu")


@dataclass
class Submitter:
    """One launch of a study. It travels in each follow-up job."""

    options: Options
    launch_id: str  # a later command of the same study takes over
    waits: bool
    conclude: Callable[[Path], None] | None  # reports on a study whose jobs have all ended
    tried: set[str] = field(default_factory=set)  # the jobs of this wave that have been in the queue

    def launch(self, study: Study, jobs: list[Job], sequel: Sequel | None) -> None:
        """Return when all jobs have ended, or raise `Detached` as soon as a follow-up job can see to that."""
        write_shared_stages(study, jobs)
        while True:
            with submission_lock(study.folder):
                if read_submissions(study.folder).launch != self.launch_id:
                    raise Detached("A later command has taken over this study.")
                left = self.submit_untried(study, jobs)
                ids, queue = read_submissions(study.folder).jobs, answered_queue(study)
                awaited = [ids[job.name] for job in jobs if job.name in self.tried and ids[job.name] in queue]
                if not (awaited or left):
                    break
                if sequel and (left or not self.waits or study.plan.tune or study.plan.looks):
                    self.follow_up(study, jobs, sequel, awaited)
            if not self.waits:
                raise Detached("The study goes on by itself." if awaited else "")
            follow(study, awaited, patient=bool(sequel))
            if self.was_cancelled(study):
                raise InputError("The study was cancelled. The same command goes on with it.")
        self.tried.clear()
        fail_lost_runs(study, jobs)

    def submit_untried(self, study: Study, jobs: list[Job]) -> list[Job]:
        """Submit each job that is in no study's queue, and return those that a limit has kept out."""
        untried = [job for job in jobs if job.name not in self.tried]
        if queued := queued_jobs(study, {job.name for job in untried}, answered_queue):
            say(f"Jobs that are already in the queue ({len(queued)}) are not submitted again.")
            owners = {number: owner for number, owner in queued.values() if owner != study.folder.name}
            amend_submissions(
                study.folder, jobs={name: own[0] for name, own in queued.items()}, owners=owners
            )
            self.tried |= queued.keys()
        stages = stage_states(study, answered_queue(study)) if self.tried else {}
        lost = {
            n for n, (one, _) in stages.items() if n in self.tried and one.status in ("failed", "interrupted")
        }
        new = [job for job in untried if job.name not in queued and lost.isdisjoint(job.needs)]
        needed = {name for job in new if not job.until for name in job.needs}
        new = [job for job in new if not job.until or job.name in needed]
        self.submit_arrays(study, new)
        return [job for job in new if job.name not in self.tried]

    def submit_arrays(self, study: Study, jobs: list[Job]) -> None:
        if not jobs:
            return
        record, queue = read_submissions(study.folder), answered_queue(study)
        ids = {name: number for name, number in record.jobs.items() if number in queue}
        stages, runs = arrays_of(jobs, longest_array(record.cluster))
        # SLURM limits each array by itself. So arrays take turns in lanes, which split the study's limit.
        limit, arrays, submitted = self.options["array_parallelism"], stages + runs, list[str]()
        lanes, limited = min(limit, len(runs)), 0 < limit < len(jobs)
        options = self.options | {"array_parallelism": limit // lanes if limited else limit}
        while arrays:
            Interruption.raise_again()
            array, ahead = arrays.pop(0), submitted[len(submitted) % lanes :: lanes] if limited else []
            own = waiting_for(options, [ids[name] for name in array[0].needs if name in ids], ahead)
            try:
                numbers = submit(own, slurm_folder(study), InJob(self.conclude), array)
            except Refused as refusal:
                if not refusal.is_over_limit:
                    raise
                if len(array) == 1:
                    say("SLURM's limit on submitted jobs is reached. The rest follow when these have ended.")
                    break
                arrays[:0] = array[: len(array) // 2], array[len(array) // 2 :]  # it refuses an array whole
                continue
            ids |= (new := dict(zip((job.name for job in array), numbers, strict=True)))
            amend_submissions(study.folder, jobs=new)
            self.tried |= new.keys()
            submitted.append(numbers[0].partition("_")[0])
        if submitted:
            noun = "job" if len(submitted) == 1 else "jobs"
            say(f"Submitted as {noun} {', '.join(submitted)}, with logs in {slurm_folder(study)}.")

    def follow_up(self, study: Study, jobs: list[Job], sequel: Sequel, awaited: list[str]) -> None:
        """Put a new follow-up job behind the awaited ones, or record why there can be none."""
        record, number, stall = read_submissions(study.folder), "", ""
        own = [job for job in jobs if job.name in self.tried and record.jobs[job.name] in awaited]
        own = [job for job in own if record.jobs[job.name] not in record.owners]
        job, makes_room = FollowUp(self, study.folder, jobs, sequel), len(own) > 1
        allocations = follow_up_allocations(self.options)
        while not (number or stall):
            ahead = dict.fromkeys(one if one in record.owners else one.partition("_")[0] for one in awaited)
            options = waiting_for(allocations[0], [], list(ahead))
            try:
                if not awaited:
                    raise Refused("Your other jobs fill SLURM's limit on submitted jobs.")
                (number,) = submit(options, slurm_folder(study), job, [None])
            except Refused as refusal:
                if refusal.is_over_limit and makes_room:  # the last job gives up its place, and comes later
                    makes_room = False
                    self.tried.remove(own[-1].name)
                    awaited.remove(record.jobs[own[-1].name])
                    cancel(study, record.jobs[own[-1].name])
                elif refusal.is_over_limit or len(allocations := allocations[1:]) == 0:
                    stall = str(refusal).splitlines()[0]
        amend_submissions(study.folder, follow_up=number, stall=stall)
        if record.follow_up not in ("", os.environ.get("SLURM_JOB_ID")):
            cancel(study, record.follow_up)
        if stall and not self.waits:
            raise InputError(f"No job can follow up the study. {stall}\nThe same command submits the rest.")
        if stall:
            say(f"No job can follow up the study, so only this command submits the rest. {stall}", "yellow")

    def was_cancelled(self, study: Study) -> bool:
        """A follow-up job does not end while its command lives, so it has been cancelled with the others."""
        record, queue = read_submissions(study.folder), answered_queue(study)
        if record.launch != self.launch_id or not record.follow_up or is_alive(record.follow_up, queue):
            return False
        return any(job and state.status == "interrupted" for state, job in run_states(study, queue).values())


def follow_up_allocations(options: Options) -> list[Options]:
    """What a follow-up job asks for: one core, or where a partition refuses that, what one task gets."""
    parameters = {k: v for k, v in options["additional_parameters"].items() if k not in NOT_FOR_A_FOLLOW_UP}
    task = options | {"nodes": 1, "tasks_per_node": 1, "use_srun": False, "additional_parameters": parameters}
    task["timeout_min"] = min(options["timeout_min"], FOLLOW_UP_MINUTES + options["signal_delay_s"] // 60)
    # It builds the study's runs, as this process has.
    gigabytes = 2 + 1.5 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20
    core = task | dict.fromkeys(task.keys() & RESOURCES) | {"cpus_per_task": 1, "mem_gb": int(gigabytes)}
    spared = (*RESOURCES, "exclusive", "mem")
    core["additional_parameters"] = {k: v for k, v in parameters.items() if k.replace("-", "_") not in spared}
    return [core, task]


def submission_lock(study: Path) -> FileLock:
    """One lock for all studies of an `out`, since several may want the same runs."""
    return lock_of(study.parent / "submitting")


def command_lock(study: Path, launch_id: str) -> FileLock:
    """The lock that a launch's command holds for as long as it lives."""
    return lock_of(study / "slurm" / launch_id)


@dataclass
class InJob(Checkpointable):
    """A job's entry point, of the kind that submitit requeues on SLURM's warning."""

    conclude: Callable[[Path], None] | None

    def __call__(self, job: Job) -> None:
        os.environ[JOB_MARK] = os.environ["SLURM_JOB_ID"]
        error = work(job)
        if error:
            traceback.print_exception(error)
        try:
            if self.conclude and process_rank(read_only(job.config).trainer) == 0:
                for folder in studies_with(Path(job.config["out"]), {job.name}):
                    if is_left_to_its_last_job(folder):
                        self.conclude(folder)
        except Exception:  # the run stands, and jobs that need it must start
            traceback.print_exc()
        if error:
            os._exit(1)  # SLURM then ends the other ranks. A tidy exit could wait for them


def is_left_to_its_last_job(folder: Path) -> bool:
    """Whether a study of one wave has ended, with no command or follow-up job to write its report."""
    record = read_submissions(folder)
    if (
        record.follow_up
        or not record.launch
        or is_held(slurm_folder(study := load_study(folder)) / record.launch)
    ):
        return False
    return has_ended(study, read_queue(study))


@dataclass
class FollowUp(Checkpointable):
    """The entry point of a follow-up job."""

    submitter: Submitter
    folder: Path
    jobs: list[Job]  # the wave that it follows
    sequel: Sequel

    def __call__(self, _: None) -> None:
        submitter, launch_id = self.submitter, self.submitter.launch_id
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        command_lock(self.folder, launch_id).acquire(poll_interval=1).lock.release()
        # Cancelled, it must submit nothing more. Preempted, it is requeued only if SLURM has to kill it.
        signal.signal(signal.SIGTERM, lambda *_: threading.Event().wait())
        submitter.waits, stall = False, ""
        try:
            if read_submissions(self.folder).launch == launch_id:
                self.sequel(submitter.launch, self.jobs)
        except Detached:
            return
        except Exception as error:
            traceback.print_exc()
            stall = str(error).splitlines()[0] if isinstance(error, Refused) else cause_of(error)
        with suppress(InputError), submission_lock(self.folder):
            if read_submissions(self.folder).launch == launch_id:
                amend_submissions(self.folder, follow_up="", stall=stall)
