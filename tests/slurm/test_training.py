"""Jobs of two ranks, and jobs that are requeued in mid-stage."""

import re
import shlex
import sys
from contextlib import chdir

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from ablations.store.curves import read_curves
from ablations.store.result import read_progress
from tests.commands import ROOT, call, only_run, result_of, train_command
from tests.offline_wandb import read_runs
from tests.slurm.cluster import (
    PLANTED,
    SHARING,
    TINY,
    TWO_RANKS,
    ask,
    await_empty_queue,
    described,
    launch,
    runs_of,
    stages_of,
    until,
)
from tests.slurm.planted import PASS

pytestmark = pytest.mark.slurm

STEPS = 30
# No periodic checkpoint falls due, so only a signal can save the work.
WATCHED = ("attn=watched", "attn.attn_drop=0.1", "trainer.checkpoint_every=1000")
OFFLINE = "wandb.mode=offline"


def in_mid_stage(command, state):
    """Give SLURM the command while the job trains."""
    until(lambda: (now := read_progress(state.folder)) and now.step > 2)
    ask(*command.split(), state.job)


def assert_lost_no_step(state, passes_per_step):
    assert [described(state)[key] for key in ("JobState", "Restarts")] == ["COMPLETED", "1"]
    first_attempt, step, _ = re.split(r"resuming at step (\d+)", state.job_log.read_text())
    assert 2 < first_attempt.count(PASS) / passes_per_step == int(step) < state.result.stages[-1].steps
    assert not list(state.folder.glob("*error*"))


def assert_same_end(run, unbroken):
    assert_close(*(load_file(folder / "model.safetensors") for folder in (run, unbroken)), atol=0, rtol=0)
    assert result_of(run)["metrics"] == result_of(unbroken)["metrics"]


def assert_whole_in_wandb(folder, stage, curves):
    (offline,) = read_runs(folder)
    losses = [(p.step, p.value) for p in curves if (p.stage, p.metric) == (stage, "train/loss")]
    assert offline.curve(stage, "train/loss") == losses != []


def test_two_tasks_requeued_by_sigusr2_end_like_the_two_ranks_that_one_task_starts(tmp_path, monkeypatch):
    words, out = (*TINY, *WATCHED, f"finetune.steps={STEPS}", "trainer.workers=1"), tmp_path / "requeued"
    command = [sys.executable, ROOT / "train.py", *PLANTED, *words, "trainer.devices=2", f"out={tmp_path}"]
    script = shlex.join(map(str, command))
    ask("sbatch", "--ntasks=1", "--mem=1G", f"--chdir={ROOT}", f"--output={tmp_path}/log", f"--wrap={script}")
    monkeypatch.setenv("DAWDLE", "0.5")
    launch(out, *words, TWO_RANKS, OFFLINE, meanwhile=lambda: in_mid_stage("scancel -s USR2", *runs_of(out)))
    await_empty_queue()

    (run,), unbroken = runs_of(out), only_run(tmp_path)
    assert [result_of(one)["provenance"]["hardware"]["devices"] for one in (run.folder, unbroken)] == [2, 2]
    logs = sorted(run.job_log.parent.glob("*_log.out"))
    assert [log.read_text().count(PASS) >= STEPS for log in logs] == [True, True]
    assert_lost_no_step(run, passes_per_step=1)
    assert_same_end(run.folder, unbroken)
    assert_whole_in_wandb(run.folder, "finetune", read_curves(run.folder))


def test_a_run_waits_for_a_pretraining_that_scontrol_requeues_and_ends_as_if_unbroken(tmp_path, monkeypatch):
    words, out = (*SHARING, *WATCHED, "decoder.depth=1", "pretrain.steps=16"), tmp_path / "requeued"
    with chdir(ROOT):
        call(train_command.main, *PLANTED, *(w.removesuffix(",1e-2") for w in words), f"out={tmp_path}")
    monkeypatch.setenv("DAWDLE", "0.5")

    def interfere():
        ask("scancel", runs_of(out)[1].job)  # one run shows as much as two
        in_mid_stage("scontrol requeue", *stages_of(out))

    with pytest.raises(SystemExit, match="1 of 2 runs did not finish"):
        launch(out, *words, OFFLINE, meanwhile=interfere)
    (stage,), (run, _) = stages_of(out), runs_of(out)
    assert_lost_no_step(stage, passes_per_step=2)  # the encoder's and the decoder's
    assert_same_end(run.folder, only_run(tmp_path))
    for folder in (stage.folder, run.folder):
        assert_whole_in_wandb(folder, "pretrain", read_curves(run.folder))
    assert list(out.glob("stages/pretrain-*")) == [out / run.result.stages[0].folder]
    assert described(run)["StartTime"] >= described(stage)["EndTime"]
    assert "pretrain: reusing" in run.job_log.read_text() and "Waiting" not in run.job_log.read_text()
