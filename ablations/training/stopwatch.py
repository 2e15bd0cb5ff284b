"""How long the device has waited for data, and how much of the time it was at work."""

import time
from typing import Any

import torch
from pynvml import NVMLError

BUSY_WINDOW_SECONDS = 1.0  # the longest that a driver averages over


def busy_share(device: torch.device) -> float | None:
    """The fraction of the latest window in which the GPU ran a kernel. A profiler would slow the host."""
    try:
        return torch.cuda.utilization(device) / 100 if device.type == "cuda" else None
    except (NVMLError, RuntimeError):  # a MIG slice does not tell, and torch does not find it among the GPUs
        return None


class Stopwatch:
    """Times steps. On a GPU it marks the GPU's own queue, since the host may wait while the GPU works."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.started: Any = None
        self.spans: list[tuple[Any, Any]] = []

    def now(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def start(self) -> None:
        self.started = self.now()

    def stop(self) -> None:
        self.spans.append((self.started, self.now()))

    def take(self) -> float:
        """The seconds since the last call. The GPU must have caught up."""
        spans, self.spans = self.spans, []
        if self.device.type != "cuda":
            return sum(end - start for start, end in spans)
        return sum(start.elapsed_time(end) for start, end in spans) / 1000
