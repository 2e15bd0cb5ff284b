"""What it costs to verify reuse: the manifests of a study, and repeating one that has finished."""

import io
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any
from unittest import mock

import torch

import ablations
from ablations.identity.snapshot import code_snapshot
from ablations.runs.revisions import announce_stale, revisions
from ablations.studies import checks, waves
from ablations.studies.planning import make_plan
from ablations.task import forget_files
from ablations.training.hardware import Hardware
from benchmarks.timing import Row
from tests.commands import grid_of

TOKENS = """
import torch
def model(dim=64):
    return torch.nn.Sequential(torch.nn.Embedding(256, dim), torch.nn.Linear(dim, 256))
def data(split, samples):
    return torch.randint(256, (samples if split == "train" else samples // 10, 129))
def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:], reduction="none")
"""


def verifying_seconds(*overrides: str) -> float:
    with code_snapshot():
        forget_files()
        _, runs = make_plan(grid_of("runs", *overrides), lambda trainer: Hardware("cpu", "fp32", 1, 1))
        began = process_time()
        announce_stale([each.run for each in runs])
        for each in runs:
            revisions(each.run)
        return process_time() - began


@contextmanager
def timing(owner: object, name: str, seconds: list[float]) -> Iterator[None]:
    function = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        began, result = process_time(), function(*arguments)
        seconds.append(process_time() - began)
        return result

    with mock.patch.object(owner, name, timed):
        yield


def repeating() -> Row:
    """With 24 steps, so that the study finishes soon. A repeat trains nothing, and times as many steps."""
    words, added = ("sweep=infill", "finetune.steps=24", "parallel=1", "wandb.mode=disabled"), list[float]()
    ablations.study(*words)
    began = process_time()
    with timing(checks, "announce_stale", added), timing(waves, "time_arms", added):
        ablations.study(*words)
    total = process_time() - began
    detail = f"{total:.1f} s, with {added[0]:.1f} s of manifests and {added[1]:.1f} s of timing the arms"
    ratio = total / (total - sum(added))
    return Row("Repeating sweep=infill", "without both", ratio, 1.5, "times the time", True, detail)


def manifest_rows() -> list[Row]:
    Path("tokens.py").write_text(TOKENS)
    own = "task=own", "own.module=tokens", "+own.options.dim=32,64"
    studies = {
        "sweep=infill, 5 seeds": ["sweep=infill"],
        "sweep=infill, 50 seeds": ["sweep=infill", "seed=range(50)"],
        "sweep=abc_h100": ["sweep=abc_h100"],
        "task=own, 2 arms, 6,000 samples": [*own, "+own.options.samples=6000"],
        "task=own, 2 arms, 60,000 samples": [*own, "+own.options.samples=60000"],
    }
    return [
        Row(f"Manifests of {name}", "", verifying_seconds(*words), None, "s")
        for name, words in studies.items()
    ]


def measure(device: torch.device) -> list[Row]:
    """CPU times, since manifests are measured on a CPU."""
    with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(io.StringIO()):
        return [*manifest_rows(), repeating()]
