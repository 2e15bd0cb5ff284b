"""A study with a name, as it grows over several days, and what W&B gets of it."""

import json
import re
from unittest import mock

import pytest

import ablations
from ablations.reports.dashboard import build_view, lay_out_study
from ablations.store.study import find_study
from tests.commands import arms, refusal, run_folders, train
from tests.offline_wandb import read_run

NAMED = (
    "-m",
    "task=synthetic",
    "model.depth=1",
    "finetune.steps=1",
    "trainer.validations=1",
    "plan.name=fusion",
)
LOGGED = ("wandb.mode=offline", "wandb.tags=[thesis]", "wandb.notes='first try'")


def offline_runs(folder, pattern="*-seed*"):
    return {
        one.name.rpartition("-")[2]: read_run(one) for one in folder.glob(f"{pattern}/wandb/offline-run-*")
    }


@pytest.mark.plots
def test_seeds_and_arms_are_added_and_the_view_has_each_once_and_opens_with_the_verdict(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_PROJECT", "2027")
    swept = "fusion_init_scale=0.1,1"
    with mock.patch("ablations.api.study.conclude"):  # only the last report is looked at
        train(tmp_path, *NAMED, *LOGGED, swept, "attn=additive", "seed=0")
    train(tmp_path, *NAMED, *LOGGED, swept, "attn=additive,less", "seed=0,1")
    study, logged = find_study(tmp_path / "fusion"), offline_runs(tmp_path)
    assert list(tmp_path.glob("studies/[!.]*")) == [study.folder] and len(logged) == 6

    (view,) = lay_out_study(study)
    shown = [logged[name] for name in view.selection["id"]]
    places = sorted((one.config["label"], one.config["seed"]) for one in shown)
    assert places == sorted((run.label, run.seed) for run in study.runs)
    for one in shown:
        assert [one.run[key] for key in ("project", "tags", "notes")] == ["2027", ["thesis"], "first try"]
        assert (one.config["fusion_init_scale"] is None) == (one.config["arm"] == "less")
    table = ablations.load_results(tmp_path)
    assert table.fusion_init_scale.isna().tolist() == (table.arm == "less").tolist()

    verdict = offline_runs(study.folder, ".")[view.verdict].logged()
    rows = json.loads(verdict["verdicts"].read_text())["data"]
    comparisons = json.loads((study.folder / "report.json").read_text())["comparisons"]
    expected = [[one[key] for key in ("arm", "mean", "low", "high", "verdict")] for one in comparisons]
    assert [[row[1], *row[4:]] for row in rows[1:3]] == expected
    text, *figures = next(iter(view.sections.values()))
    assert all(row[-1] in text.title for row in rows) and "Difference" in text.title
    assert [one.title for one in figures] == ["paired-differences", "quality-against-fusion-init-scale"]
    assert all(verdict[one.y].read_bytes() == (study.folder / f"{one.y}.png").read_bytes() for one in figures)
    sent = build_view(study, view, "lab", "arms")._to_model().spec.model_dump_json()
    assert all(name in sent for name in [*logged, view.verdict])


def test_a_view_has_the_run_that_groups_share_and_not_those_that_fresh_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("ablations.api.study.conclude", lambda study: [])
    for fresh in ("false", "true"):
        train(
            tmp_path,
            *NAMED,
            *LOGGED,
            "attn=full,sparse",
            "ltm.topk=1,2",
            "plan.by=[ltm.topk]",
            f"fresh={fresh}",
        )
    logged = offline_runs(tmp_path)
    for view in lay_out_study(find_study(tmp_path)):
        assert [logged[name].config["label"] for name in view.selection["id"]] == ["full", "sparse"]


@pytest.mark.parametrize(
    ("variable", "asked", "copies"), [("online", "offline", 1), ("disabled", "offline", 0)]
)
def test_the_variable_turns_wandb_down_but_never_up(tmp_path, monkeypatch, variable, asked, copies):
    monkeypatch.setenv("WANDB_MODE", variable)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    train(tmp_path, "task=synthetic", "attn=mean", f"wandb.mode={asked}")
    assert (
        len(list(tmp_path.glob("*/wandb/offline-run-*")))
        == copies
        == len(list(tmp_path.glob("*/wandb/*run-*")))
    )


def test_a_name_loses_no_plan_keeps_its_table_and_is_listed(tmp_path, capsys):
    train(tmp_path, *NAMED, "attn=mean,none")
    arms("report", tmp_path, "--rename", "mean=Mean (ours)", "--columns", "score,flops,verdict")
    train(tmp_path, *NAMED, "attn=mean,none", "seed=0,1")
    paper = (tmp_path / "studies/fusion/paper.tex").read_text()
    assert all(text in paper for text in (r"\label{tab:fusion}", "Mean (ours) &", "FLOPs & Verdict"))

    assert "such as mean, seed 0" in refusal(train, tmp_path, *NAMED, "attn=mean,none", "seed=1")
    train(tmp_path, *NAMED, "attn=mean,none,linear", "seed=0,1", "finetune.lr=1e-4")
    assert len(run_folders(tmp_path)) == 10
    capsys.readouterr()
    arms("status", tmp_path)
    listed = capsys.readouterr().out
    date = r"\d{4}-\d\d-\d\d \d\d:\d\d"
    assert re.search(rf"/fusion-\w{{8}}\n  {date}  4 finished\n  mean and none; 2 seeds", listed)
    assert re.search(rf"/fusion\n  {date}  6 finished\n  mean, none and linear; 2 seeds", listed)
    assert "plan.name" in refusal(train, tmp_path, "-m", "plan.name=../elsewhere")
