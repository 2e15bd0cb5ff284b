import re
import shutil
import subprocess
import sys

from ablations import load_figures
from ablations.reports import write_report
from ablations.store.curves import Point, write_curves
from ablations.store.folders import lock_of
from ablations.store.records import write_record
from ablations.studies.status import show_status
from tests.commands import arms
from tests.reports.made_up import edit, make_study, run_of


def test_each_run_shows_its_state_progress_cause_and_log(tmp_path, capsys):
    study = make_study(tmp_path, {"less": [0.4] * 7})
    edit(study, "less", 1, status="running")
    write_record(
        run_of(study, "less", 1) / "progress.json", {"stage": "pretrain", "step": 120, "steps": 3000}
    )
    edit(study, "less", 2, status="running")
    edit(study, "less", 3, status="failed", cause="RuntimeError: out of memory", log="error-rank1.log")
    shutil.rmtree(run_of(study, "less", 4))
    edit(study, "less", 5, format=99)
    (run_of(study, "less", 6) / "progress.json").write_text("{")
    with lock_of(run_of(study, "less", 1)):
        show_status(study)
    shown = capsys.readouterr().out
    rows = ["finished", "running +pretrain +120/3,000", "interrupted", "failed", "missing", "unreadable"]
    for seed, row in enumerate([*rows, "finished +unknown"]):
        assert re.search(f"less +{seed} +{row}", shown)
    assert "abc: 2 finished, 1 running" in shown
    assert "RuntimeError: out of memory" in shown
    assert f"log: {run_of(study, 'less', 3) / 'error-rank1.log'}\n" in shown
    assert "has format 99" in shown


def test_names_and_causes_stay_text(tmp_path, capsys):
    study = make_study(tmp_path, {"[/red]:smile:": [0.4]}, groups=("[b]data",))
    edit(study, "[/red]:smile:", 0, status="failed", cause="[bold]\x1b[2Jwiped")
    show_status(study)
    shown = capsys.readouterr().out
    assert re.search(r"\[b\]data +\[/red\]:smile: +0", shown)
    assert "[bold] [2Jwiped" in shown


def test_status_and_reports_import_nothing_heavier_than_they_need():
    script = """
import sys, ablations.studies.status
assert not {"numpy", "scipy", "matplotlib"} & sys.modules.keys()
import ablations.reports.dashboard
assert not {"torch", "wandb"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def running(study, label, seed, **progress):
    edit(study, label, seed, status="running")
    write_record(
        run_of(study, label, seed) / "progress.json", {"stage": "finetune", "steps": 9000} | progress
    )
    return lock_of(run_of(study, label, seed))


def test_a_running_study_shows_loss_score_and_time_and_no_name_is_cut(tmp_path, capsys):
    label = "additive fusion_init_scale=0.00031622 finetune.lr=0.00125"
    study = make_study(tmp_path, {label: [0.4] * 2})
    shutil.rmtree(run_of(study, label, 1))
    figures = {"loss": 0.7291, "score": 0.478, "metric": "val/id/miou", "seconds": 95, "seconds_left": 3700}
    with running(study, label, 0, step=450, **figures):
        assert show_status(study)
    shown = capsys.readouterr().out
    assert re.search(rf"{label}\n +0 +running +finetune +450/9,000 +0.729 +0.478 +1m35 +1h01\n", shown)
    assert "Score is the latest val/id/miou" in shown and "About 2h04 of training is left" in shown
    assert max(len(line) for line in shown.splitlines() if str(tmp_path) not in line) <= 80


def test_a_watch_shows_the_study_until_it_has_ended(tmp_path, capsys, monkeypatch):
    study = make_study(tmp_path, {"less": [0.4]})
    (lock := running(study, "less", 0, step=1)).acquire()
    monkeypatch.setattr("time.sleep", lambda _: (edit(study, "less", 0, status="finished"), lock.release()))
    arms("status", tmp_path, "--watch")
    assert re.findall(r"abc: 1 (\w+)", capsys.readouterr().out) == ["running", "finished", "finished"]


def test_an_unfinished_run_has_its_curves_drawn_and_no_verdict(tmp_path):
    study = make_study(tmp_path, {"less": [0.4] * 4, "full": [0.9] * 4})
    (stage := tmp_path / "runs/stages/one").mkdir(parents=True)
    write_curves(stage, [Point("finetune", step, "train/loss", 1 / step) for step in (1, 2, 4)])
    with running(study, "full", 0, step=4, folders=["stages/one"]):
        (axes,) = load_figures(tmp_path)["fine-tuning-training-loss"].axes
        assert [row["verdict"] for row in write_report(study)] == ["incomplete"]
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 0.5, 0.25]]
