"""Trends, compute multipliers and searches, from planted scores."""

import csv
import json
import math

import numpy as np
import pytest

import ablations
from ablations.reports import write_report
from ablations.studies.multipliers import compute_multiplier
from tests.reports.made_up import edit
from tests.reports.planted import arm, around, plant, record_of, with_searches

RUNGS = {"short": 1, "medium": 4, "long": 16}  # their costs
BASE = [0.5, 0.6, 0.7]  # a straight line in log cost


def ladder(out, gaps, base=BASE, measure="accuracy", by=("",), price=1.0, spread=2.0):
    """`full` lies `gaps` above `less`, at `price` times its FLOPs and half its seconds."""
    groups = {
        f"{group} {rung}".strip(): {
            "less": arm(score, train_flops=cost, train_seconds=cost),
            "full": arm(
                around(score + gap, spread if rung == "long" else 1.5),
                train_flops=price * cost,
                train_seconds=cost / 2,
            ),
        }
        for group in by
        for (rung, cost), score, gap in zip(RUNGS.items(), base, gaps, strict=True)
    }
    return plant(out, groups, measure, ladder=True)


def multipliers(report, cost="flops"):
    return [one for one in report["multipliers"] if one["cost"] == cost]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("gaps", "spread", "trend", "words"),
    [
        ([0.05, 0.05, 0.05], 2, "holds", "better on short, medium and long. The verdict holds."),
        ([0, 0, 0], 2, "holds", "equivalent on short, medium and long."),
        ([0.08, 0.05, 0.03], 2, "shrinks", "better on short, medium and long. The gap shrinks."),
        ([-0.08, -0.05, -0.03], 2, "shrinks", "worse on short, medium and long. The gap shrinks."),
        ([-0.03, -0.05, -0.08], 2, "grows", "worse on short, medium and long. The gap grows."),
        ([0, 0.03, 0.08], 2, "grows", "equivalent on short; better on medium and long."),
        ([0.05, -0.05, 0.05], 2, "flips", "better on short and long; worse on medium. The verdict flips."),
        ([0.02, 0.02, 0.02], 40, "unclear", "better on short and medium; inconclusive on long. There is no"),
    ],
)
def test_each_trend_in_either_direction(tmp_path, sign, gaps, spread, trend, words):
    base = BASE if sign > 0 else BASE[::-1]
    study = ladder(
        tmp_path, [sign * gap for gap in gaps], base, "accuracy" if sign > 0 else "mse", spread=spread
    )
    report = record_of(study)
    (found,), (sentence,) = report["trends"], report["openings"]
    assert (found["arm"], found["baseline"], found["trend"]) == ("full", "less", trend)
    assert found["low"] < found["mean"] == pytest.approx(gaps[-1] - gaps[0], abs=1e-9)
    assert sentence.startswith(f"full against less: {words}")


def test_two_rungs_without_a_verdict_say_so_and_doubt_their_straight_line(tmp_path):
    rungs = {
        name: {"less": arm(score, train_flops=cost), "full": arm(around(score, 40), train_flops=cost)}
        for name, score, cost in [("short", 0.5, 1), ("long", 0.7, 4)]
    }
    study = plant(tmp_path, rungs, ladder=True)
    write_report(study)
    text = (study.folder / "table.md").read_text()
    assert text.startswith("full against less: inconclusive on short and long") and "a straight line" in text


def test_each_group_has_its_ladder_and_counts_in_the_correction(tmp_path):
    one, two = (record_of(ladder(tmp_path / str(len(by)), [0.05] * 3, by=by)) for by in ([""], ["a", "b"]))
    assert [(each["group"], each["rung"]) for each in two["comparisons"]] == [
        (group, rung) for group in "ab" for rung in RUNGS
    ]
    assert [each["group"] for each in two["trends"]] == ["a", "b"]
    assert two["trends"][0]["high"] > one["trends"][0]["high"]
    assert two["comparisons"][0]["confidence"] == pytest.approx(1 - 0.05 / 6)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_multiplier_and_both_of_its_bounds(tmp_path, sign):
    gaps, measure = [-0.05 * sign, 0.05 * sign, 0.05 * sign], "accuracy" if sign > 0 else "mse"
    report = record_of(ladder(tmp_path, gaps, BASE[::sign], measure, price=4))
    under, within, over = multipliers(report)
    assert (under["bound"], under["value"], under["low"]) == ("under", pytest.approx(1 / 4), None)
    assert (over["bound"], over["value"], over["high"]) == ("over", pytest.approx(1 / 4), None)
    # Half a rung ahead is worth twice the cost, and the arm pays four times.
    assert within["bound"] is None and within["low"] < within["value"] == pytest.approx(0.5)
    assert within["value"] < within["high"] < 0.55
    assert multipliers(report, "train_seconds")[1]["value"] == pytest.approx(4)
    assert "To match full on medium, less needs 0.50 [" in report["openings"][0]


