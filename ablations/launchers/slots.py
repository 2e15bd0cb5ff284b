"""`parallel`: how many runs this machine trains at once, and what each one gets."""

import os
import resource
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import loky
import psutil
import pynvml
import torch

from ablations.runs.run import Run

HEADROOM = 1.25  # testing may need more memory than the checks did
CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Slot:
    threads: int
    card: str | None = None  # as CUDA_VISIBLE_DEVICES names it
    cores: tuple[int, ...] = ()  # with a card, those of its data loader


def make_slots(parallel: int | str, runs: Collection[Run]) -> list[Slot]:
    """Threads change a run's rounding, so they depend on neither free memory nor what is left to do."""
    cores, stated = loky.cpu_count(), "OMP_NUM_THREADS" in os.environ
    cards = visible_cards() if any(run.hardware.accelerator == "gpu" for run in runs) else []
    usual = len(cards) or max(cores // (torch.get_num_threads() if stated else 1), 1)
    count = min(parallel if isinstance(parallel, int) else usual, len(runs))
    threads = torch.get_num_threads() if stated or count == 1 else max(cores // count, 1)
    if parallel == "auto":
        count = max(min(count, int(free_memory() / (HEADROOM * peak_memory_so_far()))), 1)
    if not cards:
        return [Slot(threads)] * count
    own = sorted(os.sched_getaffinity(0))
    return [Slot(threads, cards[index % len(cards)], tuple(own[index::count])) for index in range(count)]


def visible_cards() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = named.split(",")[:count] if named else [str(index) for index in range(count)]
    return cards[1:] if count > 1 and holds_first_card_alone() else cards


def holds_first_card_alone() -> bool:
    """Whether the checks have left this process on a GPU that admits no second one."""
    if not torch.cuda.is_initialized():
        return False
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        return pynvml.nvmlDeviceGetComputeMode(card) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return False


def peak_memory_so_far() -> int:
    """This process has read the data and taken steps with each arm, as a run will."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_memory() -> int:
    """A container or a SLURM allocation may allow less than the machine has."""
    free, membership = [psutil.virtual_memory().available], MEMBERSHIP
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, own = line.split(":", 2)  # cgroup v2 names none, and v1 has a tree for each
        tree, name = (CGROUP / "memory", "memory.limit_in_bytes") if controllers else (CGROUP, "memory.max")
        if not controllers or "memory" in controllers.split(","):
            for limit in (tree / folder / name for folder in (Path(own[1:]), *Path(own[1:]).parents)):
                if limit.exists() and (text := limit.read_text().strip()) != "max":
                    free.append(int(text) - psutil.Process().memory_info().rss)
    return min(free)


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if threads != before:  # setting it changes how MKL picks its threads
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads != before:
            torch.set_num_threads(before)
