"""What the benchmarks share: fair timing, a stamp of the machine, and the table of results."""

import platform
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import distributions
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from ablations.runs.provenance import processor_name


@dataclass(frozen=True)
class Row:
    """One ratio. `figure` is None where it was not measured, `target` where this hardware has none."""

    work: str
    beside: str
    figure: float | None
    target: float | None
    unit: str = "times as fast"
    at_most: bool = False
    detail: str = ""

    @property
    def met(self) -> bool | None:
        if self.figure is None or self.target is None:
            return None
        return self.figure <= self.target if self.at_most else self.figure >= self.target


def mixed_precision(device: torch.device) -> torch.autocast:
    """As in a run: bf16 on a GPU, fp32 on a CPU."""
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def check_agreement(found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float) -> None:
    """Refuse to time two computations whose results differ, by relative error in the Frobenius norm."""
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours.detach().double(), theirs.detach().double()
        error = float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
        if not error <= tolerance:
            raise RuntimeError(f"The two sides differ by {error:.1e} (limit {tolerance:.0e}).")


def interleaved_medians(
    works: Mapping[str, Callable[[], object]], device: torch.device, *, rounds: int, warm_up: int = 1
) -> dict[str, float]:
    """Each work's median seconds. They take turns, so that a change in the machine's load hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    synchronise = torch.get_device_module(device).synchronize
    for _ in range(warm_up + rounds):
        for name, work in works.items():
            synchronise(device)
            start = perf_counter()
            work()
            synchronise(device)
            seconds[name].append(perf_counter() - start)
    return {name: median(times[warm_up:]) for name, times in seconds.items()}


def milliseconds(medians: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {seconds * 1e3:,.1f} ms" for name, seconds in medians.items())


def stamp(device: torch.device) -> str:
    """The hardware and the versions, on one line."""
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    else:
        hardware = f"{processor_name()}, {torch.get_num_threads()} threads"
    versions = [
        f"{name} {installed.version}"
        for name in ("torch", "triton", "vsa", "fastvideo-kernel")
        for installed in distributions(name=name)
    ]
    return f"{hardware}; Python {platform.python_version()}, {', '.join(versions)}"


def table(rows: Iterable[Row]) -> str:
    """The rows as a Markdown table that also reads well in a terminal."""
    lines = [("Work", "Beside", "Result", "Target", "Met", "Detail")]
    for row in rows:
        result = "not measured" if row.figure is None else f"{row.figure:.2f} {row.unit}"
        target = "" if row.target is None else f"{'at most' if row.at_most else 'at least'} {row.target:g}"
        met = {True: "yes", False: "NO", None: ""}[row.met]
        lines.append((row.work, row.beside, result, target, met, row.detail))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))} |"
        for line in (lines[0], rule, *lines[1:])
    )
