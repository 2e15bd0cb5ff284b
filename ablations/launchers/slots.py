"""`parallel`: how many runs this machine trains at once, and what each one gets."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import loky
import psutil
import pynvml
import torch

from ablations.runs.accumulation import USABLE, gpu_bytes
from ablations.runs.run import Run

HEADROOM = 1.25  # testing may need more memory than the checks did
CONTEXT_BYTES = 1e9  # of a GPU, for each process besides its tensors
CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Slot:
    threads: int
    gpu: str | None = None  # as CUDA_VISIBLE_DEVICES names it
    cores: tuple[int, ...] = ()  # with a GPU, those of its data loader
    runs_per_gpu: int = 1


def make_slots(runs: list[Run], parallel: int | str | None = None) -> list[Slot]:
    """Threads change a run's rounding, so they depend on neither free memory nor what is left to do."""
    parallel = parallel or runs[0].config.parallel
    cores, stated = loky.cpu_count(), "OMP_NUM_THREADS" in os.environ
    gpus = visible_gpus() if any(run.hardware.accelerator == "gpu" for run in runs) else []
    usual = len(gpus) or max(cores // (torch.get_num_threads() if stated else 1), 1)
    count = min(parallel if isinstance(parallel, int) else usual, len(runs))
    threads = torch.get_num_threads() if stated or count == 1 else max(cores // count, 1)
    in_memory = int(free_memory() / (HEADROOM * peak_memory_so_far()))
    if parallel == "auto":
        count = max(min(count, in_memory), 1)
    elif count > len(gpus) > 0:
        needed = HEADROOM * torch.cuda.max_memory_reserved(0) + CONTEXT_BYTES  # by the checks' steps
        on_each = 1 if holds_first_gpu_alone() else USABLE * gpu_bytes(runs[0], trains_here=True) // needed
        count = max(min(count, cores, in_memory, len(gpus) * int(on_each)), len(gpus))
    if not gpus:
        return [Slot(threads)] * count
    allowed, sharing = sorted(os.sched_getaffinity(0)), math.ceil(count / len(gpus))
    return [Slot(threads, gpus[i % len(gpus)], tuple(allowed[i::count]), sharing) for i in range(count)]


def visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = named.split(",")[:count] if named else [str(index) for index in range(count)]
    return gpus[1:] if count > 1 and holds_first_gpu_alone() else gpus


def holds_first_gpu_alone() -> bool:
    """Whether the checks have left this process on a GPU that admits no second one."""
    if not torch.cuda.is_initialized():
        return False
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        return pynvml.nvmlDeviceGetComputeMode(gpu) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return False


def peak_memory_so_far() -> int:
    """This process has read the data and taken steps with each arm, as a run will."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_memory() -> int:
    """A container or a SLURM allocation may allow less than the machine has."""
    free, membership = [psutil.virtual_memory().available], MEMBERSHIP
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)  # cgroup v2 names none, and v1 has a tree for each
        tree, name = (CGROUP / "memory", "memory.limit_in_bytes") if controllers else (CGROUP, "memory.max")
        if not controllers or "memory" in controllers.split(","):
            for limit in (tree / folder / name for folder in (Path(group[1:]), *Path(group[1:]).parents)):
                if limit.exists() and (text := limit.read_text().strip()) != "max":
                    free.append(int(text) - psutil.Process().memory_info().rss)
    return min(free)


@contextmanager
def threads_of(runs: list[Run], parallel: int | str | None = None) -> Iterator[None]:
    """Give this process as many threads as each of these runs will have."""
    threads, before = make_slots(runs, parallel)[0].threads, torch.get_num_threads()
    with ExitStack() as stack:
        if threads != before:  # setting it changes how MKL picks its threads
            torch.set_num_threads(threads)
            stack.callback(torch.set_num_threads, before)
        yield
