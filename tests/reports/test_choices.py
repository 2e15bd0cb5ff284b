"""`plan.choose`, validation scores, the figures of a study's factors, and the table for a paper."""

import csv
import json
import shlex

import numpy as np
import pytest
from matplotlib.colors import to_hex

import ablations
from ablations.console import console
from ablations.errors import InputError
from ablations.reports import write_report
from ablations.reports.colours import ARM_COLOURS, assign_colours
from tests.commands import arms
from tests.reports.made_up import edit
from tests.reports.planted import arm, around, plant, record_of, with_searches

VALIDATION = {2: 0.7, 4: 0.8, 8: 0.801, 16: 0.83}  # by top-k; dense has 0.8


def topk_study(out, rule, val=VALIDATION, test=None, sign=1, **plan):
    def signed(scores):
        scores = scores if isinstance(scores, list) else around(scores)
        return [score and (score if sign > 0 else 1 - score) for score in scores]

    found = {"dense": arm(signed(0.8), None, {"memory": "dense"}, flops=100, step_seconds=0.1, watts=1)}
    for k, score in val.items():
        overrides, costs = (
            {"memory": "ltm", "ltm.topk": str(k)},
            {"flops": k, "step_seconds": 0.2, "watts": 50 - k},
        )
        found[f"ltm topk={k}"] = arm(signed((test or {}).get(k, score)), signed(score), overrides, **costs)
    return plant(out, {"": found}, "accuracy" if sign > 0 else "mse", choose=rule, **plan)


def chosen(study):
    report = record_of(study)
    return report["choices"][0], " ".join(report["openings"])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("rule", "k"), [("best", 16), ("cheapest", 4)])
def test_the_choice_follows_validation_whatever_test_says(tmp_path, rule, k, sign):
    choice, text = chosen(topk_study(tmp_path, rule, sign=sign))
    assert (choice["arm"], choice["rule"], choice["confirmed"]) == (f"ltm topk={k}", rule, True)
    assert text.startswith(f"Choose ltm topk={k} (memory=ltm ltm.topk={k}):")
    random = np.random.default_rng(0)
    for trial in range(3):
        shuffled = {one: random.random(5).tolist() for one in VALIDATION}
        again, _ = chosen(topk_study(tmp_path / str(trial), rule, test=shuffled, sign=sign))
        assert (again["arm"], again["close"]) == (choice["arm"], choice["close"])


def test_the_cheapest_shows_its_time_and_may_go_by_any_cost(tmp_path):
    assert (
        "FLOPs: 4 against 100. Step time: 200 ms against 100 ms."
        in chosen(topk_study(tmp_path, "cheapest"))[1]
    )
    assert chosen(topk_study(tmp_path / "watts", "cheapest", cost="watts"))[0]["arm"] == "dense"
    choice, text = chosen(topk_study(tmp_path / "none", "cheapest", cost="joules"))
    assert (choice["arm"], choice["confirmed"]) == (None, False) and "has no cost 'joules'" in text


def test_the_best_lists_those_that_cannot_be_told_from_it(tmp_path):
    choice, text = chosen(topk_study(tmp_path, "best", VALIDATION | {8: around(0.829, 9)}))
    assert choice["close"] == ["ltm topk=8"] and "cannot tell it from ltm topk=8." in text


@pytest.mark.parametrize(
    ("rule", "test", "why"),
    [
        ("cheapest", {4: 0.75}, "reaches past the margin"),
        ("best", {16: 0.75}, "reaches past the margin"),
        ("best", {8: 0.9}, "ltm topk=8 is better there"),
    ],
)
def test_a_choice_that_test_does_not_confirm(tmp_path, rule, test, why):
    choice, text = chosen(topk_study(tmp_path, rule, test=test))
    assert choice["arm"] == f"ltm topk={4 if rule == 'cheapest' else 16}" and not choice["confirmed"]
    assert "test does not confirm it" in text and why in text


def test_where_no_arm_qualifies_the_baseline_stays(tmp_path):
    choice, text = chosen(topk_study(tmp_path, "cheapest", {2: 0.7}))
    assert (choice["arm"], choice["seeds_needed"]) == ("dense", None) and text.startswith("Keep dense")
    choice, text = chosen(topk_study(tmp_path / "noisy", "cheapest", {2: around(0.8, 20)}))
    assert choice["arm"] == "dense" and 5 < choice["seeds_needed"] < 1000
    assert (
        f"too few to qualify ltm topk=2, at less cost: a new study needs about {choice['seeds_needed']}"
        in text
    )


