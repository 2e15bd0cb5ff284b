"""`plan.tune` and `plan.ladder`, from the rule of the search to whole studies."""

import json
import math
import re

import pytest

import ablations
from ablations.launchers import local
from ablations.runs.measuring import Sampling
from ablations.store.study import Trial, find_study
from ablations.studies.tuning import search
from ablations.tasks.synthetic.task import SkillModule
from tests.commands import QUICK, arms, grid_of, refusal, result_of, run_folders, train

TINY = ("task=synthetic", *QUICK, "model.depth=1", "trainer.validations=1")
TUNE = "plan.tune=finetune.lr"
LADDER = "plan.ladder={short:['finetune.steps=1'],long:['finetune.steps=2']}"
SCALED = """
import torch
def model(scale=1, depth=1):
    layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(depth)))
    layers.scale = scale
    return layers
def data(split):
    return torch.rand(16, 2)
def loss(model, batch):
    mean, log_deviation = (model.scale * model(batch)).unbind(1)
    return -torch.distributions.Normal(mean, log_deviation.exp()).log_prob(batch[:, 0])
"""


def searched(score, start=1.0, direction="max"):
    def attempt(value):
        found = score(value)
        return Trial(value, [], found) if isinstance(found, str) else Trial(value, [], "finished", found)

    trials, best, at_edge = search(start, direction, attempt)
    return [round(math.log(trial.value / start, 3)) for trial in trials], best, at_edge


def peak_at(top):
    return lambda value: -abs(math.log(value / top))


@pytest.mark.parametrize(
    ("score", "direction", "steps", "chosen", "at_edge"),
    [
        (peak_at(1), "max", [0, -1, 1], 1, False),
        (peak_at(30), "max", [0, -1, 1, 2, 3, 4], 27, False),  # a start 30 times too low finds its way
        (peak_at(1e9), "max", [0, -1, *range(1, 11)], 3**10, True),  # or says that it did not
        (lambda value: -peak_at(0.1)(value), "min", [0, -1, 1, -2, -3], 1 / 9, False),
        (lambda value: 0.5, "max", [0, -1, 1], 1, False),
        (lambda value: min(value, 3), "max", [0, -1, 1, 2], 3, False),  # a tie goes to the first
        (lambda value: "diverged" if value > 2 else value, "max", [0, -1, 1], 1, False),
        (lambda value: "diverged" if value > 0.2 else value, "max", [0, -1, 1, -2, -3], 1 / 9, False),
        (lambda value: "diverged", "max", [0, -1, 1, *range(-2, -11, -1)], None, True),
        (lambda value: "invalid" if value > 2 else value, "max", [0, -1, 1], 1, True),
        (lambda value: "pending" if value > 5 else value, "max", [0, -1, 1, 2], None, False),
    ],
)
def test_the_rule_of_the_search(score, direction, steps, chosen, at_edge):
    assert searched(score, direction=direction) == (steps, pytest.approx(chosen), at_edge)


@pytest.fixture
def planted(monkeypatch):
    """Validation prefers 0.06 on one step and 0.02 on two. Returns the seeds that were tested."""
    tested = []

    def score(module, split, evaluator):
        if isinstance(evaluator, Sampling):  # for a manifest
            return {}
        if split == "test":
            tested.append(module.batches.seed)
            return {"test/accuracy": len(tested) % 7 / 7, "test/loss": 1.0}
        top = 0.06 if module.recipe.steps == 1 else 0.02
        return {"val/accuracy": 1 + peak_at(top)(module.recipe.lr) / 10, "val/loss": 1.0}

    monkeypatch.setattr(SkillModule, "score", score)
    return tested


def choices(out):
    return {(one.group, one.label): one.chosen for one in find_study(out).searches}


