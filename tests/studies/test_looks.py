"""Sequential studies, and whether a comparison was planned before its scores."""

import csv
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

import ablations
from ablations.errors import InputError
from ablations.reports import write_report
from ablations.reports.findings import analyse
from ablations.reports.warnings import all_warnings
from ablations.store.study import Question, Trial, find_study
from ablations.studies.pairing import as_far_as_needed
from ablations.studies.prespecification import with_late_pairs
from ablations.studies.statistics import critical_value, decide, estimate, last_look, significance
from ablations.studies.tuning import search
from tests.commands import QUICK, arms, grid_of, refusal, run_folders, train
from tests.reports.made_up import METRIC, edit, make_study, run_of

FIVE = (5, 10, 15, 20, 25)
TINY = ("task=synthetic", *QUICK, "model.depth=1", "finetune.steps=1", "trainer.validations=1")


@pytest.mark.parametrize(("looks", "level"), [((9,), 0.05), ((100, 200), 0.0294), ((60, 120, 180), 0.0221)])
def test_with_many_seeds_the_level_is_pococks(looks, level):
    assert significance(1, looks) == pytest.approx(level, rel=0.015)


@pytest.mark.parametrize("looks", [FIVE, (3, 6, 9), tuple(range(3, 21))])
@pytest.mark.parametrize("comparisons", [1, 2, 4])
def test_looks_give_at_most_five_percent_of_false_verdicts(comparisons, looks):
    studies, sizes = 200_000 // comparisons, np.array(looks)
    scores = np.random.default_rng(0).normal(size=(studies, 1 + comparisons, looks[-1]))
    differences = scores[:, 1:] - scores[:, :1]
    sums, squares = (np.cumsum(differences**power, -1)[..., sizes - 1] for power in (1, 2))
    t = sums / np.sqrt((sizes * squares - sums**2) / (sizes - 1))
    false = (abs(t) > [critical_value(n, comparisons, looks) for n in looks]).any((1, 2))
    assert 0.04 < false.mean() <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / studies)

    def is_false(own):
        question = Question("", METRIC, "max", 0.0)
        look = last_look(own, comparisons, looks, question)
        return decide(estimate(own[:look], comparisons, looks), look, question) != "inconclusive"

    assert [any(map(is_false, study)) for study in differences[:200].tolist()] == false[:200].tolist()


@pytest.mark.parametrize("curvature", [0, 0.3, 10])
def test_tuning_adds_no_false_verdicts_on_the_values_that_it_chose(curvature):
    """Two arms of one curve against the learning rate, each searched with noise of its own."""
    random, question, looks, studies = (
        np.random.default_rng(0),
        Question("", METRIC, "max", 0.0),
        FIVE[:3],
        2000,
    )

    def quality(lr):
        return -curvature * (math.log(lr, 3) - 2.25) ** 2

    def tuned():
        _, best, _ = search(1.0, "max", lambda lr: Trial(lr, [], "finished", quality(lr) + random.normal()))
        return quality(best)

    false = 0
    for gap in (tuned() - tuned() for _ in range(studies)):
        differences = random.normal(gap, 2**0.5, looks[-1]).tolist()
        look = last_look(differences, 1, looks, question)
        verdict = decide(estimate(differences[:look], 1, looks), look, question)
        false += (verdict == "better" and gap <= 0) or (verdict == "worse" and gap >= 0)
    assert false / studies <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / studies)


@pytest.fixture
def sequential(tmp_path):
    """`clear` is decided at the first look, `slow` at the second, and `open` never."""
    base, noise = np.linspace(0.4, 0.5, 9), np.resize([0.02, -0.02], 9)
    scores = {
        "less": base,
        "clear": base + 0.3 + noise / 10,
        "slow": base + 0.06 + noise,
        "open": base + 3 * noise,
    }
    study = make_study(tmp_path, {label: values.tolist() for label, values in scores.items()})
    (study := replace(study, plan=replace(study.plan, looks=[3, 6, 9]))).save()
    return study


def test_an_arm_stops_at_its_first_verdict_and_later_runs_do_not_count(sequential, capsys):
    edit(sequential, "clear", 5, metrics={METRIC: -9.0})
    found = [(one["n"], one["verdict"], one["stopped_early"]) for one in write_report(sequential)]
    assert found == [(3, "better", True), (6, "better", True), (9, "inconclusive", False)]
    report = json.loads((sequential.folder / "report.json").read_text())
    assert report["comparisons"][0]["confidence"] == 1 - significance(3, (3, 6, 9))
    assert report["cautions"] == [
        "The mean of an arm that stopped early tends to overstate its effect: clear and slow."
    ]
    arms("status", sequential.folder)
    assert "27 finished; plan.looks has not called for 9 more" in capsys.readouterr().out


def test_a_missing_run_holds_its_arm_at_that_look(sequential):
    shutil.rmtree(run_of(sequential, "open", 4))
    assert {len(runs) for runs in as_far_as_needed(sequential).arms()[""].values()} == {3, 6}
    assert analyse(sequential)[0].comparisons["open"].verdict == "incomplete"


def test_a_look_that_an_earlier_release_never_launched_is_explained(sequential):
    for seed in range(3, 9):
        shutil.rmtree(run_of(sequential, "slow", seed))
    for covers_rules in (False, True):
        study = replace(sequential, covers_rules=covers_rules)
        said = " ".join(all_warnings(study, analyse(study), []))
        assert ("The next look of slow was never launched" in said) is not covers_rules


