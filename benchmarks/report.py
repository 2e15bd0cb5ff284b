"""The time of `arms report` over 1,000 runs, in three shapes of study, and of `arms status`."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch

import ablations
from benchmarks.timing import Row
from tests.reports.made_up import make_study

LIMIT_SECONDS, STATUS_SECONDS = 30, 3
STATUS = "from ablations.commands.arms import main; main()"
LOGGED_STEPS = 300  # in each of two stages
SHAPES = [(1, 4, 250), (1, 200, 5), (20, 10, 5)]  # groups, arms, seeds
# A process of its own, so that the time includes the imports.
REPORT = """
import pathlib, sys
from ablations.reports import write_report
from ablations.store.study import find_study
write_report(find_study(pathlib.Path(sys.argv[1])))
"""


def time_report(groups: int, arms: int, seeds: int) -> Row:
    scores = np.random.default_rng(0).normal(0.4, 0.02, (arms, seeds)).tolist()
    with TemporaryDirectory() as out:
        study = make_study(
            Path(out),
            {f"arm {index}": values for index, values in enumerate(scores)},
            groups=[f"data={index}" for index in range(groups)],
            steps=LOGGED_STEPS,
        )
        start = perf_counter()
        subprocess.run([sys.executable, "-c", REPORT, out], check=True, stdout=subprocess.DEVNULL)
        seconds = perf_counter() - start
        megabytes = (study.folder / "report.html").stat().st_size / 1e6
    detail = f"groups x arms x seeds: {groups} x {arms} x {seeds}; a page of {megabytes:.1f} MB"
    work = f"Report over {len(study.runs):,} runs"
    return Row(work, "", seconds, LIMIT_SECONDS, unit="s", at_most=True, detail=detail)


def time_status() -> Row:
    """With the records of real runs, which are larger than made-up ones."""
    with TemporaryDirectory() as out:
        study = make_study(Path(out), {f"arm {index}": [0.4] * 5 for index in range(200)})
        real = ablations.train("debug=smoke", "wandb.mode=disabled", f"out={out}/real")
        for run in study.runs:
            replace(real, folder=study.folder_of(run), seed=run.seed).save()
            shutil.copy(real.folder / "progress.json", study.folder_of(run))
        start = perf_counter()
        subprocess.run([sys.executable, "-c", STATUS, "status", out], check=True, stdout=subprocess.DEVNULL)
        seconds = perf_counter() - start
    return Row(f"Status of {len(study.runs):,} runs", "", seconds, STATUS_SECONDS, unit="s", at_most=True)


def measure(device: torch.device) -> list[Row]:
    return [*(time_report(*shape) for shape in SHAPES), time_status()]