def test_a_tuned_ladder_survives_any_stop_and_no_trial_is_tested(tmp_path, planted, monkeypatch, capsys):
    study = ("-m", *TINY, "attn=mean", "finetune.lr=0.02", TUNE, LADDER, "plan.choose=best")
    titles, stops, work = [], {2, 4, 6}, local.work

    def stopping(job):
        if len(titles) in stops:
            stops.remove(len(titles))
            raise KeyboardInterrupt
        titles.append(job.title)
        work(job)

    monkeypatch.setattr(local, "work", stopping)
    with pytest.raises(SystemExit):
        train(tmp_path, *study)
    capsys.readouterr()
    arms("status", tmp_path)
    status = capsys.readouterr().out
    assert "2 awaits tuning; tuning trials: 4 missing, 2 finished" in status
    assert re.search(r"short +mean +not yet +0.00667, 0.02, 0.06 \(pending\)", status)
    while stops:
        with pytest.raises(SystemExit):
            train(tmp_path, *study)
    train(tmp_path, *study)

    def trials(rung, *values):
        return [f"{rung} trial of mean at {value}, seed 1000" for value in values]

    assert titles == [
        *trials("short", 0.02, 0.00667, 0.06, 0.18),
        "short mean, seed 0",
        *trials("long", 0.02, 0.00667, 0.06),
        "long mean, seed 0",
    ]
    assert planted == [0, 0] and choices(tmp_path) == {("short", "mean"): 0.06, ("long", "mean"): 0.02}
    trained = [result_of(folder)["config"]["finetune"] for folder in run_folders(tmp_path)]
    assert sorted((one["steps"], one["lr"]) for one in trained) == [(1, 0.06), (2, 0.02)]
    report = json.loads((find_study(tmp_path).folder / "report.json").read_text())
    assert [one["chosen"] for one in report["tuning"]] == [0.06, 0.02]
    assert [one["overrides"] for one in report["choices"]] == ["finetune.lr=0.06", "finetune.lr=0.02"]
    trial = result_of(next(tmp_path.glob("pilots/mean-*")))
    assert trial["metrics"] == {} and set(trial["baselines"]["chance"]) == {"val/accuracy", "val/loss"}

    for folder in run_folders(tmp_path):  # nor can a test score sway a search that is replayed
        (folder / "result.json").write_text(json.dumps(result_of(folder) | {"metrics": {"test/accuracy": 9}}))
    before = find_study(tmp_path).searches
    train(tmp_path, *study)
    assert find_study(tmp_path).searches == before and len(titles) == 9


def test_named_arms_search_any_number_and_fresh_repeats_the_trials(tmp_path, planted):
    named = "plan.arms={plain:['attn=mean'],scaled:['attn=additive','fusion_init_scale=0.3']}"
    study = (*TINY, named, "plan.tune=fusion_init_scale", "finetune.steps=1", f"out={tmp_path}")
    for fresh in ("false", "true"):
        plain, scaled = ablations.study(*study, "plan.tune_seeds=[7]", f"fresh={fresh}").results
    assert choices(tmp_path) == {("", "scaled"): 0.3}  # `mean` has no such setting
    assert (plain.arm, scaled.config["attn"]["fusion_init_scale"]) == ("mean", 0.3)
    scales = [
        result_of(trial)["config"]["attn"]["fusion_init_scale"] for trial in tmp_path.glob("pilots/*-seed7-*")
    ]
    assert sorted(scales) == [0.1, 0.3, 0.9]
    assert len(list(tmp_path.glob("replaced/*/*-seed7-*/result.json"))) == 3 and len(planted) == 4


def test_a_failed_trial_holds_its_arm_and_is_tried_again(tmp_path, planted, monkeypatch, capsys):
    study = ("-m", *TINY, "attn=mean", "plan.tune=model.depth", "finetune.steps=1")
    with monkeypatch.context() as patch:
        patch.setattr(
            SkillModule,
            "configure_optimizers",
            lambda module: module.optimizer if len(module.network.blocks) == 1 else 1 / 0,
        )
        assert "1 of 1 runs did not finish" in refusal(train, tmp_path, *study)
    arms("status", tmp_path)
    assert "mean model.depth=3, seed 1000: failed" in capsys.readouterr().out and not planted
    train(tmp_path, *study)
    (found,) = find_study(tmp_path).searches
    assert [(one.value, one.status) for one in found.trials] == [
        (1, "finished"),
        (0, "invalid"),
        (3, "finished"),
    ]


def test_a_number_that_was_typed_as_an_integer_is_never_rounded_to_0(tmp_path, monkeypatch):
    (tmp_path / "scaled.py").write_text(SCALED)
    monkeypatch.chdir(tmp_path)
    words = "task=own", "own.module=scaled", "+own.options={scale:1,depth:1}", *QUICK, "fit.steps=1"
    with pytest.raises(ablations.InputError, match=r"own.options.scale=1\.0"):
        ablations.study(*words, "plan.tune=own.options.scale")
    assert not run_folders(tmp_path / "runs/pilots")
    ablations.study(*words, "plan.tune=own.options.depth")  # which takes no fraction
    assert Trial(0, [], "invalid") in find_study(tmp_path / "runs").searches[0].trials


