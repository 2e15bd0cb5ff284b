"""Keep a study going on SLURM, whether or not its command is still there.

A command submits a wave of jobs, and behind it a small follow-up job. While the command lives, it submits the
next wave itself and replaces that job. Once it has gone, the follow-up job does the same in its place.
"""

import os
import resource
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from submitit.helpers import Checkpointable

from ablations.config.keys import read_only
from ablations.console import say
from ablations.errors import InputError
from ablations.grouping import grouped
from ablations.launchers import queue, sbatch
from ablations.launchers.job import Conclude, Detached, Job, Launch, Sequel
from ablations.launchers.queue import amend_submissions, answered_queue, read_submissions
from ablations.launchers.states import ABORTED, StudyState, fail_lost_runs, write_shared_stages
from ablations.launchers.worker import work
from ablations.runs.unfinished import cause_of
from ablations.store.folders import is_held, lock_of
from ablations.store.result import count_statuses
from ablations.store.study import Study, load_study
from ablations.training.signals import JOB_MARK, Interruption, Stopped, process_rank

FOLLOW_UP_MINUTES = 60
NOT_FOR_A_FOLLOW_UP = ("hold", "begin", "dependency")
RESOURCES = ("gres", "gpus", "gpus_per_node", "gpus_per_task", "cpus_per_gpu", "mem_per_gpu", "mem_per_cpu")


