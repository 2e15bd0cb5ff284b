"""`eval.py` over a study, and at other settings of LTM."""

import json
import shutil

import pytest

import ablations
from tests.commands import QUICK, evaluate, only_run, refusal, result_of, train
from tests.own.folder import write

TINY = ("task=synthetic", *QUICK, "model.depth=1", "evaluation.test_samples=16")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    return ablations.study(
        *TINY, "attn=full,sparse", "ltm.topk=2", "seed=0,1,2", "plan.baseline=full", f"out={out}"
    )


def report_of(out, *overrides):
    evaluate(*overrides, f"out={out}")
    (path,) = out.glob("*/report.json")
    return json.loads(path.read_text())


def test_with_no_change_a_study_gets_its_own_verdicts_marked_as_not_prespecified(study, tmp_path):
    again = report_of(tmp_path, f"run={study.folder}")["comparisons"]
    assert again == [one | {"prespecified": False} for one in study.comparisons]


def test_a_run_on_other_data_than_its_arms_gets_no_verdict_by_being_scored_again(study, tmp_path):
    shutil.copytree(study.folder.parents[1], out := tmp_path / "runs")
    stray = out / study.results[-1].folder.name
    result = result_of(stray)
    result["fingerprints"]["data"] = "other"
    (stray / "result.json").write_text(json.dumps(result))
    (comparison,) = report_of(tmp_path / "eval", f"run={out}", "ltm.topk=1")["comparisons"]
    assert (comparison["n"], comparison["verdict"]) == (2, "too few seeds")


@pytest.mark.plots
def test_each_topk_is_an_arm_and_the_trained_one_has_the_runs_own_scores(study, tmp_path):
    report = report_of(tmp_path, "-m", f"run={study.folder}", "ltm.topk=1,2,99")
    assert [one["arm"] for one in report["comparisons"]] == [f"sparse topk={k}" for k in (1, 2, 99)]
    (folder,) = tmp_path.glob("topk*")
    table = ablations.load_results(folder).set_index(["label", "seed"])
    for own in (one for one in study.results if one.arm == "sparse"):
        fewer, trained, more = (table.loc[f"sparse topk={k}", own.seed] for k in (1, 2, 99))
        assert {name: trained[name] for name in own.metrics} == own.metrics
        assert fewer["test/loss"] != trained["test/loss"] != more["test/loss"]
        assert fewer.flops < trained.flops == own.costs["flops"] < more.flops
    assert {"quality-against-flops.png", "quality-against-ltm-topk.png"} <= {
        path.name for path in (folder / "figures").iterdir()
    }


def test_one_run_takes_another_tile_or_selector(tmp_path):
    train(tmp_path / "runs", "task=video", "model.depth=1")
    run = only_run(tmp_path / "runs")
    report = report_of(tmp_path / "tiles", "-m", f"run={run}", "ltm.tile=[1,1,2],[1,2,2]")
    assert [one["baseline"] for one in report["comparisons"]] == ["ltm tile=[1,2,2]"]  # as it was trained
    evaluate(f"run={run}", "ltm.select=recent")
    (scores,) = run.glob("eval/select_recent-*/scores.json")
    assert json.loads(scores.read_text())["metrics"] != result_of(run)["metrics"]
    assert "see the future" in refusal(evaluate, f"run={run}", "ltm.tile=[4,2,2]")


def test_a_study_is_scored_as_another_sensor_sees_it(tmp_path):
    small = "pretrain.steps=0", "model.depth=1", "finetune.steps=1", "attn=mean,none"
    study = ablations.study(*QUICK, *small, f"out={tmp_path / 'runs'}")
    (comparison,) = report_of(tmp_path / "eval", f"run={study.folder}", "sensor=sentinel2")["comparisons"]
    assert [comparison[key] for key in ("metric", "n", "prespecified")] == ["test/all/miou", 1, False]


@pytest.mark.parametrize(
    ("arm", "override", "message"),
    [
        ("full", "ltm.topk=2", "full does not use ltm.topk"),
        ("sparse", "ltm.topk=0", "ltm.topk=0 is not valid"),
        ("sparse", "ltm.topk=1,2", "Add -m"),
        ("sparse", "+own.options.block=16", "own.options.block is fixed by the trained run"),
        ("sparse", "model.dim=8", "model.dim is fixed by the trained run"),
    ],
)
def test_what_cannot_change_is_refused_with_its_true_reason(study, arm, override, message):
    run = next(one.folder for one in study.results if one.arm == arm)
    assert message in refusal(evaluate, f"run={run}", override)


def test_a_handed_run_is_refused_with_a_command_that_scores_it(tmp_path, monkeypatch, capsys):
    (tmp_path / "author/lab").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "author")
    write()
    shutil.move("toy.py", "lab")
    run = ablations.train("task=own", "own.module=lab.toy", *QUICK).folder
    monkeypatch.chdir(tmp_path)
    variable, *_, override = refusal(evaluate, f"run={run}").splitlines()[1].split()
    monkeypatch.syspath_prepend(variable.removeprefix("PYTHONPATH="))
    evaluate(override)
    assert "These equal the run's own scores" in capsys.readouterr().out
