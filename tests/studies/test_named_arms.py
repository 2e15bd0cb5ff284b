"""`plan.arms` and `plan.match`."""

import json

import pytest

import ablations
from ablations import InputError
from ablations.studies.budgets import match_budgets, parameters, training_flops
from ablations.studies.planning import make_plan
from ablations.studies.record import new_study
from ablations.training.hardware import local_hardware
from tests.commands import QUICK, grid_of

SHORT = (*QUICK, "data=recall", "model.depth=1")
STUDY = """# @package _global_
plan:
  arms:
    less: [attn=less]
    wide additive: [attn=additive, model.dim=64]
  match: parameters
"""


def matched(out, *overrides):
    return match_budgets(*make_plan(grid_of(out, "seed=0", *overrides), local_hardware))


def test_named_arms_take_the_place_of_the_grid_and_the_report_says_what_was_set(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/widths.yaml").write_text(STUDY)
    overrides = (
        "sweep=synthetic",
        "+experiment=widths",
        "seed=0",
        "model.mlp_ratio=8",
        *SHORT,
        f"out={tmp_path}",
    )
    study = ablations.study(*overrides, config_dir=tmp_path)
    assert [(row["arm"], row["baseline"]) for row in study.comparisons] == [("wide additive", "less")]
    less, wide = study.results
    assert (less.config["model"]["dim"], wide.config["model"]["dim"]) == (32, 64)
    assert wide.costs["parameters"] == pytest.approx(less.costs["parameters"], rel=0.01)
    assert (
        f"model.mlp_ratio={wide.config['model']['mlp_ratio']}" in (study.folder / "report.html").read_text()
    )
    assert "model.mlp_ratio" in json.loads((study.folder / "study.json").read_text())["plan"]["varies"]


@pytest.mark.parametrize(("budget", "size"), [("parameters", parameters), ("flops", training_flops)])
def test_the_published_arms_land_within_one_percent(tmp_path, budget, size):
    _, runs, checks = matched(tmp_path, "sweep=abc", f"plan.match={budget}")
    less, *others = (size(each.run) for each in runs)
    assert others == pytest.approx([less, less], rel=0.01)
    assert [check.detail.split()[0] for check in checks] == ["full", "additive"]
    assert runs[0].run.folder == matched(tmp_path, "attn=less")[1][0].run.folder


def test_an_arms_recorded_overrides_give_its_run_again(tmp_path):
    mixer = ("attn=mixer", "attn.module=timm.layers.Attention")
    grid = grid_of(tmp_path, "task=synthetic", *mixer, "+attn.options.proj_drop=0.1,0.2")
    plan, (_, second) = make_plan(grid, local_hardware)
    (factors,) = new_study(grid, plan, [second], checks=[]).factors.values()
    words = [f"{key}={value}" for key, value in factors.items()]
    assert words == ["++attn.options.proj_drop=0.2"]
    _, (again,) = make_plan(grid_of(tmp_path, "task=synthetic", *mixer, *words), local_hardware)
    assert again.run.folder == second.run.folder


def test_a_label_keeps_what_else_is_swept(tmp_path):
    named = "plan.arms={a:['attn=less'],b:['attn=mixer','attn.module=timm.layers.Attention']}"
    plan, runs, _ = matched(tmp_path, "task=synthetic", named, "model.depth=1,2", "plan.baseline=b")
    assert [each.planned.label for each in runs] == ["a depth=1", "b depth=1", "a depth=2", "b depth=2"]
    assert plan.baseline == "b depth=1"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["plan.arms={a:'attn=less'}"], "'a': it must be a list"),
        (["plan.arms=[a,b]"], "plan.arms"),
        (["plan.arms={a:['attn=less,full']}"], "several values"),
        (["plan.arms={a:['seed=1']}"], "seed belongs to the study"),
        (["plan.arms={a:['attn=less']}", "attn=full"], "the command sets attn too"),
        (["plan.arms={a:['attn=less'],b:['attn=full','attn.rank=2']}"], "'b': No run .* uses attn.rank"),
        (["plan.arms={a:['model.dmi=8']}"], "'a': .*Did you mean model.dim"),
        (["plan.arms={a:['attn=less'],b:['attn=less']}"], "the same run"),
        (
            ["plan.arms={a:['attn=less'],b:['model.dim=128']}", "plan.match=parameters"],
            "cannot be met within 1%",
        ),
        (["attn=less,full", "plan.match=flops", "debug=smoke"], "more steps"),
        (
            ["attn=less,mixer", "attn.module=tests.outside.operators.Fourier", "plan.match=flops"],
            "FLOPs of Fourier are unverified",
        ),
    ],
)
def test_what_cannot_be_planned_is_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        ablations.study("task=synthetic", *overrides, f"out={tmp_path}")


def test_a_single_run_refuses_a_plan_of_arms(tmp_path):
    with pytest.raises(InputError, match="Add -m"):
        ablations.train("plan.match=flops", f"out={tmp_path}")