def test_one_seed_qualifies_no_arm(tmp_path):
    found = {"dense": arm([0.5], flops=2), "ltm": arm([0.6], flops=1)}
    choice, text = chosen(plant(tmp_path, {"": found}, choose="cheapest"))
    assert choice["arm"] == "dense" and "too few to qualify ltm" in text and "needs at least 3 seeds" in text


@pytest.mark.parametrize(("rule", "failed", "instead"), [("best", 16, 8), ("cheapest", 4, 8)])
def test_an_arm_with_a_failed_run_is_not_chosen(tmp_path, rule, failed, instead):
    study = topk_study(tmp_path, rule, test={failed: [*around(0.9)[:4], None]})
    choice, text = chosen(study)
    assert choice["arm"] == f"ltm topk={instead}" and text.endswith(f": ltm topk={failed}.")
    assert not choice["confirmed"] and f"ltm topk={failed} is incomplete" in text
    edit(study, "dense", 0, status="failed")
    assert not chosen(study)[0]["confirmed"]


def test_the_override_to_paste_has_its_quotes_and_its_learning_rate(tmp_path):
    overrides = {"ltm.tile": "[1,2,2]", "++attn.options.name": "'a b'"}
    study = plant(tmp_path, {"": {"dense": arm(0.5), "mine": arm(0.6, None, overrides)}}, choose="best")
    choice, _ = chosen(with_searches(study, {"mine": {0.03: 0.6, 0.01: 0.5}}))
    assert shlex.split(choice["overrides"]) == [
        "ltm.tile=[1,2,2]",
        "++attn.options.name='a b'",
        "finetune.lr=0.03",
    ]


def test_a_report_on_validation(tmp_path):
    study = topk_study(tmp_path, "best", test=dict.fromkeys(VALIDATION, 0.5))
    arms("report", study.folder, "--metric", "val/accuracy")
    report = json.loads((study.folder / "report.json").read_text())
    assert [one["verdict"] for one in report["comparisons"]] == [
        "worse",
        "equivalent",
        "equivalent",
        "better",
    ]
    assert [one["no_worse"] for one in report["comparisons"]] == [False, True, True, True]
    assert report["verdicts"][0].startswith("On validation accuracy") and not report["choices"]


def legend_of(figure):
    return [" ".join(text.get_text().split()) for text in figure.legends[0].get_texts()]


def test_one_number_gets_a_curve_and_other_arms_are_levels(tmp_path):
    found = {"less": arm(0.5, None, {"attn": "less"})}
    for value, score in {"auto": 0.55, "10": 0.4, "0": 0.3, "0.1": 0.6}.items():
        found[f"additive scale={value}"] = arm(score, None, {"attn": "additive", "++scale": value})
    figure = ablations.load_figures(plant(tmp_path, {"": found}).folder)["quality-against-scale"]
    (axes,) = figure.axes
    curve, less, auto = axes.lines
    assert curve.get_xydata() == pytest.approx(np.array([[0, 0.3], [0.1, 0.6], [10, 0.4]]))
    assert (less.get_ydata()[0], auto.get_ydata()[0]) == pytest.approx((0.5, 0.55))
    assert (axes.get_xscale(), axes.get_xlabel(), axes.get_ylabel()) == ("symlog", "scale", "test accuracy")
    assert legend_of(figure)[:3] == ["additive", "less", "additive scale=auto"]
    assert to_hex(curve.get_color()) == ARM_COLOURS["additive"]


def test_two_keys_get_a_heat_map_and_costs_a_front_with_every_name(tmp_path):
    found = {"dense": arm(0.2, None, {"memory": "dense"}, flops=9)}
    for k, tile, error in [(4, "[1,2]", 0.2), (4, "[2,2]", 0.25), (2, "[1,2]", 0.3), (2, "[2,2]", 0.4)]:
        overrides = {"memory": "ltm", "ltm.topk": str(k), "ltm.tile": tile}
        found[f"ltm topk={k} tile={tile}"] = arm(error, None, overrides, flops=k)
    study = plant(tmp_path, {"": found}, "mse")
    edit(study, "dense", 0, unverified_costs=["flops"])
    figures = ablations.load_figures(tmp_path, rename={"dense": "Dense"})
    axes = figures["heat-map-of-ltm-by-ltm-topk-and-ltm-tile"].axes[0]
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "+0.100", (1, 0): "+0.200", (0, 1): "0.000", (1, 1): "+0.050"}
    assert [np.round(mark.get_center()).tolist() for mark in axes.patches] == [[0, 1]]
    front = figures["quality-against-flops"]
    assert {text.get_text() for text in front.axes[0].texts} == {"Dense", *list(found)[1:]}
    assert front.axes[0].lines[0].get_xydata() == pytest.approx(np.array([[2, 0.3], [4, 0.2]]))
    assert "unverified cost" in legend_of(front) and front.axes[0].get_ylabel() == "test error (m2)"


