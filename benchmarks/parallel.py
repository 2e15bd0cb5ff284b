"""A study with two runs at a time, or eight on a GPU, against one at a time on one core."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

from benchmarks.timing import Row

STUDY = "-m sweep=synthetic wandb.mode=disabled"
SETTINGS = {"cpu": "trainer.accelerator=cpu", "cuda": "trainer.accelerator=gpu trainer.deterministic=true"}
PARALLEL = {"cpu": 2, "cuda": 8}


def time_study(parallel: int, device: torch.device) -> tuple[float, dict[str, bytes]]:
    """The seconds of the whole command, and each run's weights."""
    with TemporaryDirectory() as out:
        words = f"{STUDY} {SETTINGS[device.type]} parallel={parallel}".split()
        command = [sys.executable, "train.py", *words, f"out={out}"]
        start = perf_counter()
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        seconds = perf_counter() - start
        return seconds, {
            path.parent.name: path.read_bytes() for path in Path(out).glob("*/model.safetensors")
        }


def measure(device: torch.device) -> list[Row]:
    parallel = PARALLEL[device.type]
    (serial, expected), (pooled, found) = time_study(1, device), time_study(parallel, device)
    if found != expected:
        raise AssertionError("The weights differ from those of the serial study.")
    detail = f"{pooled:.0f} s against {serial:.0f} s, with checks and report; the same weights"
    return [
        Row(
            f"A study of {len(found)} runs with parallel={parallel}",
            "parallel=1",
            serial / pooled,
            1.7,
            detail=detail,
        )
    ]
