"""A study's SLURM jobs: the record of what was submitted, what `squeue` says of it, and `scancel`."""

import hashlib
import os
import re
import shlex
import subprocess
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ablations.console import console, say
from ablations.errors import InputError
from ablations.store.records import read_record, write_record

Queue = dict[str, str]  # job id -> its state, such as "running" or "pending (Priority)"

MAX_PAUSE = 30
NEVER = "it will never start. Cancel it, and"
# A pattern in SLURM's reason for a pending job -> what it means. The first that fits is taken.
REASONS = {
    "Priority": "other jobs go first",
    "Resources": "no node has enough free cores, memory or GPUs yet",
    "DependencyNeverSatisfied": "it will never start, since a job that it needs has failed",
    "Dependency": "it waits for earlier jobs",
    "JobArrayTaskLimit": "hydra.launcher.array_parallelism holds it back",
    "JobHeld": "it is held until `scontrol release`",
    "BeginTime": "its start time has not come, as just after a requeue",
    "ReqNodeNotAvail": "its nodes are down or reserved. Before maintenance, a lower timeout_min may fit",
    "PartitionDown": "its partition is down",
    "PartitionTimeLimit|MaxWallDuration": f"{NEVER} lower hydra.launcher.timeout_min",
    "PartitionNodeLimit|PartitionConfig|BadConstraints|PerJob|PerNode|QOSMin": (
        f"{NEVER} change the nodes, GPUs, cores or memory of hydra.launcher"
    ),
    "Invalid|NotAllowed": f"{NEVER} change hydra.launcher's account, qos or partition",
    "Assoc|QOS": "your other jobs, or your group's, fill a limit",
}


@dataclass(frozen=True)
class Submissions:
    """`jobs.json`: what SLURM was given for a study."""

    jobs: dict[str, str] = field(default_factory=dict)  # the latest id of each run and shared stage
    owners: dict[str, str] = field(default_factory=dict)  # an id -> the other study that submitted it
    cluster: str = ""
    launch: str = ""  # the id of the latest command
    follow_up: str = ""  # the job that goes on with the study once the command has gone
    stall: str = ""  # why none can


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


def studies_with(out: Path, names: set[str]) -> dict[Path, Submissions]:
    """The studies that have had a job for any of these runs or stages."""
    folders = (path.parents[1] for path in sorted(out.glob("studies/*/slurm/jobs.json")))
    return {study: record for study in folders if names & (record := read_submissions(study)).jobs.keys()}


def job_name(study: Path) -> str:
    kind = re.sub(r"-[0-9a-f]{8}$", "", study.name)
    return f"{kind}-{hashlib.sha256(bytes(study.resolve())).hexdigest()[:8]}"


def job_log(study: Path, number: str) -> Path:
    """The log of rank 0, which also holds SLURM's own messages."""
    return study / "slurm" / number / f"{number}_0_log.out"


def slurm_command(program: str, study: Path, job: str = "") -> list[str]:
    """The words of `squeue` or `scancel` for one job of the study, or for all."""
    cluster = read_submissions(study).cluster
    return [program, *[f"--clusters={cluster}"] * bool(cluster), job or f"--name={job_name(study)}"]


def cancel_command(study: Path) -> str:
    return shlex.join(slurm_command("scancel", study))


def cancel(study: Path, job: str = "") -> None:
    with suppress(OSError):
        subprocess.run(slurm_command("scancel", study, job), capture_output=True)


def read_queue(study: Path) -> Queue | None:
    """The study's jobs, and those that it shares with others. None if SLURM does not answer."""
    if not (study / "slurm").exists():
        return {}
    owners, queue = read_submissions(study).owners, {}
    # A user's SQUEUE_PARTITION would hide our jobs, and SQUEUE_STATES=all would keep those that have ended.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SLURM_CLUSTERS"))}
    for folder in (study, *map(study.with_name, set(owners.values()))):
        query = [*slurm_command("squeue", folder), "--noheader", "--all", "--array", "--format=%i %T %r"]
        try:
            answer = subprocess.check_output(query, stderr=subprocess.DEVNULL, timeout=20, env=environment)
        except (OSError, subprocess.SubprocessError):
            return None
        for job, state, reason in re.findall(r"^(\d\S*) (\S+) (.*)", answer.decode(), re.MULTILINE):
            if folder == study or job in owners:
                queue[job] = state.lower() + f" ({reason})" * (state == "PENDING" and reason != "None")
    return queue


def answered_queue(study: Path) -> Queue:
    """The study's queue, however long SLURM takes to answer. A guess could submit a job twice."""
    pause = 1
    while (queue := read_queue(study)) is None:
        if pause == 1:
            say("squeue does not answer. Still trying.")
        time.sleep(pause := min(2 * pause, MAX_PAUSE))
    return queue


def is_alive(job: str, queue: Queue) -> bool:
    """A job that has ended or been cancelled stays in the queue for a while, as completing."""
    return job in queue and queue[job] != "completing"


def explain_pending(states: list[str], indent: int = 0) -> None:
    """Print a line for each reason for which jobs in these states are pending."""
    for state, count in Counter(state for state in states if state.startswith("pending (")).items():
        meaning = next((f": {words}" for reason, words in REASONS.items() if re.search(reason, state)), "")
        line = f"{' ' * indent}{count:,} {state}{meaning}."
        console.print(line, style="red" if "never" in line else None, soft_wrap=bool(indent))
