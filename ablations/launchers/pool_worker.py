"""What runs in a process of the pool. It imports nothing slow, so that it is ready for signals at once."""

import io
import multiprocessing
import os
import signal
import threading
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from typing import NamedTuple

from ablations.launchers.job import Job
from ablations.launchers.worker import work
from ablations.training.signals import Stopped


class Ending(NamedTuple):
    output: str
    stopped_by: int = 0  # a signal's number


def prepare(study: Connection, cores: tuple[int, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the study passes it on
    threading.Thread(target=follow, args=[study], daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # loky's own cannot start a data loader's workers
    if cores:
        os.sched_setaffinity(0, cores)


def follow(study: Connection) -> None:
    """Take the signals that the study passes on. If it is killed, no run trains on behind it."""
    try:
        while True:
            os.kill(os.getpid(), study.recv())
    except (EOFError, OSError):
        os.kill(os.getpid(), signal.SIGKILL)


def work_quietly(job: Job) -> Ending:
    """What the run prints is kept, so that runs do not write into each other's lines."""
    from ablations.runs.display import StageProgress

    StageProgress.in_pool = True
    with redirect_stdout(io.StringIO()) as output:
        try:
            work(job)
        except Stopped as stop:
            return Ending(output.getvalue(), stop.number)
        except KeyboardInterrupt:
            return Ending(output.getvalue(), signal.SIGINT)
    return Ending(output.getvalue())