@pytest.mark.parametrize(
    ("base", "changes", "reason"),
    [
        ([0.5, 0.7, 0.6], {}, "the baseline does not improve"),
        (BASE, {"unverified_costs": ["flops"]}, "the FLOPs are unverified"),
        (BASE, {"costs": {}}, "did not record their training FLOPs"),
        (BASE, {"status": "failed"}, "some runs are unfinished"),
    ],
)
def test_a_multiplier_that_cannot_be_had_gives_its_reason(tmp_path, base, changes, reason):
    study = ladder(tmp_path, [0.05] * 3, base)
    edit(study, "less", 2, **changes)
    report = record_of(study)
    assert all(one["value"] is None and reason in one["reason"] for one in multipliers(report))
    assert reason in report["openings"][0]


@pytest.mark.parametrize(("seeds", "factor"), [(5, 4), (10, 2)])
def test_the_interval_covers_a_true_multiplier(seeds, factor):
    """A power law, with luck that a seed shares among its runs, and more that each run has alone."""
    random, truth, trials = np.random.default_rng(0), 1.5, 400
    costs = np.array([1, factor, factor**2, factor])[:, None].repeat(seeds, 1)
    means = -((costs * np.array([1, 1, 1, truth])[:, None]) ** -0.3)
    found = [
        compute_multiplier(costs, means + random.normal(0, 0.01, seeds) + random.normal(0, 0.01, costs.shape))
        for _ in range(trials)
    ]
    coverage = np.mean([one.low <= truth <= one.high for one in found])
    assert 0.9 <= coverage <= 0.98, coverage
    assert abs(np.mean([math.log(one.value / truth) for one in found])) < 0.02


def test_arms_that_cannot_be_told_apart_get_no_bound_past_1():
    random, costs, bounds = np.random.default_rng(0), np.array([[1], [4], [4]]).repeat(5, 1), []
    for _ in range(1000):
        found = compute_multiplier(
            costs, np.array([[0.5], [0.7], [0.7]]) + random.normal(0, 0.02, costs.shape)
        )
        bounds += [found.value] * (found.bound == "over")
    assert len(bounds) > 400 and np.sum(np.array(bounds) > 1 - 1e-9) <= 35  # a one-sided 2.5% is 25 ± 5


@pytest.mark.parametrize(("edge", "withheld"), [({0.01: 0.7}, True), ({}, False)])
@pytest.mark.parametrize("label", ["less", "full"])
def test_a_search_that_ran_out_withholds_verdict_trend_and_multiplier(tmp_path, label, edge, withheld):
    """One whose best lies beside an invalid value has not run out."""
    study = with_searches(ladder(tmp_path, [0.05] * 3), {label: SEARCH | edge}, at_edge=[label])
    report = record_of(study)
    assert {one["verdict"] for one in report["comparisons"]} == {"untuned" if withheld else "better"}
    assert {one["value"] is None for one in report["multipliers"]} == {withheld}
    assert report["trends"][0]["trend"] == ("unclear" if withheld else "holds")


def test_a_ladders_figure_has_a_line_for_each_arm_and_a_level_for_a_reference(tmp_path):
    study = ladder(tmp_path, [0.05] * 3, price=2)
    for run in study.runs[-10:]:  # the last rung has not begun
        (study.folder_of(run) / "result.json").unlink()
    for run in study.runs[10:15]:
        path = study.folder_of(run) / "result.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"baselines": {"chance": {"test/accuracy": 0.45}}})
        )
    (axes,) = ablations.load_figures(tmp_path)["quality-against-training-flops"].axes
    less, full, chance = axes.lines
    assert less.get_xydata() == pytest.approx(np.array([[1, 0.5], [4, 0.6]]))
    assert full.get_xydata() == pytest.approx(np.array([[2, 0.55], [8, 0.65]]))
    assert (chance.get_ydata()[0], axes.get_xscale()) == (pytest.approx(0.45), "log")


