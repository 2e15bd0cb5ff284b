import json
import shutil
from types import SimpleNamespace

import pytest
import wandb

from ablations.errors import InputError
from ablations.reports.dashboard import publish
from ablations.store.curves import Point, write_curves
from tests.reports.dashboard_keys import dashboard_metrics
from tests.reports.made_up import METRIC, edit, make_study, run_of
from tests.reports.planted import arm, plant, with_searches

SCORES = {"less": [0.4, 0.5], "full": [0.5, 0.6]}


class PretendServer:
    """Stands in for W&B below wandb-workspaces, which runs unchanged."""

    app_url = "https://wandb.invalid"

    def __init__(self):
        self.views = {}

    def execute_graphql(self, query, variables):
        if "upsertView" in query:
            key = variables.get("id", f"id-{variables['name']}")
            self.views[key] = {**variables, "id": key}
            return {"upsertView": {"view": self.views[key]}}
        found = [view for view in self.views.values() if view["name"] == variables["viewName"]]
        return {"project": {"allViews": {"edges": [{"node": view} for view in found]}}}

    def specs(self):
        return [json.loads(view["spec"])["section"] for view in self.views.values()]


@pytest.fixture(autouse=True)
def server(monkeypatch):
    server = PretendServer()
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(_service_api=server, default_entity="lab"))
    monkeypatch.delenv("WANDB_ENTITY", raising=False)
    return server


@pytest.fixture
def no_account(monkeypatch, server):
    def refuse():
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "Api", refuse)


def save(study, project=None):
    publish(study, dry_run=False, entity=None, project=project)


def test_the_dashboard_names_only_what_every_finished_run_holds(tmp_path):
    study = make_study(tmp_path, SCORES, steps=1)
    edit(study, "full", 0, costs={"flops": 1, "tile_density": 0.25})
    edit(study, "full", 1, status="failed", metrics={})
    curves = ["pretrain/val/loss", "finetune/val/id/miou"]
    curves += [
        f"{stage}/{key}" for stage in ("pretrain", "finetune") for key in ("step", "train/loss", "train/lr")
    ]
    scores = [f"test/{bands}/miou" for bands in ("id", "shift", "unseen", "all")]
    assert dashboard_metrics(study) == {*curves, *scores, "cost/flops", "prediction"}
    (run_of(study, "less", 0) / "prediction.png").unlink()
    assert "prediction" not in dashboard_metrics(study)
    shutil.rmtree(tmp_path / "runs")
    assert dashboard_metrics(study) == {METRIC}


def test_the_saved_view_names_the_same_keys_and_groups_by_arm(tmp_path, server):
    study = make_study(tmp_path, SCORES, steps=1)
    save(study)
    (spec,) = server.specs()
    configs = [
        panel["config"] for section in spec["panelBankConfig"]["sections"] for panel in section["panels"]
    ]
    named = set()
    for config in configs:
        named |= {*config.get("metrics", []), *config.get("mediaKeys", [])}
        named |= {config[axis].removeprefix("summary:") for axis in ("xAxis", "yAxis") if axis in config}
    assert named == dashboard_metrics(study)
    grouping = {(config["groupBy"], config["groupArea"]) for config in configs if "metrics" in config}
    assert grouping == {("label.value", "stddev")}


def test_each_group_gets_a_view_that_selects_exactly_its_runs(tmp_path, server):
    groups = ("data=indian_pines", 'data=it\'s "x" and\\ <=')
    save(make_study(tmp_path, SCORES, groups=groups))
    for group, spec in zip(groups, server.specs(), strict=True):
        filters = spec["runSets"][0]["filters"]["filters"]
        assert {each["key"]["name"]: each["value"] for each in filters} == {
            "study": "abc-1a2b3c",
            "question": [group],
        }


def panels_of(spec):
    return {
        one["name"]: [panel["config"] for panel in one["panels"]]
        for one in spec["panelBankConfig"]["sections"]
    }


