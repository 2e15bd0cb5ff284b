"""What has become of a study's runs and shared stages, by their folders and their jobs."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ablations.config.keys import read_only
from ablations.console import say
from ablations.errors import InputError
from ablations.launchers.job import Job
from ablations.launchers.queue import Queue, job_log, read_submissions
from ablations.runs.unfinished import new_result
from ablations.store.migrations import earlier_shared_folder
from ablations.store.records import read_record, write_record
from ablations.store.result import RunState, read_state
from ablations.store.study import UNTUNED, Study

UNDER_WAY = ("running", "queued", "waiting")
ABORTED = ("failed", "interrupted")


@dataclass(frozen=True)
class SharedStage:
    """A stage at one learning rate that several runs need, and that a job of its own trains."""

    folder_name: str  # in the study's `shared` folder; it holds the job's state, as a run's folder does
    title: str
    stage: str
    lr: float
    needs: list[str]  # the shared stages before it
    runs: list[str]


@dataclass(frozen=True)
class JobState(RunState):
    job: str = ""  # the id of its latest SLURM job, if it has had one
    job_log: Path | None = None  # if there is one
    in_queue: str = ""  # the job's state; empty once it has left, or where there is no queue to ask


class StudyState:
    """The state of each run and shared stage, by its folder's name. `queue` is None if it is not known."""

    def __init__(self, study: Study, queue: Queue | None) -> None:
        self.study, self.queue, self.record = study, queue, read_submissions(study.folder)
        self.shared: list[SharedStage] = []  # those of the latest wave
        with suppress(InputError):  # like the jobs' ids, they only add detail
            stored = read_record(shared_folder(study.folder) / "shared.json", dict[str, list[SharedStage]])
            self.shared = stored.get("stages", [])
        self.stages = {stage.folder_name: self.state_of(stage.folder_name, "stage") for stage in self.shared}
        self.lost: dict[str, JobState] = {}  # a run -> the first aborted stage that it needs
        for stage in reversed(self.shared):
            if (state := self.stages[stage.folder_name]).status in ABORTED:
                outcome = "failed" if state.status == "failed" else "was stopped"
                cause = f"It needs {stage.title}, which {outcome}: {state.cause}"
                self.lost |= dict.fromkeys(stage.runs, replace(state, cause=cause))

    @cached_property
    def runs(self) -> dict[str, JobState]:
        """Tuning trials are included."""
        planned = self.study.runs + self.study.trial_runs()
        states = {run.folder_name: self.state_of(run.folder_name, "run") for run in planned}
        for name, state in states.items():
            if name.startswith(UNTUNED):
                states[name] = replace(state, status="awaits tuning")
            elif (stage := self.lost.get(name)) and state.status == "interrupted" and not state.result:
                states[name] = replace(state, status=stage.status, cause=stage.cause)
        return states

    def state_of(self, name: str, kind: str) -> JobState:
        number, folder = self.record.jobs.get(name, ""), self.study.folder
        owner = folder.with_name(self.record.owners.get(number, folder.name))
        parent = self.study.out if kind == "run" else shared_folder(owner)
        state = JobState(**vars(read_state(parent / name)))
        if not number:
            return state
        log, in_queue = job_log(owner, number), (self.queue or {}).get(number, "")
        if in_queue.startswith("pending") and state.status in ("missing", *ABORTED):
            state = replace(state, status="queued")
        elif in_queue and state.status in ("missing", "interrupted"):
            state = replace(state, status="waiting")  # the job is starting up, or about to be requeued
        elif state.status == "missing" and self.queue is not None:
            cause = f"its job ended before the {kind} began{last_words(log)}"
            state = replace(state, status="interrupted", cause=f"{cause}; the same command submits it again")
        return replace(state, job=number, job_log=log if log.exists() else None, in_queue=in_queue)

    def has_ended(self) -> bool:
        """Whether no job has work left. Those that need an aborted stage leave the queue soon."""
        live = (state for name, state in self.runs.items() if state.job and name not in self.lost)
        return not any(state.status in ("missing", *UNDER_WAY) for state in live)


def shared_folder(study: Path) -> Path:
    return earlier_shared_folder(study) or study / "shared"


def write_shared_stages(study: Study, jobs: list[Job]) -> None:
    needed, folder, stages = {name for job in jobs for name in job.needs}, shared_folder(study.folder), []
    for job in jobs:
        if job.until and job.name in needed:
            runs = [other.name for other in jobs if job.name in other.needs and other.name not in needed]
            stages.append(SharedStage(job.name, job.title, *job.until, list(job.needs), runs))
    if stages:
        say(f"Shared stages get jobs of their own ({len(stages)}), which their runs wait for.")
        folder.mkdir(exist_ok=True)
    if folder.exists():
        write_record(folder / "shared.json", {"stages": stages})


def fail_lost_runs(study: Study, jobs: list[Job]) -> None:
    """Record the runs that need a failed stage as failed. Their jobs never start, so cannot do that."""
    lost = StudyState(study, queue={}).lost
    for job in (job for job in jobs if job.name in lost and lost[job.name].status == "failed"):
        if (state := read_state(job.folder)).status in ("missing", *ABORTED):
            job.folder.mkdir(parents=True, exist_ok=True)
            result = state.result or new_result(job.folder, read_only(job.config))
            replace(result, status="failed", cause=lost[job.name].cause, log="").save()


def last_words(log: Path) -> str:
    """What a job's log says of its failure, as a clause."""
    with suppress(OSError):
        for line in reversed(log.read_text(errors="replace").splitlines()):
            # That a task has exited is the last line of every failure, and no cause.
            if (line := line.strip()) and not re.match(r"srun: .*(Exited|Terminating)|submitit ", line):
                return f" ({line[:300]})"
    return ""
