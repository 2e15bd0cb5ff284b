"""What was launched for a study: its shared stages, its SLURM jobs, and what has become of each."""

import hashlib
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ablations.config.keys import read_only
from ablations.console import say
from ablations.errors import InputError
from ablations.launchers.job import Job
from ablations.runs.unfinished import new_result
from ablations.store.migrations import earlier_shared_folder
from ablations.store.records import read_record, write_record
from ablations.store.state import RunState, read_state
from ablations.store.study import Study

Queue = dict[str, str]  # job id -> its state, such as "running" or "pending (Priority)"


@dataclass(frozen=True)
class QueuedJob:
    id: str
    log: Path  # rank 0's, which also holds SLURM's own messages
    state: str  # in the queue; empty once it has left, or where there is no queue to ask


@dataclass(frozen=True)
class SharedStage:
    """A stage at one learning rate that several runs need, and that a job of its own trains."""

    folder_name: str  # in the study's `shared` folder; it holds the job's state, as a run's folder does
    title: str
    stage: str
    lr: float
    needs: list[str]  # the shared stages before it
    runs: list[str]


States = dict[str, tuple[RunState, QueuedJob | None]]  # by the name of the folder


def slurm_folder(study: Study) -> Path:
    return study.folder / "slurm"


def shared_folder(study: Study) -> Path:
    return earlier_shared_folder(study.folder) or study.folder / "shared"


def job_name(study: Study) -> str:
    kind = study.folder.name.rpartition("-")[0]
    return f"{kind}-{hashlib.sha256(bytes(study.folder.resolve())).hexdigest()[:8]}"


def read_queue(study: Study) -> Queue | None:
    """None if SLURM does not answer."""
    if not slurm_folder(study).exists():
        return {}
    query = ["squeue", "--noheader", "--all", "--array", f"--name={job_name(study)}", "--format=%i %T %r"]
    # A user's SQUEUE_PARTITION would hide our jobs, and SQUEUE_STATES=all would keep those that have ended.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=20, env=environment
        )
    except (OSError, subprocess.SubprocessError):
        return None
    rows = [line.split(maxsplit=2) for line in answer.stdout.splitlines()]
    return {
        job: state.lower() + (f" ({reason})" if state == "PENDING" and reason != "None" else "")
        for job, state, reason in rows
    }


def read_job_ids(study: Study) -> dict[str, str]:
    """The latest job of each run and shared stage. It only adds detail, so a damaged file is no error."""
    with suppress(InputError):
        return read_record(slurm_folder(study) / "jobs.json", dict[str, dict[str, str]]).get("jobs", {})
    return {}


def add_job_ids(study: Study, ids: dict[str, str]) -> None:
    write_record(slurm_folder(study) / "jobs.json", {"jobs": read_job_ids(study) | ids})


def read_shared_stages(study: Study) -> list[SharedStage]:
    """Those of the latest wave. Like the jobs' ids, they only add detail."""
    with suppress(InputError):
        return read_record(shared_folder(study) / "shared.json", dict[str, list[SharedStage]]).get(
            "stages", []
        )
    return []


def write_shared_stages(study: Study, jobs: list[Job]) -> None:
    needed, stages = {name for job in jobs for name in job.needs}, []
    for job in jobs:
        if job.until and job.name in needed:
            runs = [other.name for other in jobs if job.name in other.needs and other.name not in needed]
            stages.append(SharedStage(job.name, job.title, *job.until, list(job.needs), runs))
    if stages:
        say(f"Shared stages get jobs of their own ({len(stages)}), which their runs wait for.")
        shared_folder(study).mkdir(exist_ok=True)
    if shared_folder(study).exists():
        write_record(shared_folder(study) / "shared.json", {"stages": stages})


def run_states(study: Study, queue: Queue | None) -> States:
    """Of each run and pilot, given what has become of its job and of the stages that it needs."""
    folders = {run.folder_name: study.folder_of(run) for run in study.runs + study.pilots()}
    found = job_states(study, queue, folders, "run")
    for name, loss in lost_runs(study, queue).items():
        if name in found and (state := found[name][0]).status == "interrupted" and not state.result:
            found[name] = replace(state, status=loss.status, cause=loss.cause), found[name][1]
    return found


def stage_states(study: Study, queue: Queue | None) -> States:
    folders = {
        each.folder_name: shared_folder(study) / each.folder_name for each in read_shared_stages(study)
    }
    return job_states(study, queue, folders, "stage")


def lost_runs(study: Study, queue: Queue | None) -> dict[str, RunState]:
    """For each run that needs a stage whose job came to nothing, the state of the first such stage."""
    states = stage_states(study, queue)
    lost: dict[str, RunState] = {}
    for stage in reversed(read_shared_stages(study)):
        state, _ = states[stage.folder_name]
        if state.status in ("failed", "interrupted"):
            outcome = "failed" if state.status == "failed" else "was stopped"
            cause = f"It needs {stage.title}, which {outcome}: {state.cause}"
            lost |= dict.fromkeys(stage.runs, replace(state, cause=cause))
    return lost


def fail_lost_runs(study: Study, jobs: list[Job]) -> None:
    """Their jobs never started, so nothing else tells the report why."""
    lost = lost_runs(study, queue={})
    for job in jobs:
        loss, state = lost.get(job.name), read_state(job.folder)
        if loss and loss.status == "failed" and state.status in ("missing", "interrupted", "failed"):
            job.folder.mkdir(parents=True, exist_ok=True)
            result = state.result or new_result(job.folder, read_only(job.config))
            replace(result, status="failed", cause=loss.cause, log="").save()


def job_states(study: Study, queue: Queue | None, folders: dict[str, Path], kind: str) -> States:
    ids, found = read_job_ids(study), {}
    for name, folder in folders.items():
        state, job = read_state(folder), None
        if number := ids.get(name):
            log = slurm_folder(study) / number / f"{number}_0_log.out"
            job = QueuedJob(number, log, (queue or {}).get(number, ""))
            if job.state.startswith("pending") and state.status in ("missing", "interrupted", "failed"):
                state = replace(state, status="queued")
            elif job.state and state.status in ("missing", "interrupted"):
                state = replace(state, status="waiting")  # the job is starting up, or about to be requeued
            elif state.status == "missing" and queue is not None:
                cause = f"its job ended before the {kind} began; the same command submits it again"
                state = replace(state, status="interrupted", cause=cause)
        found[name] = state, job
    return found
