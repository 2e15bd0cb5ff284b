"""What `arms check` says that a study will cost, and what its timing jobs find."""

import errno
import os
import re
import time
from pathlib import Path

import pytest
import torch

import ablations
from ablations.launchers import slots, worker
from ablations.launchers.worker import refuse_stalled
from ablations.studies import checks
from tests.commands import QUICK, arms, refusal, train

TINY = ("task=synthetic", *QUICK, "model.depth=1", "attn=none,mean")
ON_H100S = "hydra/launcher=slurm_h100"


@pytest.fixture
def check(tmp_path, monkeypatch):
    """`arms check`, which returns the checks that it showed, by name."""
    shown = {}
    monkeypatch.setattr(checks, "show_checks", lambda found: shown.update({one.name: one for one in found}))

    def run(*overrides):
        arms("check", f"out={tmp_path}", *overrides)
        return shown

    run.shown = shown
    return run


def figures(cost, unit):
    text = re.search(rf"([\d.,e+-]+(?: to [\d.,e+-]+)?) {unit}", cost.detail)[1]
    return [float(number.replace(",", "")) for number in text.split(" to ")]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ("seed=0,1 finetune.lr=[1e-3,1e-2,1e-1]", "12"),
        ("seed=0,1 plan.tune=finetune.lr", "10 to 28"),
        ("seed=0,1,2,3 plan.looks=[3,4]", "6 to 8"),
        ("plan.tune=finetune.lr plan.ladder={a:[],b:['model.dim=64']}", "16 to 52"),
    ],
)
def test_the_count_covers_rates_searches_looks_and_rungs(check, settings, count):
    cost = check(*TINY, *settings.split())["Cost"]
    assert cost.outcome == "estimate" and cost.detail.startswith(f"Trainings left: {count},")


def test_a_stage_that_trials_share_is_counted_once(check):
    spectral = (*QUICK, "attn=none,mean", "model.depth=1", "finetune.band_share=[0.1,0.1]")
    # For each arm: 2 pretrainings, 1 judged run, and 3 to 12 trials.
    assert "left: 12 to 30," in check(*spectral, "plan.tune=finetune.lr")["Cost"].detail


@pytest.mark.parametrize(("parallel", "threads"), [(2, 2), (4, 1)])
def test_steps_are_timed_with_the_threads_that_a_run_will_have(check, monkeypatch, parallel, threads):
    seen, measure = set(), checks.measure_cost

    def watched(run, module, timed):
        seen.add((timed, torch.get_num_threads()))
        torch.set_num_threads(1)  # more would only spin on a busy machine
        return measure(run, module, timed)

    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(slots.loky, "cpu_count", lambda: 4)
    monkeypatch.setattr(checks, "measure_cost", watched)
    assert (
        f"{parallel} at a time"
        in check(*TINY, "attn=none", "seed=range(4)", f"parallel={parallel}")["Cost"].detail
    )
    assert seen == {(True, threads)} and torch.get_num_threads() == 1


def test_hours_follow_the_steps_and_idle_gpus_count(check):
    def cost(*overrides):
        return check("task=synthetic", "attn=full", ON_H100S, "finetune.steps=100000", *overrides)["Cost"]

    low, high = figures(one := cost(), "GPU-hours")
    assert 0 < low < high and all(text in one.detail for text in ("assumes", "--pilot", "B a second"))
    longer = cost("finetune.steps=1000000", f"plan.max_gpu_hours={11 * high}")
    assert longer.outcome == "estimate"
    assert figures(longer, "GPU-hours") == pytest.approx([10 * low, 10 * high])
    assert figures(longer, "FLOPs") == pytest.approx([10 * figures(one, "FLOPs")[0]])
    four = "hydra.launcher.gpus_per_node=4", f"plan.max_gpu_hours={3.5 * high}"
    assert "plan.max_gpu_hours" in refusal(cost, *four)
    assert figures(check.shown["Cost"], "GPU-hours") == pytest.approx(
        [4 * low, 4 * high], rel=0.1
    )  # by the host


def test_a_cap_stops_a_study_and_counts_only_what_is_left(tmp_path):
    words, cap = (*TINY, "attn=none", f"out={tmp_path}"), "plan.max_gpu_hours=1e-9"
    assert "nothing was trained" in refusal(train, tmp_path, "-m", *words, cap)
    assert not list(tmp_path.iterdir())
    assert ablations.study(*words).folder == ablations.study(*words, cap).folder


def test_timing_jobs_measure_and_leave_only_their_timings(check, tmp_path):
    found = check("--pilot", *TINY, "attn=full,mean", "seed=0,1", "finetune.lr=[1e-3,1e9]")
    assert [found[name].outcome for name in ("Jobs", "Locks", "Attention")] == ["passed"] * 3
    assert found["Attention"].detail == "full ran flash."
    assert [path.parent.name for path in tmp_path.rglob("*.*")] == ["timings"] * 2


def test_timing_jobs_time_the_modes_and_name_the_fastest(check, tmp_path, monkeypatch):
    def slow(loss, options):
        return lambda batch: time.sleep(0.25) or loss(batch)  # far more than a busy machine adds

    monkeypatch.setattr(torch, "compile", slow)
    modes = check("--pilot", *TINY, "attn=none", "trainer.compile=true")["Modes"]
    assert (
        "fastest with trainer.compile=false" in modes.detail
        and len(re.findall(r"take \d", modes.detail)) == 2
    )
    assert len(list(tmp_path.glob("timings/*"))) == 2


def test_timing_jobs_name_what_fails(check, tmp_path, monkeypatch):
    words = "--pilot", *TINY, "attn=none"
    with monkeypatch.context() as patch:
        patch.setattr(worker, "is_held", lambda folder: False)  # as where each node has locks of its own
        assert "Failed: Locks" in refusal(check, *words)
    monkeypatch.setattr("ablations.training.loop.Loop.run", lambda *_: Path("/nowhere/cube.tif").stat())
    assert "Failed: Jobs" in refusal(check, *words)
    assert "/nowhere/cube.tif" in check.shown["Jobs"].detail and not list(tmp_path.iterdir())


@pytest.mark.parametrize("on_the_login_node_too", [True, False])
def test_a_mount_without_flock_is_refused(tmp_path, monkeypatch, on_the_login_node_too):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", flock)
    if not on_the_login_node_too:
        monkeypatch.setattr("ablations.api.train.check_writable", lambda out: None)
    assert "has no flock" in refusal(train, tmp_path, "task=synthetic", "attn=none")


def test_a_job_fails_after_three_requeues_in_a_row_that_saved_nothing(tmp_path, monkeypatch):
    def start(restarts, job="7"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        for path in tmp_path.rglob("*"):  # time passes
            os.utime(path, (0, path.stat().st_mtime - 60))
        refuse_stalled(tmp_path / "run", [tmp_path])

    for restarts in range(7):
        start(restarts)
        if restarts == 3:
            (tmp_path / "resume.ckpt").touch()
    with pytest.raises(ablations.InputError, match="requeued 3 times without progress"):
        start(7)
    start(1, job="8")  # the same command tries again
