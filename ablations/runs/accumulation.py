"""Gradient accumulation: the number of micro-batches in which a step fits on the GPU."""

import math
from collections.abc import Collection

import torch
from rich import filesize

from ablations.errors import InputError
from ablations.runs.run import Run
from ablations.training.memory import MemoryEstimate, estimate_memory

H100_GB = 80
USABLE = 0.85  # of a GPU: the rest is for its context, its allocator's gaps and the estimate's error

ESTIMATES: dict[tuple, MemoryEstimate | None] = {}  # runs share stages


def estimate_of(run: Run, stage: str) -> MemoryEstimate | None:
    checkpointing = run.config.trainer.activation_checkpointing
    key = next(one.identity for one in run.stages if one.name == stage), run.hardware, checkpointing
    if key not in ESTIMATES:
        ESTIMATES[key] = estimate_memory(run.task.module(stage), run.hardware, checkpointing)
    return ESTIMATES[key]


def gpu_bytes(run: Run, trains_here: bool) -> float:
    if stated := run.config.trainer.gpu_memory_gb:
        return stated * 1e9
    return torch.cuda.get_device_properties(0).total_memory if trains_here else H100_GB * 1e9


def accumulation_options(runs: Collection[Run]) -> list[int]:
    """The numbers of micro-batches that cut every device's part of every batch evenly."""
    most = math.gcd(*(run.task.most_pieces(s) // run.hardware.ranks for run in runs for s in run.task.stages))
    return [accumulate for accumulate in range(1, most + 1) if most % accumulate == 0]


def min_accumulation(runs: Collection[Run], trains_here: bool) -> int:
    """`trainer.accumulate=auto`: one number for all these runs, since it changes which units drop out."""
    options = accumulation_options(runs)
    for run in (run for run in runs if run.hardware.accelerator == "gpu"):
        for stage in run.task.stages:
            if (estimate := estimate_of(run, stage)) is None:
                raise InputError(
                    f"The memory of {run.config.arm} cannot be estimated, since its shapes depend on its "
                    "values. Give trainer.accumulate a number."
                )
            most, capacity = options[-1], gpu_bytes(run, trains_here)
            if not (options := [count for count in options if estimate.total(count) <= USABLE * capacity]):
                raise InputError(
                    f"Even in {most} micro-batches, {stage} of {run.config.arm} needs about "
                    f"{filesize.decimal(estimate.total(most))} of {capacity / 1e9:.0f} GB.\n"
                    "Set trainer.activation_checkpointing=true, or use smaller inputs."
                )
    return options[0]