def test_a_time_or_a_folder_in_a_setting_is_that_of_the_launch_for_every_run_and_trial(tmp_path, monkeypatch):
    (tmp_path / "scaled.py").write_text(SCALED)
    monkeypatch.chdir(tmp_path)
    words = "task=own", "own.module=scaled", "+own.options.depth=1,2", *QUICK, "fit.steps=1", "fit.lr=1e-30"
    with pytest.raises(ablations.InputError, match="only a single run"):
        ablations.study(*words, "out=${hydra:runtime.output_dir}")
    timed = "${hydra:runtime.cwd}/${hydra:runtime.choices.task}/${now:%M%S%f}"
    ablations.study(*words, "plan.tune=fit.lr", f"out={timed}")
    (out,) = (tmp_path / "own").iterdir()
    assert len(run_folders(out)) == 2 and len(run_folders(out / "pilots")) == 6


def test_a_trial_that_raises_once_its_numbers_are_not_finite_has_diverged(tmp_path, monkeypatch):
    (tmp_path / "scaled.py").write_text(SCALED)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ablations.InputError, match="The run diverged"):
        ablations.train("task=own", "own.module=scaled", *QUICK, "fit.lr=1e30")


def test_rungs_come_cheapest_first_and_an_arm_stands_in_every_group(tmp_path, planted, capsys):
    grid = ("attn=less,additive", "fusion_init_scale=0.1,3.0", "plan.by=[fusion_init_scale]")
    ablations.study(*TINY, *grid, LADDER, f"out={tmp_path}")
    study = find_study(tmp_path)
    assert [(one.by, one.rung) for one in study.plan.questions] == [
        (scale, rung) for rung in ("short", "long") for scale in ("0.1", "3.0")
    ]
    assert all(list(group) == ["less", "additive"] for group in study.arms().values())
    assert len(run_folders(tmp_path)) == 6 and "short 1, long 2" in capsys.readouterr().out
    assert {check.name: check.outcome for check in study.checks}["Scale"] == "varies by plan"


def test_a_typed_ladder_replaces_the_files_which_a_smoke_test_shortens(tmp_path):
    (tmp_path / "sweep").mkdir()
    rungs = "{s: [finetune.steps=3], m: [finetune.steps=500], l: [finetune.epochs=90]}"
    (tmp_path / "sweep/mine.yaml").write_text(f"# @package _global_\nplan: {{ladder: {rungs}}}")

    def steps(*overrides):
        points = grid_of(tmp_path, "-cd", tmp_path, "sweep=mine", *overrides).points
        return [point.config.finetune.steps for point in points]

    assert steps("debug=smoke") == [3, 8, 12] and steps() == [3, 500, None]
    assert steps("debug=smoke", "plan.ladder={a:['finetune.steps=50'],b:['finetune.steps=90']}") == [50, 90]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("plan.tune=finetune.rl", "Did you mean finetune.lr"),
        ("plan.tune=ltm.topk", "attn=less selects no tiles"),
        ("plan.tune=data.bands", "no setting of the model or its training"),
        (f"{TUNE} finetune.lr=0.1,0.2", "also sweeps it"),
        (f"{TUNE} finetune.lr=[0.1,0.2]", r"it is \[0.1,0.2\]"),
        ("plan.tune=fusion_init_scale attn=additive", "it is auto"),
        ("plan.tune=finetune.steps plan.match=flops", "undo plan.match"),
        (f"{TUNE} plan.tune_seeds=[0]", "seed 0, which the verdict uses"),
        ("plan.tune_seeds=2", "no use without plan.tune"),
        ("plan.cost=flops", "no use without plan.choose=cheapest"),
        ("plan.choose=cheapest plan.cost=flosp", "Choose from .*flops"),
        ("plan.ladder={a:[]}", "2 to 6 rungs"),
        ("plan.ladder=[a,b]", "a list of overrides for each rung"),
        (f"{LADDER} plan.looks=[3,4]", "plan.ladder cannot be combined with plan.looks"),
        (f"{LADDER} finetune.steps=3", "'short': the command sets finetune.steps too"),
        (f"{LADDER} plan.arms={{a:['finetune.steps=3']}}", "plan.arms sets finetune.steps too"),
        ("plan.ladder={a:[],b:['attn=full']}", "No rung may choose the arm"),
        ("plan.ladder={a:[],b:['trainer.log_every=9']}", "are the same run"),
        ("plan.ladder={a:[],b:['data.bands=4']}", "other data"),
        ("plan.ladder={a:[],b:['ltm.topk=4']}", "'b': No run of this command uses ltm.topk"),
        ("plan.ladder={a:['finetune.steps=9'],b:[]}", "Failed: Ladder"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(tmp_path, overrides, message):
    with pytest.raises(ablations.InputError, match=message):
        ablations.study(*TINY, *overrides.split(), f"out={tmp_path}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("override", [TUNE, LADDER, "plan.choose=best"])
def test_a_single_run_refuses_them(tmp_path, override):
    assert "describes a study. Add -m" in refusal(train, tmp_path, override)