def test_a_ladder_opens_every_form_of_the_report(tmp_path, capsys):
    study = ladder(tmp_path, [0.08, 0.05, 0.03])
    write_report(study)
    (sentence,) = json.loads((study.folder / "report.json").read_text())["openings"]
    assert " ".join(capsys.readouterr().out.split()).startswith(sentence)
    assert (study.folder / "table.md").read_text().startswith("full against less: better on short")
    assert "<em>full</em> against <em>less</em>: better" in (study.folder / "report.html").read_text()
    assert (study.folder / "figures/quality-against-training-flops.pdf").exists()
    rows = list(csv.DictReader((study.folder / "table.csv").read_text().splitlines()))
    assert {row["group"]: float(row["train_flops"]) for row in rows[::2]} == RUNGS
    assert rows[0].keys() >= {"prespecified", "train_flops", "train_seconds"}


SEARCH = {0.03: 0.6, 0.01: 0.5, 0.09: None}


def test_a_search_is_reported_and_its_choice_is_a_column(tmp_path):
    study = with_searches(ladder(tmp_path, [0.05] * 3), {"less": SEARCH, "full": SEARCH | {0.01: 0.7}})
    report = record_of(study)
    assert report["tuning"][0] == {
        **{"group": "", "rung": "short", "arm": "less", "key": "finetune.lr", "tried": [0.03, 0.01, 0.09]},
        **{"scores": [0.6, 0.5, None], "chosen": 0.03, "at_edge": False, "steps": 20, "seconds": 4},
    }
    assert ["luck of the search" in warning for warning in report["cautions"]] == [True]
    for folder in (study.folder, tmp_path):
        table = ablations.load_results(folder)
        assert len(table) == 30 and table["val/accuracy"].notna().all()
        chosen = table.groupby("arm")["chosen/finetune.lr"].unique()
        assert chosen.map(list).to_dict() == {"less": [0.03], "full": [0.01]}
    assert list(ablations.load_results(study.folder)["rung"].unique()) == list(RUNGS)


@pytest.mark.parametrize(
    ("full", "lowest", "marks"),
    [
        ({0.01: 0.61, 0.03: 0.62, 0.09: 0.1}, 0.6, {"off the axis"}),
        ({0.03: 0.1, 0.09: None}, 0.1, {"diverged"}),  # an arm's choice always shows
    ],
)
def test_a_wild_trial_does_not_flatten_a_searchs_plot(tmp_path, full, lowest, marks):
    study = plant(tmp_path, {"": {"less": arm(0.5), "full": arm(0.6)}})
    with_searches(study, {"less": {0.01: 0.6, 0.03: 0.62, 0.09: 0.61}, "full": full}, reference=0.61)
    (axes,) = ablations.load_figures(tmp_path)["tuning"].axes
    assert axes.get_ylim() == pytest.approx((lowest, 0.62), abs=0.03)
    assert axes.get_xlim()[0] < 0.01 and axes.get_xlim()[1] > 0.09
    legend = {text.get_text() for text in axes.figure.legends[0].get_texts()}
    assert legend == {"less", "full", "chance", "chosen"} | marks


@pytest.mark.parametrize(
    ("full", "options", "warning"),
    [
        (SEARCH | {0.01: 0.7}, {"at_edge": ["full"]}, "full still improved where its search ended"),
        (
            {0.03: 0.2, 0.01: 0.1},
            {"reference": 0.3},
            "for full, no trial of finetune.lr beat the best simple reference",
        ),
        ({0.03: 0.501, 0.01: 0.5, 0.09: 0.5}, {}, "within the margin of each other for full."),
        ({0.03: None}, {}, "No trial finished for full,"),
        (None, {}, "tuned unequally: finetune.lr does not apply to full."),
    ],
)
def test_a_doubtful_search_is_a_warning(tmp_path, full, options, warning):
    study = plant(tmp_path, {"": {"less": arm(0.5), "full": arm(0.6)}})
    study = with_searches(study, {"less": SEARCH} | ({"full": full} if full else {}), **options)
    doubt, _ = record_of(study)["cautions"]
    assert warning in doubt


@pytest.mark.parametrize(("rates", "fair"), [([0.1, 0.01], True), ([0.1], False), ([0.3, 0.01], False)])
def test_unequal_lists_of_learning_rates_are_a_warning(tmp_path, rates, fair):
    study = plant(tmp_path, {"": {"less": arm(0.5), "full": arm(0.6)}})
    for run in study.runs:
        candidates = [
            {"lr": lr, "status": "finished"} for lr in (rates if run.label == "less" else [0.1, 0.01])
        ]
        edit(study, run.label, run.seed, stages=[{"name": "finetune", "lr": 0.1, "candidates": candidates}])
    assert any("full tried 2 learning rates" in warning for warning in record_of(study)["cautions"]) != fair
    assert list(ablations.load_results(study.folder)["chosen/finetune.lr"][5:]) == [0.1] * 5
