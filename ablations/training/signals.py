"""Stop at the end of a step, when SLURM or the user asks for it."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from subprocess import SubprocessError
from types import FrameType
from typing import Any, TypeVar

from ablations.errors import InputError

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGUSR2, signal.SIGTERM)
JOB_MARK = "ATTN_ARMS_JOB"  # a variable that our own SLURM jobs set to their id


class Stopped(BaseException):
    """All ranks have agreed to stop, and have saved their work."""

    def __init__(self, number: int) -> None:
        self.number = number


class StopFlag:
    def __init__(self) -> None:
        self.number = 0  # of the signal that came, if any

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self.set)

    def set(self, number: int, frame: FrameType | None) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.number = number

    def wait_for(self, call: Callable[[], T], patience: float) -> T:
        """Make a call that may block. After a signal it gets `patience` seconds, and is then left behind."""
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()  # an executor's thread would hold up the exit
        while not (self.number or outcome.done()):
            wait([outcome], timeout=0.1)
        if not wait([outcome], timeout=patience).done:
            raise TimeoutError("no answer, and the run has been told to stop")
        return outcome.result()


class Interruption:
    """The signal that a command has had, if any."""

    number = 0

    @classmethod
    def handle(cls, number: int, frame: FrameType | None) -> None:
        cls.number = number
        cls.raise_again()

    @classmethod
    def raise_again(cls) -> None:
        """Raise `Stopped` for a signal that was lost.

        Python discards an exception in a finaliser, and a library may too.
        """
        if cls.number:
            raise Stopped(cls.number)


@contextmanager
def interruptible() -> Iterator[None]:
    """Let a signal raise `Stopped` at once, for a block in which nothing needs saving."""
    heard = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, Interruption.handle) for number in heard}
    try:
        yield
        Interruption.raise_again()
    except Exception:
        Interruption.raise_again()  # a library has turned it into an error of its own
        raise
    finally:
        Interruption.number = 0
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def stop_flag() -> Iterator[StopFlag]:
    """Let signals only set a flag, for a block. A `Stopped` that leaves it ends or requeues the process."""
    Interruption.raise_again()
    flag = StopFlag()
    earlier = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    flag.listen()
    try:
        try:
            yield flag
        except SystemExit as error:
            if flag.number:
                raise Stopped(flag.number) from error  # Lightning's answer to a signal that it saw
            # It would end a whole sweep, and perhaps with status 0.
            raise RuntimeError(f"the run called sys.exit({error.code!r})") from error
        except Exception as error:
            if flag.number and not in_slurm_job():
                raise Stopped(flag.number) from error  # a study goes on after a mere failure
            raise
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
    except Stopped as stop:
        if stop.number != signal.SIGINT and in_slurm_job():
            await_requeue(stop.number)
        raise
    if flag.number and not in_slurm_job():
        raise Stopped(flag.number)  # too late for this run, but a sweep must not start the next


def await_requeue(number: int) -> None:
    """Wait for SLURM to requeue this job, and never return.

    Submitit's handlers are back, and ignore SIGTERM.
    """
    if number == signal.SIGUSR2:
        try:
            signal.raise_signal(number)  # on rank 0, submitit requeues the job and exits
        except (OSError, SubprocessError, RuntimeError) as error:
            raise InputError(
                f"The job saved its step at its time limit, but could not requeue itself: {error}\n"
                "The same command resumes it. A higher hydra.launcher.timeout_min needs fewer requeues."
            ) from error
    threading.Event().wait()  # SLURM requeues a job that it kills, but not one that exits in its grace time


def in_slurm_job() -> bool:
    """Whether this is a job that we submitted, as opposed to a study inside someone's allocation."""
    return os.environ.get(JOB_MARK, "none") == os.environ.get("SLURM_JOB_ID")


def process_rank(trainer: Any) -> int:
    """This process's rank, before the ranks have met.

    One `srun` may start several runs of one device each.
    """
    if trainer.nodes * trainer.devices == 1:
        return 0
    return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_PROCID") or 0)
