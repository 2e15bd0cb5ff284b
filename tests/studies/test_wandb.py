"""What a study leaves in W&B, read back from its offline runs."""

import shutil
from unittest import mock

import pytest
import wandb

from ablations.store.curves import read_curves
from ablations.store.study import find_study
from tests.commands import arms, result_of, train
from tests.offline_wandb import read_runs
from tests.reports.dashboard_keys import dashboard_metrics

NARROW = ("finetune.band_share=[0.1,0.1]", "pretrain.steps=2")


def train_offline(out, *overrides):
    with mock.patch("ablations.api.study.conclude"):  # drawing it would take longer than the runs
        train(out, "-m", "wandb.mode=offline", "model.depth=1", *overrides)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("offline")
    train_offline(out, *NARROW, "attn=less,full")
    return find_study(out)


@pytest.fixture(scope="module")
def offline_runs(study):
    return {run: read_runs(study.folder_of(run)) for run in study.runs}


def assert_logged(offline, study, run):
    folder, logged = study.folder_of(run), offline.logged()
    assert (offline.run["run_group"], offline.exit_code) == (study.folder.name, 0)
    flat = {"arm": run.label, "label": run.label, "seed": run.seed, "study": study.folder.name}
    assert flat.items() <= offline.config.items()
    assert not {"sweep", "group", "name", "state"} & offline.config.keys()  # dashboard filters garble these

    result = result_of(folder)
    final = result["metrics"] | result["stages"][-1]["scores"]
    final |= {f"cost/{name}": value for name, value in result["costs"].items()}
    assert final.items() <= logged.items()
    assert logged["prediction"].read_bytes() == (folder / "prediction.png").read_bytes()
    points = read_curves(folder)
    for curve in {(point.stage, point.metric) for point in points}:
        assert offline.curve(*curve) == [(p.step, p.value) for p in points if (p.stage, p.metric) == curve]
    assert dashboard_metrics(study) <= logged.keys()


def test_each_arm_and_seed_has_one_run_with_all_that_the_dashboard_names(study, offline_runs):
    named = {"test/id/miou", "cost/flops", "pretrain/train/loss", "finetune/step", "prediction"}
    assert named <= dashboard_metrics(study)
    for run, (offline,) in offline_runs.items():
        assert_logged(offline, study, run)
    assert len({offline.run["run_id"] for (offline,) in offline_runs.values()}) == 2


def test_a_new_study_logs_a_run_that_it_reuses_and_only_once(study, tmp_path):
    shutil.copytree(
        study.folder.parents[1],
        tmp_path,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("studies", "debug*"),
    )
    for _ in range(2):
        train_offline(tmp_path, *NARROW, "attn=less")
    later = find_study(tmp_path)
    (run,) = later.runs
    first, second = read_runs(later.folder_of(run))
    assert first.run["run_group"] == study.folder.name and first.run["run_id"] != second.run["run_id"]
    assert_logged(second, later, run)


def test_a_dry_run_prints_the_dashboard_without_an_account(study, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    arms("dashboard", study.folder, "--dry-run")
    output = capsys.readouterr().out
    assert all(key in output for key in dashboard_metrics(study))
    assert "nothing was saved" in output and not (study.folder / "dashboard.json").exists()


def test_no_two_runs_share_an_id_under_an_agent_or_with_lightnings_logger(tmp_path, monkeypatch):
    for key, value in {"sweep_id": "sweep", "run_id": "trial", "launch": True}.items():
        monkeypatch.setattr(wandb.setup().settings, key, value)  # as an agent's variables set them
    logger = "+logger.theirs={_target_:lightning.pytorch.loggers.WandbLogger,id:one,offline:true}"
    with wandb.init(mode="offline", dir=tmp_path) as trial:
        train_offline(tmp_path / "runs", "task=synthetic", "attn=mean,none", logger)
        trial.log({"still open": 1})
    ids = [file.stem for file in tmp_path.rglob("run-*.wandb")]
    assert len(set(ids)) == len(ids) == 5 and wandb.setup().settings.sweep_id == "sweep"
