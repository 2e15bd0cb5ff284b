"""What was launched for a study: its shared stages, its SLURM jobs, and what has become of each."""

import hashlib
import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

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


@dataclass(frozen=True)
class Submissions:
    """`jobs.json`: what SLURM was given for a study."""

    jobs: dict[str, str] = field(default_factory=dict)  # the latest id of each run and shared stage
    owners: dict[str, str] = field(default_factory=dict)  # an id -> the other study that submitted it
    cluster: str = ""
    launch: str = ""  # the id of the latest command
    follow_up: str = ""  # the job that goes on with the study once the command has gone
    stall: str = ""  # why none can


States = dict[str, tuple[RunState, QueuedJob | None]]  # by the name of the folder


def slurm_folder(study: Study) -> Path:
    return study.folder / "slurm"


def shared_folder(study: Study) -> Path:
    return earlier_shared_folder(study.folder) or study.folder / "shared"


def job_name(study: Path) -> str:
    kind = re.sub(r"-[0-9a-f]{8}$", "", study.name)
    return f"{kind}-{hashlib.sha256(bytes(study.resolve())).hexdigest()[:8]}"


def cluster_option(study: Path) -> list[str]:
    return [f"--clusters={cluster}"] if (cluster := read_submissions(study).cluster) else []


def read_queue(study: Study) -> Queue | None:
    """The study's jobs, and those that it shares with others. None if SLURM does not answer."""
    if not slurm_folder(study).exists():
        return {}
    owners, queue = read_submissions(study.folder).owners, {}
    # A user's SQUEUE_PARTITION would hide our jobs, and SQUEUE_STATES=all would keep those that have ended.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SLURM_CLUSTERS"))}
    for folder in (study.folder, *map(study.folder.with_name, set(owners.values()))):
        query = ["squeue", *cluster_option(folder), "--noheader", "--all", "--array", "--format=%i %T %r"]
        try:
            answer = subprocess.check_output(
                [*query, f"--name={job_name(folder)}"], stderr=subprocess.DEVNULL, timeout=20, env=environment
            )
        except (OSError, subprocess.SubprocessError):
            return None
        for job, state, reason in re.findall(r"^(\d\S*) (\S+) (.*)", answer.decode(), re.MULTILINE):
            if folder == study.folder or job in owners:
                queue[job] = state.lower() + (
                    f" ({reason})" if state == "PENDING" and reason != "None" else ""
                )
    return queue


def is_alive(job: str, queue: Queue) -> bool:
    """A job that has ended or been cancelled stays in the queue for a while, as completing."""
    return job in queue and queue[job] != "completing"


def read_submissions(study: Path) -> Submissions:
    """A run's lock guards its folder whatever is submitted, so a damaged file is no error."""
    with suppress(InputError):
        return read_record(study / "slurm/jobs.json", Submissions)
    return Submissions()


def amend_submissions(study: Path, **changes: Any) -> None:
    """Change the record. Its dicts keep their other entries."""
    record = read_submissions(study)
    added = {key: getattr(record, key) | changes[key] for key in changes.keys() & {"jobs", "owners"}}
    write_record(study / "slurm/jobs.json", replace(record, **changes | added))


def studies_with(out: Path, names: set[str]) -> list[Path]:
    """The studies that have had a job for any of these runs or stages."""
    folders = (path.parents[1] for path in sorted(out.glob("studies/*/slurm/jobs.json")))
    return [folder for folder in folders if names & read_submissions(folder).jobs.keys()]


def queued_jobs(study: Study, names: set[str], ask: Callable[[Study], Queue]) -> dict[str, tuple[str, str]]:
    """Those of these runs and stages that any study has in the queue -> the job's id, and that study."""
    found, cluster = {}, read_submissions(study.folder).cluster
    for folder in studies_with(study.out, names):
        if (record := read_submissions(folder)).cluster == cluster:
            queue = ask(replace(study, folder=folder))
            for name in names & record.jobs.keys():
                if is_alive(number := record.jobs[name], queue):
                    found[name] = number, record.owners.get(number, folder.name)
    return found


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
    record, folders = read_submissions(study.folder), {}
    for name in (each.folder_name for each in read_shared_stages(study)):
        owner = record.owners.get(record.jobs.get(name, ""), study.folder.name)
        folders[name] = shared_folder(replace(study, folder=study.folder.with_name(owner))) / name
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


def has_ended(study: Study, queue: Queue | None) -> bool:
    """Whether no job of the study has work left. Those that need a failed stage leave the queue soon."""
    lost, states = lost_runs(study, queue), run_states(study, queue).items()
    busy = ("missing", "queued", "waiting", "running")
    return not any(job and state.status in busy and name not in lost for name, (state, job) in states)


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
    record, found = read_submissions(study.folder), {}
    for name, folder in folders.items():
        state, job = read_state(folder), None
        if number := record.jobs.get(name):
            log = job_log(study.folder.with_name(record.owners.get(number, study.folder.name)), number)
            job = QueuedJob(number, log, (queue or {}).get(number, ""))
            if job.state.startswith("pending") and state.status in ("missing", "interrupted", "failed"):
                state = replace(state, status="queued")
            elif job.state and state.status in ("missing", "interrupted"):
                state = replace(state, status="waiting")  # the job is starting up, or about to be requeued
            elif state.status == "missing" and queue is not None:
                cause = f"its job ended before the {kind} began{last_words(log)}"
                cause += "; the same command submits it again"
                state = replace(state, status="interrupted", cause=cause)
        found[name] = state, job
    return found


def job_log(study: Path, number: str) -> Path:
    return study / "slurm" / number / f"{number}_0_log.out"


def last_words(log: Path) -> str:
    """What a job's log says of its failure, as a clause."""
    with suppress(OSError):
        lines = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()]
        # That a task has exited is the last line of every failure, and no cause.
        causes = [line for line in lines if not re.match(r"srun: .*(Exited|Terminating)|submitit ", line)]
        return f" ({causes[-1][:300]})" if causes else ""
    return ""