def test_an_arm_is_held_at_a_look_whose_pairs_the_report_leaves_out(sequential):
    for run in sequential.runs:
        edit(sequential, run.label, run.seed, fingerprints={"data": str(run.label == "slow")})
    assert len(as_far_as_needed(sequential).arms()[""]["slow"]) == 3
    assert analyse(sequential)[0].comparisons["slow"].verdict == "confounded"


def test_a_study_trains_only_the_seeds_that_its_looks_need(tmp_path):
    study = (*TINY, "attn=none,mean", "plan.looks=[3,4]", f"out={tmp_path}")
    (stopped,) = ablations.study(*study, "plan.margin=100").comparisons
    assert (stopped["verdict"], stopped["n"], len(run_folders(tmp_path))) == ("equivalent", 3, 6)
    (continued,) = ablations.study(*study, "plan.margin=0").comparisons
    assert (continued["n"], len(run_folders(tmp_path))) == (4, 8)


def test_looks_and_seeds_must_agree(tmp_path):
    assert len(grid_of(tmp_path, "sweep=abc", "attn=less", "plan.looks=[3,7]").points) == 7
    assert "ends at 6 seeds, but the study has 2" in refusal(
        train, tmp_path, "-m", "seed=0,1", "plan.looks=[3,6]"
    )
    assert "rising numbers" in refusal(train, tmp_path, "-m", "plan.looks=[6,3]")
    assert "plan.looks describes a study" in refusal(train, tmp_path, "plan.looks=[3,6]")


def test_a_plan_written_after_the_scores_says_so_from_then_on(tmp_path):
    def prespecified(*overrides):
        study = ablations.study(*TINY, *overrides, f"out={tmp_path}")
        return [one["prespecified"] for one in study.comparisons]

    assert prespecified("attn=none,mean") == prespecified("attn=none,mean") == [True]
    assert prespecified("attn=none,mean,bands", "plan.baseline=mean") == [True, True]
    assert prespecified("attn=none,mean,bands") == [True, False]
    for fresh in ("false", "true"):
        assert prespecified("attn=none,mean", "plan.metric=test/loss", f"fresh={fresh}") == [False]
    shutil.rmtree(tmp_path / "studies")  # the log of plans remembers
    assert prespecified("attn=none,mean") == [True]


def replanned(study, runs=None, question=None, **plan):
    questions = [replace(one, **question or {}) for one in study.plan.questions]
    changed = replace(study, plan=replace(study.plan, questions=questions, **plan), runs=runs or study.runs)
    return with_late_pairs(replace(changed, folder=study.folder.with_name("later")))


@pytest.mark.parametrize(
    "change",
    [
        {"question": {"margin": 5}},
        {"question": {"direction": "min"}},
        {"looks": [3, 5]},
        {"ladder": {"short": ["finetune.steps=1"], "long": []}},
        {"choose": "best"},
    ],
)
def test_a_rule_that_changes_after_the_scores_is_not_prespecified(tmp_path, change):
    study = make_study(tmp_path)
    assert analyse(replanned(study, cost="flops"))[0].prespecified
    assert analyse(replanned(study, **change))[0].prespecified is False
    shutil.rmtree(tmp_path / "runs")
    assert analyse(replanned(study, **change))[0].prespecified


def test_scores_that_were_set_aside_are_still_known(tmp_path):
    study = make_study(tmp_path)
    (tmp_path / "replaced/earlier").mkdir(parents=True)
    (tmp_path / "runs").rename(tmp_path / "replaced/earlier/runs")
    assert analyse(replanned(study, question={"margin": 5}))[0].prespecified is False


def test_seeds_and_arms_may_change_only_before_the_scores(tmp_path):
    def cautions(study):
        return " ".join(all_warnings(study, analyse(study), []))

    study = make_study(tmp_path)
    assert "Not prespecified: full" in cautions(replanned(study, study.runs[:10]))
    replace(study, runs=[run for run in study.runs if run.seed < 3]).save()
    added = cautions(replanned(study, seeds=[0, 1, 2]))
    assert "Not prespecified: full and additive" in added and "The plan fixed seeds 0, 1 and 2" in added
    shutil.rmtree(tmp_path / "runs")
    assert not cautions(replanned(study, seeds=[0, 1, 2]))


@pytest.mark.parametrize("flags", [("--metric", "test/id/loss"), ("--baseline", "full")])
def test_every_form_of_a_report_on_another_question_says_so(tmp_path, flags, capsys):
    folder = make_study(tmp_path, steps=1).folder
    arms("report", folder, *flags)
    first = json.loads((folder / "report.json").read_text())["comparisons"][0]
    expected = ("full", "better") if "--metric" in flags else ("less", "worse")
    assert (first["arm"], first["verdict"], first["prespecified"]) == (*expected, False)
    texts = [(folder / name).read_text() for name in ("report.html", "table.md", "table.tex")]
    for text in (*texts, capsys.readouterr().out):
        assert "Not prespecified" in text and "fixed beforehand" not in text
    assert [row["prespecified"] for row in csv.DictReader((folder / "table.csv").open())][:2] == ["", "False"]
    assert all(one["prespecified"] for one in write_report(find_study(folder), METRIC, "less"))


@pytest.mark.parametrize(
    "asked", [{"metric": "test/id/f1"}, {"metric": "test/none/oa"}, {"baseline": "lass"}]
)
def test_a_question_that_the_runs_cannot_answer_writes_nothing(tmp_path, asked):
    study = make_study(tmp_path)
    with pytest.raises(InputError, match="Name "):
        write_report(study, **asked)
    assert [path.name for path in study.folder.iterdir()] == ["study.json"]
