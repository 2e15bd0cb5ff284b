"""What `task=own` adds to a GPT script's own step, and how long its checks take. Both in CPU time."""

import io
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time
from unittest import mock

import torch

from ablations.identity.snapshot import code_snapshot
from ablations.runs.display import StageProgress
from ablations.runs.run import Run
from ablations.runs.runner import execute
from ablations.store.result import WEIGHTS
from ablations.task import load_weights
from benchmarks.timing import Row, check_agreement, milliseconds
from tests.spectral.building import run_of

SCRIPT = (Path(__file__).parents[1] / "tests/own/scripts/gpt.py").read_text()
SIZED = """
def model(width, layers, block):
    return GPT(width, layers, max(width // 64, 2), block)

def data(split, block, samples):
    return torch.randint(VOCAB, (samples if split == "train" else samples // 10, block + 1))
"""
# Name -> its options, the steps that are timed, and whether the targets hold for it.
MODELS = {
    "10.7M parameters": ({"width": 384, "layers": 6, "block": 128}, 24, True),
    "7k parameters": ({"width": 16, "layers": 2, "block": 16}, 300, False),
}
SAMPLES, BATCH = (5_000, 50_000), 8


def own_run(options: dict[str, int], *overrides: str) -> Run:
    words = "task=own own.module=gpt trainer.accelerator=cpu trainer.validations=1 evaluation.val_samples=1"
    added = (f"+own.options.{name}={value}" for name, value in options.items())
    return run_of(*words.split(), "evaluation.test_samples=1", f"fit.batch_size={BATCH}", *added, *overrides)


def script_steps(run: Run, model: torch.nn.Module) -> Iterator[None]:
    """The script's loop, on batches that are already made."""
    script, recipe, batches = sys.modules["gpt"], run.stages[0].recipe, run.task.batches("fit")
    rows = [batches.first(step)["batch"] for step in range(recipe.steps)]
    return script.train(model, rows, recipe.lr)


def step_seconds(run: Run) -> dict[str, float]:
    """A real run, which after each of its steps waits for the script to take one."""
    twin, update, moments = run.task.module("fit").network, StageProgress.update, []
    steps = script_steps(run, twin)

    def take_turn(progress: StageProgress, step: int, points: list) -> None:
        update(progress, step, points)
        moments.append(process_time())
        next(steps, None)
        moments.append(process_time())

    with mock.patch.object(StageProgress, "update", take_turn), redirect_stdout(io.StringIO()):
        execute(run, tags={})
    trained, expected = load_weights(run.folder / WEIGHTS), twin.state_dict()
    check_agreement(
        *([torch.cat([w[name].flatten() for name in trained])] for w in (trained, expected)), 1e-3
    )
    spans = [end - start for start, end in pairwise(moments[1:-4])]  # without the warm-up and the saving
    return {"task=own": median(spans[::2]), "script": median(spans[1::2])}


def check_seconds(options: dict[str, int]) -> tuple[dict[str, float], str]:
    """The seconds of one arm's checks, and what Causality says."""
    moments = [process_time()]
    run = own_run(options)
    moments.append(process_time())
    checks = run.arm_checks()
    moments.append(process_time())
    checks += run.task.checks(run.task.module("fit"))
    moments.append(process_time())
    if troubles := [check for check in checks if check.outcome != "passed"]:
        raise RuntimeError(f"A check did not pass: {troubles[0]}")
    seconds = (end - start for start, end in pairwise(moments))
    return dict(zip(("loading", "model", "Leakage"), seconds, strict=True)), checks[-2].detail


def measure(device: torch.device) -> list[Row]:
    rows = []
    with TemporaryDirectory() as folder, chdir(folder), code_snapshot():
        Path("gpt.py").write_text(SCRIPT + SIZED)
        for name, (options, steps, targeted) in MODELS.items():
            medians = step_seconds(own_run(options | {"samples": SAMPLES[0]}, f"fit.steps={steps}"))
            ratio, target = medians["task=own"] / medians["script"], 1.05 if targeted else None
            work = f"A step at {name}, batch {BATCH}"
            rows.append(Row(work, "its script", ratio, target, "times the time", True, milliseconds(medians)))
            for samples in SAMPLES:
                seconds, causality = check_seconds(options | {"samples": samples + 1})  # nothing is cached
                work, detail = f"Its checks, on {samples:,} samples", f"{milliseconds(seconds)}; {causality}"
                target = 10 if targeted and samples == SAMPLES[0] else None
                rows.append(Row(work, "", sum(seconds.values()), target, "s", True, detail))
    return rows