def test_a_tuned_ladder_gets_a_view_across_its_rungs_and_views_of_its_trials(tmp_path, server):
    rungs = {name: {"less": arm([0.5], train_flops=1, train_seconds=1)} for name in ("a=1", "long")}
    save(with_searches(plant(tmp_path, rungs, ladder=True), {"less": {0.1: 0.5}}))
    across, _, _, trials, _ = server.specs()
    assert [one["value"] for one in across["runSets"][0]["filters"]["filters"]] == [
        "planted-1a2b3c",
        list(rungs),
    ]
    assert [
        (one["xAxis"], one["yAxis"], one["xAxisLogScale"]) for one in panels_of(across)["Does it last"]
    ] == [
        (f"summary:cost/{cost}", "summary:test/accuracy", True) for cost in ("train_flops", "train_seconds")
    ]
    (chosen,) = trials["runSets"][0]["filters"]["filters"]
    assert (chosen["key"], len(chosen["value"])) == ({"section": "run", "name": "name"}, 1)  # its one trial
    search = panels_of(trials)["Tuning"][0]
    assert (search["xAxis"], search["yAxis"]) == ("config:finetune.value.lr", "summary:finetune/val/accuracy")


def test_a_view_has_its_factors_and_the_validation_score_that_every_release_logged(tmp_path, server):
    arms = {
        f"ltm topk={k} tile={tile}": arm([0.5], None, {"ltm.topk": k, "ltm.tile": tile})
        for k in ("2", "32")
        for tile in ("[1,2]", "[2,2]")
    }
    study = plant(tmp_path, {"": arms})
    for run in study.runs:
        write_curves(study.folder_of(run), [Point("finetune", 1, "val/accuracy", 0.5)])
    save(study)
    panels = panels_of(*server.specs())
    assert [one["metrics"] for one in panels["Scores"]] == [["test/accuracy"], ["finetune/val/accuracy"]]
    curve, grid = panels["Which value"]
    assert (curve["xAxis"], curve["xAxisLogScale"]) == ("config:ltm.value.topk", True)
    assert [one["accessor"] for one in grid["columns"]][1:] == [
        "config:ltm.value.tile",
        "summary:test/accuracy",
    ]


def test_saving_again_updates_the_view_or_replaces_a_deleted_one(tmp_path, server):
    study = make_study(tmp_path, SCORES)
    save(study)
    remembered = (study.folder / "dashboard.json").read_text()
    for run in study.runs:
        edit(study, run.label, run.seed, costs={"flops": 1})
    save(study)
    (view,) = server.views.values()
    assert (view["entityName"], view["projectName"]) == ("lab", "arms")
    assert "cost/flops" in view["spec"]
    assert (study.folder / "dashboard.json").read_text() == remembered
    server.views.clear()
    for project in (None, "elsewhere", None):
        save(study, project)
    assert [view["projectName"] for view in server.views.values()] == ["arms", "elsewhere"]


def test_the_view_goes_to_the_entity_that_the_environment_sent_the_runs_to(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_ENTITY", "team")
    save(make_study(tmp_path, SCORES))
    assert [view["entityName"] for view in server.views.values()] == ["team"]


def test_a_dry_run_needs_no_account_and_saving_says_that_it_does(tmp_path, capsys, no_account):
    study = make_study(tmp_path, SCORES, steps=1)
    publish(study, dry_run=True, entity=None, project=None)
    printed = capsys.readouterr().out
    assert all(key in printed for key in dashboard_metrics(study))
    with pytest.raises(InputError, match=r"No API key configured.\nRun `wandb login`"):
        save(study)
    assert not (study.folder / "dashboard.json").exists()


@pytest.mark.parametrize(("text", "message"), [('{"format": 1}', "is damaged"), ('{"format": 2}', "Upgrade")])
def test_a_bad_record_of_the_views_saves_nothing(tmp_path, server, text, message):
    study = make_study(tmp_path, SCORES)
    (study.folder / "dashboard.json").write_text(text)
    with pytest.raises(InputError, match=message):
        save(study)
    assert not server.views