def test_a_built_in_arm_has_one_colour_in_every_study(tmp_path):
    studies = [["less", "full", "Mine", "axial"], ["Mine", "axial", "Yours", "less"]]
    for index, labels in enumerate(studies):
        colours = assign_colours(plant(tmp_path / str(index), {"": dict.fromkeys(labels, arm([0.5]))}))
        assert len(set(colours.values())) == 4
        assert (colours["less"], colours["axial"]) == (ARM_COLOURS["less"], ARM_COLOURS["axial"])


def test_names_that_print_alike_keep_their_own_rows(tmp_path):
    def twins(gap):
        return {"base": arm(0.5), "new arm": arm(0.5 + gap), "new\u00a0arm": arm(0.5 - gap)}

    report = record_of(plant(tmp_path, {"a b": twins(0.1), "a\tb": twins(0.2)}))
    found = {(one["group"], one["arm"]): one["mean"] for one in report["comparisons"]}
    assert list(found.values()) == pytest.approx([0.1, -0.1, 0.2, -0.2])
    assert ("'a\\tb'", "'new\\xa0arm'") in found


@pytest.fixture
def for_paper(tmp_path):
    def rung(gap):
        close = around(0.499 + gap, 9)
        return {
            "less": arm(0.5, flops=2e6),
            "full k=1": arm(0.5 + gap, flops=4e6),
            "mean": arm(close, flops=1e6),
        }

    study = plant(tmp_path, {"short": rung(0.1), "long": rung(-0.1)}, ladder=True)
    return with_searches(study, {label: {0.03: 0.6, 0.01: 0.5} for label in rung(0)})


def test_the_table_for_a_paper_has_the_best_and_its_ties_in_bold(for_paper):
    write_report(for_paper)
    markdown, latex, sheet = (
        (for_paper.folder / f"paper.{kind}").read_text() for kind in ("md", "tex", "csv")
    )
    assert markdown.splitlines()[2:5] == [
        "| less | 0.500 ± 0.002 | 0.03 | **0.500 ± 0.002** | 0.03 |",
        "| full k=1 | **0.600 ± 0.002** | 0.03 | 0.400 ± 0.002 | 0.03 |",
        "| mean | **0.599 ± 0.014** | 0.03 | 0.399 ± 0.014 | 0.03 |",
    ]
    assert r"\label{tab:planted}" in latex and latex.count(r"\textbf") == 3
    rows = list(csv.DictReader(sheet.splitlines()))
    assert [row["short: accuracy best"] for row in rows] == ["False", "True", "True"]
    assert float(rows[2]["long: accuracy mean"]) == pytest.approx(0.399)


def test_columns_are_picked_and_arms_renamed(for_paper):
    arms("report", for_paper.folder, "--columns", "long,flops,verdict", "--rename", "full k=1=A=B & 100%")
    lines = (for_paper.folder / "paper.md").read_text().splitlines()
    assert (lines[0], lines[3]) == (
        "| Arm | long: FLOPs | long: Verdict |",
        r"| A=B \& 100% | 4.00 M | worse |",
    )
    assert json.loads((for_paper.folder / "report.json").read_text())["comparisons"][0]["arm"] == "full k=1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["flosp"]}, "no column 'flosp'.*flops"),
        ({"rename": {"lss": "A"}}, "Cannot rename 'lss'.*less"),
        ({"rename": {"mean": "less"}}, "a name of its own"),
    ],
)
def test_a_bad_column_or_name_writes_nothing(for_paper, options, message):
    with pytest.raises(InputError, match=message):
        write_report(for_paper, **options)
    assert [path.name for path in for_paper.folder.iterdir()] == ["study.json"]


def test_a_narrow_terminal_breaks_no_key_within_its_name(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "_width", 80)
    found = {
        f"additive fusion_init_scale={scale}": arm(around(0.02 + scale / 1e4), None, {}, flops=1)
        for scale in (1, 3)
    }
    arms("report", plant(tmp_path, {"": found}, "mse").folder)
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert found.keys() <= set(lines)
    assert all("fusion_init_scale" in line for line in lines if "fusion" in line)
    assert any("5/5" in line for line in lines)
