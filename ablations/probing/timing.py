"""The time of one attention call, dense and sparse."""

import time
from collections.abc import Callable, Sequence
from math import inf

import torch

FEWEST_ROUNDS, MOST_ROUNDS = 4, 24
SECONDS_EACH = 0.5  # after the fewest rounds, a work gets about this long


def clock_for(device: torch.device) -> Callable[[], float]:
    """The clock to time with.

    On one CPU thread it is the thread's own, which other processes do not advance.
    """
    return time.thread_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter


def least_seconds(works: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Each work's best time. They take turns, so that a change in the machine's load hits all alike."""
    clock, synchronise = clock_for(device), torch.get_device_module(device).synchronize
    best, deadline = [inf] * len(works), clock() + SECONDS_EACH * len(works)
    for done in range(MOST_ROUNDS):
        if done >= FEWEST_ROUNDS and clock() > deadline:
            break
        for index, work in enumerate(works):
            synchronise(device)
            start = clock()
            work()
            synchronise(device)
            best[index] = min(best[index], clock() - start)
    return [max(seconds, 1e-9) for seconds in best]
