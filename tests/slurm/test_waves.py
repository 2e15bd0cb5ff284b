"""A study whose next jobs depend on the results of earlier ones, and whose command does not stay."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from ablations.launchers.queue import read_submissions
from ablations.store.result import read_state
from ablations.store.study import find_study
from tests.own.folder import study, write
from tests.slurm.cluster import (
    HELD,
    ON_SLURM,
    TINY,
    ask,
    before_waiting,
    launch,
    queued,
    report_of,
    status_of,
)

pytestmark = pytest.mark.slurm

# So low a learning rate ties all trials, and a margin this wide decides at the first look.
TUNED = ("plan.tune=fit.lr", "fit.lr=1e-30", "fit.steps=1", "trainer.accelerator=cpu")
# The follow-up job has our resolver, and the value of a variable that it does not get.
RESOLVED = ("fit.batch_size=${product:2,4}", "wandb.project=${oc.env:LAUNCH_ONLY}")
PLAN = (*TUNED, *RESOLVED, "plan.looks=[3,4]", "plan.margin=10")
OPTIONS = {"mixer": "mean,gated", "drop": 0.3, "augment": True}


def test_a_tuned_study_with_looks_outlives_its_command_and_its_code_and_equals_a_local_one(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAUNCH_ONLY", "arms")
    write()
    here = study(*PLAN, **OPTIONS)
    assert [(row["verdict"], row["n"]) for row in here.comparisons] == [("equivalent", 3)]
    # SLURM gets one trial, and then one run that must wait for its search.
    run, trial = (
        here.results[-1],
        read_state(Path("runs", find_study(here.folder).trial_runs()[-1].folder_name)).result,
    )
    for folder in (
        here.folder,
        run.folder,
        trial.folder,
        *(f"runs/{one.stages[0].folder}" for one in (run, trial)),
    ):
        shutil.rmtree(folder)

    kept = " ".join(
        f"{name}={value}" for name, value in os.environ.items() if re.match("OMP_|PYTHONPYC", name)
    )
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    with before_waiting(lambda: sys.exit(Path("toy.py").unlink())), pytest.raises(SystemExit):
        study(*PLAN, ON_SLURM, f"hydra.launcher.setup=['export {kept}']", **OPTIONS)
    assert report_of(here.folder)["comparisons"] == here.comparisons
    there, record = read_state(run.folder).result, read_submissions(here.folder)
    assert there.provenance.slurm_job and there.metrics == run.metrics
    assert len(record.jobs) == 2 and (record.follow_up, record.stall) == ("", "")


def test_a_detached_study_grows_without_a_job_twice_and_cancelling_ends_all_of_it(tmp_path, capsys):
    detached = (*TINY, HELD, "detach=true")
    for seeds, count in ("0", 2), ("0", 2), ("0,1", 4):
        launch(tmp_path, *detached, "plan.name=fusion", "attn=mean,none", f"seed={seeds}")
        assert len(queued()) == count + 1  # and one follow-up job
    launch(tmp_path, *detached, "attn=mean,linear")  # another study, which shares a run
    assert len(queued()) == 4 + 1 + 1 + 1
    status = status_of(tmp_path / "fusion", capsys)
    assert "4 pending (JobHeldUser): it is held" in status and "submits the rest" in status
    ask(*re.search(r"scancel \S+", status)[0].split())
    assert len(queued()) == 2
