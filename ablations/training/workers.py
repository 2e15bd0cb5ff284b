"""How many workers a loader gets, and how one behaves when its job is stopped or its trainer is killed."""

import os
import signal
import sys
import threading
from types import TracebackType

from omegaconf import DictConfig

from ablations.training.signals import STOP_SIGNALS

MAX_WORKERS = 16  # each holds two batches in shared memory


def count_workers(trainer: DictConfig, on_gpu: bool, requests: int) -> int:
    """The loader's workers. `auto` takes all of a rank's cores but one for a GPU, and none on a CPU."""
    if trainer.workers != "auto":
        return trainer.workers
    if not on_gpu:
        return 0
    allowed = len(os.sched_getaffinity(0))  # a worker of the pool has only a part of its job's
    cores = min(int(os.environ.get("SLURM_CPUS_PER_TASK") or allowed // trainer.devices), allowed)
    return max(min(cores - 1, MAX_WORKERS, requests - 1), 0)


def prepare_worker(worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # it gets the job's signals too, and must live until the save
    sys.excepthook = report_unless_hung_up  # in a worker, only the thread that hands tensors over calls it
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=obey_trainer, daemon=True).start()


def obey_trainer() -> None:
    """End this loader worker when its trainer terminates it.

    A failed trainer would otherwise wait for ever.
    """
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


def report_unless_hung_up(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Print a worker's exception, unless a killed trainer hung up: that would read as the cause."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, traceback)
