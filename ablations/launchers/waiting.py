"""Wait for a study's SLURM jobs, say why they are pending, and cancel them."""

import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from ablations.console import say
from ablations.launchers.queue import (
    Queue,
    cluster_option,
    job_name,
    read_queue,
    read_submissions,
    run_states,
    stage_states,
)
from ablations.store.state import tally
from ablations.store.study import Study
from ablations.training.signals import Interruption, Stopped

LONGEST_PAUSE = 30
# A part of SLURM's reason for a pending job -> what it means. The first that fits is taken.
REASONS = {
    "Priority": "other jobs go first",
    "Resources": "it is next, once enough is free",
    "DependencyNeverSatisfied": "it will never start, since a job that it needs has failed",
    "Dependency": "it waits for earlier jobs",
    "JobArrayTaskLimit": "hydra.launcher.array_parallelism holds it back",
    "JobHeld": "it is held until `scontrol release`",
    "BeginTime": "its start time has not come, as just after a requeue",
    "ReqNodeNotAvail": "its nodes are down or reserved. Before maintenance, a lower timeout_min may fit",
    "PartitionDown": "its partition is down",
    **dict.fromkeys(
        ["PartitionTimeLimit", "MaxWallDuration"],
        "it will never start. Cancel it, and lower hydra.launcher.timeout_min",
    ),
    **dict.fromkeys(
        ["PartitionNodeLimit", "PartitionConfig", "BadConstraints", "PerJob", "PerNode", "QOSMin"],
        "it will never start. Cancel it, and change the nodes, GPUs, cores or memory of hydra.launcher",
    ),
    **dict.fromkeys(
        ["Invalid", "NotAllowed"],
        "it will never start. Cancel it, and change hydra.launcher's account, qos or partition",
    ),
    **dict.fromkeys(["Assoc", "QOS"], "your other jobs, or your group's, fill a limit"),
}


def pending_reasons(queue: Queue) -> list[str]:
    """A line for each reason for which jobs are pending."""
    lines = []
    for state, count in Counter(state for state in queue.values() if state.startswith("pending (")).items():
        meaning = next((f": {words}" for reason, words in REASONS.items() if reason in state), "")
        lines.append(f"{count:,} {state}{meaning}.")
    return lines


def answered_queue(study: Study) -> Queue:
    """The study's queue, however long SLURM takes to answer. A guess could submit a job twice."""
    pause = 1
    while (queue := read_queue(study)) is None:
        if pause == 1:
            say("squeue does not answer. Still trying.")
        time.sleep(pause := min(2 * pause, LONGEST_PAUSE))
    return queue


def follow(study: Study, ids: Collection[str], patient: bool) -> None:
    """Wait until these jobs have left the queue. A `patient` command leaves them running when stopped."""
    try:
        if patient:
            say("Waiting for them. Ctrl-C leaves the jobs running.")
        await_jobs(study, set(ids))
    except (KeyboardInterrupt, Stopped):
        if not patient:
            raise
        record = read_submissions(study.folder)
        rest = "and the last one writes the report"
        if record.follow_up:
            rest = f"and job {record.follow_up} submits the rest and writes the report"
        elif record.stall:
            rest = "but the rest of the study is not submitted yet. The same command submits it"
        say(f"\nThe jobs go on, {rest}.\nTo end the study: {cancel_command(study)}")
        sys.exit(128 + (Interruption.number or signal.SIGINT))


def await_jobs(study: Study, ids: set[str]) -> None:
    shown, explained, began = None, set[str](), time.monotonic()
    if not ids:  # a limit has kept all of them out
        time.sleep(LONGEST_PAUSE)
    while ids & (queue := answered_queue(study)).keys():
        ours = {job: state for job, state in queue.items() if job in ids}
        line = tally(own for own, job in run_states(study, queue).values() if job)
        if stages := stage_states(study, queue):
            line = f"runs: {line}; shared stages: {tally(own for own, _ in stages.values())}"
        if line != shown:
            say(f"{time.strftime('%H:%M:%S')}  {(shown := line)}")
        for reason in pending_reasons({job: state for job, state in ours.items() if state not in explained}):
            say(f"{'':10}{reason}", "red" if "never" in reason else None)
        explained.update(ours.values())
        time.sleep(min(LONGEST_PAUSE, 2 + (time.monotonic() - began) / 100))  # a long study asks less often


def scancel(study: Study, job: str = "") -> list[str]:
    """The command that cancels one job, or all of the study's."""
    return ["scancel", *cluster_option(study.folder), job or f"--name={job_name(study.folder)}"]


def cancel_command(study: Study) -> str:
    return shlex.join(scancel(study))


def cancel(study: Study, job: str = "") -> None:
    with suppress(OSError):
        subprocess.run(scancel(study, job), capture_output=True)