class Submitter:
    """One launch of the study in `folder`. It travels in each follow-up job."""

    def __init__(self, folder: Path, options: sbatch.Options, waits: bool, conclude: Conclude) -> None:
        self.folder, self.options, self.waits, self.conclude = folder, options, waits, conclude
        self.id = uuid.uuid4().hex  # the command holds a lock of this name for as long as it lives
        self.logs = folder / "slurm"
        self.submitting = folder.parent / "submitting"  # one lock for all studies, which may share runs
        self.tried: set[str] = set()  # the jobs of this wave that have been in the queue

    @property
    def is_latest(self) -> bool:
        """A later command of the same study takes over."""
        return read_submissions(self.folder).launch == self.id

    @contextmanager
    def in_charge(self, cluster: str) -> Iterator[Launch]:
        """Make the study this command's, until it has ended."""
        self.logs.mkdir(exist_ok=True)
        with lock_of(self.logs / self.id):
            with lock_of(self.submitting):
                self.replace_follow_up(launch=self.id, cluster=cluster)
            try:
                yield self.launch
                with lock_of(self.submitting):
                    if self.is_latest:
                        self.replace_follow_up()
            finally:
                if not self.conclude:
                    queue.cancel(self.folder)

    def replace_follow_up(self, number: str = "", stall: str = "", **changes: str) -> None:
        if (earlier := read_submissions(self.folder).follow_up) not in ("", os.environ.get("SLURM_JOB_ID")):
            queue.cancel(self.folder, earlier)
        amend_submissions(self.folder, follow_up=number, stall=stall, **changes)

    def launch(self, study: Study, jobs: list[Job], sequel: Sequel | None) -> None:
        """Return when all jobs have ended, or raise `Detached` as soon as a follow-up job can see to that."""
        write_shared_stages(study, jobs)
        while True:
            with lock_of(self.submitting):
                if not self.is_latest:
                    raise Detached("A later command has taken over this study.")
                left = self.submit_untried(study, jobs)
                ids, queued = read_submissions(self.folder).jobs, answered_queue(self.folder)
                names = [job.name for job in jobs if job.name in self.tried]
                awaited = {name: ids[name] for name in names if ids[name] in queued}
                if not (awaited or left):
                    break
                if sequel and (left or not self.waits or study.plan.tune or study.plan.looks):
                    self.follow_up(FollowUp(self, jobs, sequel), awaited)
            if not self.waits:
                raise Detached("The study goes on by itself." if awaited else "")
            self.wait(study, set(awaited.values()))
        self.tried.clear()
        fail_lost_runs(study, jobs)

    def submit_untried(self, study: Study, jobs: list[Job]) -> bool:
        """Submit each job that is in no study's queue, and return whether a limit has kept some out."""
        self.adopt({job.name for job in jobs} - self.tried)
        if not (untried := [job for job in jobs if job.name not in self.tried]):
            return False
        state = StudyState(study, queued := answered_queue(self.folder))
        lost = {name for name, stage in state.stages.items() if stage.status in ABORTED} & self.tried
        runs = [job for job in untried if not job.until and lost.isdisjoint(job.needs)]
        needed = {name for job in runs for name in job.needs}
        ids = {name: number for name, number in state.record.jobs.items() if number in queued}
        by_needs, longest = (
            grouped((job.needs, job) for job in runs),
            sbatch.longest_array(state.record.cluster),
        )
        arrays = [same[i : i + longest] for same in by_needs.values() for i in range(0, len(same), longest)]
        self.submit_arrays([job for job in untried if job.name in needed], arrays, ids)
        return any(job.name not in self.tried for job in runs)

    def adopt(self, names: set[str]) -> None:
        """Take for our own the jobs of these runs and stages that any study has in the queue."""
        jobs, owners, cluster = {}, {}, read_submissions(self.folder).cluster
        for study, record in queue.studies_with(self.folder.parents[1], names).items():
            queued = answered_queue(study) if record.cluster == cluster else {}
            for name, number in record.jobs.items():
                if name in names and queue.is_alive(number, queued):
                    jobs[name], owners[number] = number, record.owners.get(number, study.name)
        if jobs:
            say(f"Jobs that are already in the queue ({len(jobs)}) are not submitted again.")
            others = {number: owner for number, owner in owners.items() if owner != self.folder.name}
            amend_submissions(self.folder, jobs=jobs, owners=others)
            self.tried |= jobs.keys()

    def submit_arrays(self, stages: list[Job], runs: list[list[Job]], ids: dict[str, str]) -> None:
        """Submit the shared stages, and then the arrays of runs. `ids` has the jobs that are in the queue."""
        # SLURM limits each array by itself. So arrays take turns in lanes, which split the study's limit.
        limit, submitted = self.options["array_parallelism"], list[str]()
        arrays = [[job] for job in stages] + runs
        lanes, limited = min(limit, len(runs)), 0 < limit < sum(map(len, arrays))
        options = self.options | {"array_parallelism": limit // lanes if limited else limit}
        while arrays:
            Interruption.raise_again()
            array, ahead = arrays.pop(0), submitted[len(submitted) % lanes :: lanes] if limited else []
            asked = sbatch.waiting_for(options, [ids[name] for name in array[0].needs if name in ids], ahead)
            try:
                numbers = sbatch.submit(asked, self.logs, InJob(self.conclude), array)
            except sbatch.OverLimit:
                if len(array) == 1:
                    say("SLURM's limit on submitted jobs is reached. The rest follow when these have ended.")
                    break
                arrays[:0] = array[: len(array) // 2], array[len(array) // 2 :]  # it refuses an array whole
                continue
            ids |= (new := dict(zip((job.name for job in array), numbers, strict=True)))
            amend_submissions(self.folder, jobs=new)
            self.tried |= new.keys()
            submitted.append(numbers[0].partition("_")[0])
        if submitted:
            noun = "job" if len(submitted) == 1 else "jobs"
            say(f"Submitted as {noun} {', '.join(submitted)}, with logs in {self.logs}.")

    def follow_up(self, job: "FollowUp", awaited: dict[str, str]) -> None:
        """Put a new follow-up job behind the awaited ones, or record why there can be none."""
        owners, allocations = read_submissions(self.folder).owners, follow_up_allocations(self.options)
        ours = [name for name, number in awaited.items() if number not in owners]
        spare = ours[-1] if len(ours) > 1 else None  # it may give up its place, and come later
        stall = "Your other jobs fill SLURM's limit on submitted jobs."
        while awaited and allocations:
            ahead = dict.fromkeys(one if one in owners else one.partition("_")[0] for one in awaited.values())
            options = sbatch.waiting_for(allocations[0], [], ahead)
            try:
                return self.replace_follow_up(*sbatch.submit(options, self.logs, job, [None]))
            except sbatch.Refused as refusal:
                stall = str(refusal).splitlines()[0]
                if not isinstance(refusal, sbatch.OverLimit):
                    allocations.pop(0)
                elif spare in awaited:
                    self.tried.remove(spare)
                    queue.cancel(self.folder, awaited.pop(spare))
                else:
                    break
        self.replace_follow_up(stall=stall)
        if not self.waits:
            raise InputError(f"No job can follow up the study. {stall}\nThe same command submits the rest.")
        say(f"No job can follow up the study, so only this command submits the rest. {stall}", "yellow")

    def wait(self, study: Study, ids: set[str]) -> None:
        """Wait until these jobs have left the queue. Ctrl-C cancels only timing jobs."""
        try:
            if self.conclude:
                say("Waiting for them. Ctrl-C leaves the jobs running.")
            state = await_jobs(study, ids)
        except (KeyboardInterrupt, Stopped):
            if not self.conclude:
                raise
            record, rest = read_submissions(self.folder), "and the last one writes the report"
            if record.follow_up:
                rest = f"and job {record.follow_up} submits the rest and writes the report"
            elif record.stall:
                rest = "but the rest of the study is not submitted yet. The same command submits it"
            say(f"\nThe jobs go on, {rest}.\nTo end the study: {queue.cancel_command(self.folder)}")
            sys.exit(128 + (Interruption.number or signal.SIGINT))
        # A follow-up job does not end while its command lives, unless it is cancelled with the others.
        follow_up = state.record.launch == self.id and state.record.follow_up
        is_gone = follow_up and not queue.is_alive(follow_up, state.queue or {})
        if is_gone and any(run.job and run.status == "interrupted" for run in state.runs.values()):
            raise InputError("The study was cancelled. The same command goes on with it.")


def await_jobs(study: Study, ids: set[str]) -> StudyState:
    """Print how the jobs stand whenever that changes, and return the study's state once they have left."""
    shown, explained, began = None, set[str](), time.monotonic()
    if not ids:  # a limit has kept all of them out
        time.sleep(queue.MAX_PAUSE)
    while ids & (queued := answered_queue(study.folder)).keys():
        state = StudyState(study, queued)
        line = count_statuses(run for run in state.runs.values() if run.job)
        if state.stages:
            line = f"runs: {line}; shared stages: {count_statuses(state.stages.values())}"
        if line != shown:
            say(f"{time.strftime('%H:%M:%S')}  {(shown := line)}")
        new = [reason for job, reason in queued.items() if job in ids and reason not in explained]
        queue.explain_pending(new, indent=10)
        explained.update(new)
        time.sleep(min(queue.MAX_PAUSE, 2 + (time.monotonic() - began) / 100))  # a long study asks less often
    return StudyState(study, queued)


def follow_up_allocations(options: sbatch.Options) -> list[sbatch.Options]:
    """What a follow-up job asks for: one core, or where a partition refuses that, what one task gets."""
    parameters = {k: v for k, v in options["additional_parameters"].items() if k not in NOT_FOR_A_FOLLOW_UP}
    task = options | {"nodes": 1, "tasks_per_node": 1, "use_srun": False, "additional_parameters": parameters}
    task = sbatch.with_time_limit(task, FOLLOW_UP_MINUTES)
    # It builds the study's runs, as this process has.
    gigabytes = 2 + 1.5 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20
    core = task | dict.fromkeys(task.keys() & RESOURCES) | {"cpus_per_task": 1, "mem_gb": int(gigabytes)}
    spared = (*RESOURCES, "exclusive", "mem")
    core["additional_parameters"] = {k: v for k, v in parameters.items() if k.replace("-", "_") not in spared}
    return [core, task]


@dataclass
class InJob(Checkpointable):
    """A job's entry point, of the kind that submitit requeues on SLURM's warning."""

    conclude: Conclude

    def __call__(self, job: Job) -> None:
        os.environ[JOB_MARK] = os.environ["SLURM_JOB_ID"]
        if error := work(job):
            traceback.print_exception(error)
        try:
            if self.conclude and process_rank(read_only(job.config).trainer) == 0:
                for folder, record in queue.studies_with(Path(job.config["out"]), {job.name}).items():
                    # With neither a follow-up job nor a command, the last job writes the report.
                    if record.follow_up or not record.launch or is_held(folder / "slurm" / record.launch):
                        continue
                    if StudyState(study := load_study(folder), queue.read_queue(folder)).has_ended():
                        self.conclude(study)
        except Exception:  # the run stands, and jobs that need it must start
            traceback.print_exc()
        if error:
            os._exit(1)  # SLURM then ends the other ranks. A tidy exit could wait for them


@dataclass
class FollowUp(Checkpointable):
    """The entry point of a follow-up job."""

    submitter: Submitter
    jobs: list[Job]  # the wave that it follows
    sequel: Sequel

    def __call__(self, _: None) -> None:
        submitter = self.submitter
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        lock_of(submitter.logs / submitter.id).acquire(poll_interval=1).lock.release()  # awaits the command
        # Cancelled, it must submit nothing more. Preempted, it is requeued only if SLURM has to kill it.
        signal.signal(signal.SIGTERM, lambda *_: threading.Event().wait())
        submitter.waits, stall = False, ""
        try:
            if submitter.is_latest:
                self.sequel(submitter.launch, self.jobs)
        except Detached:
            return
        except Exception as error:
            traceback.print_exc()
            stall = str(error).splitlines()[0] if isinstance(error, sbatch.Refused) else cause_of(error)
            stall += f" See {queue.job_log(submitter.folder, os.environ['SLURM_JOB_ID'])}"
        with suppress(InputError), lock_of(submitter.submitting):
            if submitter.is_latest:
                submitter.replace_follow_up(stall=stall)
