"""From run folders to verdicts and warnings."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from ablations.errors import InputError
from ablations.reports import write_report
from ablations.reports.factors import fronts
from ablations.reports.findings import analyse
from ablations.reports.report import analysis_of
from ablations.reports.tables import tabulate
from ablations.reports.verdicts import explain, headline
from ablations.reports.wandb_verdict import Verdict
from ablations.reports.wording import Digits, plain
from ablations.store.manifest import TEST
from ablations.store.study import StepTimes, find_study
from ablations.studies.pairing import as_far_as_needed
from tests.reports.made_up import METRIC, SCORES, edit, make_study, run_of


def audited(study):
    analysis = analysis_of(study)
    return {check.name: check.outcome for check in analysis.verification}, analysis.warnings


def front_of(finding, cost):
    """The cost of each dot on the Pareto front's plot."""
    return [dot.cost for drawing in fronts(finding, [cost]) for dot in drawing.arguments[0]]


def manifests(loss, source="c"):
    return {TEST: {"family": "f", "source": source, "numbers": {"the loss": [loss]}}}


def fingerprinted(tmp_path, checks=(), **odd_one):
    """All runs agree, but for seed 2 of `full`."""
    study = make_study(tmp_path, checks=checks)
    for run in study.runs:
        start = {"shared(8,)": f"s{run.seed}", f"{run.label}(4,)": run.label}
        prints = {"data": "d", "batches": f"b{run.seed}", "start": start, "manifests": manifests(1.0)}
        odd = (run.label, run.seed) == ("full", 2)
        edit(study, run.label, run.seed, fingerprints=prints | (odd_one if odd else {}))
    return study


def test_runs_pair_by_seed_and_every_group_counts_in_the_correction(tmp_path):
    study = make_study(tmp_path, groups=("data=a", "data=b"))
    shuffled = [study.runs[index] for index in np.random.default_rng(0).permutation(len(study.runs))]
    for run in study.runs[20:25]:  # an arm that never ran still counts
        shutil.rmtree(study.folder_of(run))
    first, second = analyse(replace(study, runs=shuffled))
    found = first.comparisons["full"].difference
    expected = stats.ttest_rel(SCORES["full"], SCORES["less"]).confidence_interval(1 - 0.05 / 4)
    assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert [finding.comparisons["full"].verdict for finding in (first, second)] == ["better", "too few seeds"]


def test_an_inconclusive_verdict_says_what_it_would_take(tmp_path):
    (finding,) = analyse(make_study(tmp_path))
    assert plain(headline(finding)).endswith(
        "full is better than less; the study cannot tell additive from less."
    )
    reason = explain(finding.comparisons["additive"], finding.digits())
    assert "could have detected a difference of 0.032" in reason
    assert "about 26 seeds to detect one of 0.01" in reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"status": "failed", "cause": "out of memory"}, "failed (out of memory)"),
        ({"status": "diverged", "cause": "the loss is nan"}, "diverged (the loss is nan)"),
        ({"status": "running"}, "interrupted"),
        ({"format": 3}, "Upgrade attn-arms"),
        ({"metrics": {METRIC: "high"}}, "is damaged"),
        ({"metrics": {METRIC: float("nan")}}, "without a finite test/id/miou"),
        ({"metrics": {}}, "without a finite test/id/miou"),
        ({"costs": {"flops": "many"}}, "is damaged"),
        ({"stages": [3]}, "is damaged"),
        ({"fingerprints": "abc"}, "is damaged"),
        ({"seed": 0}, "holds seed 0, but the study expects 1"),
    ],
)
def test_a_bad_run_leaves_its_comparison_incomplete_and_hides_no_other(tmp_path, changes, cause):
    study = make_study(tmp_path)
    edit(study, "additive", 1, **changes)
    (finding,) = analyse(study)
    assert [each.verdict for each in finding.comparisons.values()] == ["better", "incomplete"]
    rest = finding.comparisons["additive"].difference
    assert rest.n == 4
    assert rest.low < rest.mean < rest.high
    (absence,) = tabulate(finding).absences
    assert absence.startswith("additive, seed 1")
    assert cause in absence


def test_a_seed_counts_once(tmp_path):
    study = make_study(tmp_path)
    (finding,) = analyse(replace(study, runs=study.runs * 2))
    assert finding.comparisons["full"].difference.n == 5
    again = replace(study.runs[0], folder_name=study.runs[1].folder_name)
    with pytest.raises(InputError, match="two runs for less, seed 0"):
        analyse(replace(study, runs=[*study.runs, again]))


@pytest.mark.parametrize("question", [{"direction": "up"}, {"margin": -1}, {"margin": "0.01"}])
def test_a_plan_that_cannot_be_judged_is_refused(tmp_path, question):
    path = make_study(tmp_path).folder / "study.json"
    stored = json.loads(path.read_text())
    stored["plan"]["questions"][0] |= question
    path.write_text(json.dumps(stored))
    with pytest.raises(InputError, match=f"study.json is damaged .{next(iter(question))} cannot be"):
        find_study(tmp_path)


def test_a_fair_study_raises_no_alarm_and_an_unrecorded_one_does_not_pass(tmp_path):
    outcomes, warnings = audited(make_study(tmp_path / "fair", steps=1))
    assert (set(outcomes.values()), warnings) == ({"passed"}, [])
    outcomes, _ = audited(make_study(tmp_path / "bare"))
    assert set(outcomes.values()) == {"unverified", "not applicable"}


@pytest.mark.parametrize(
    ("odd_one", "name", "outcome"),
    [
        ({"start": {"shared(8,)": "other"}}, "Start", "failed"),
        ({"batches": "other"}, "Batches", "failed"),
        ({"manifests": manifests(2.0)}, "Code", "failed"),
    ],
)
def test_a_pair_that_fails_the_audit_withholds_its_verdict_everywhere(tmp_path, odd_one, name, outcome):
    study = fingerprinted(tmp_path, **odd_one)
    outcomes, (failure, remedy) = audited(study)
    assert outcomes.pop(name) == outcome
    assert set(outcomes.values()) == {"passed", "not applicable"}
    assert failure.startswith("1 of 10 pairs") and "full (seed 2)" in failure
    assert remedy.startswith("No verdict on full.") and remedy.endswith(f"{study.command} fresh=true")
    found = [(one["verdict"], one["no_worse"]) for one in write_report(study)]
    assert found == [("confounded", False), ("inconclusive", False)]
    for file in ("report.html", "table.md", "table.tex", "table.csv", "paper.md"):
        assert "confounded" in (study.folder / file).read_text(), file
    assert [row[-1] for row in Verdict(analysis_of(study)).rows] == ["baseline", "confounded", "inconclusive"]
    sequential = replace(study, plan=replace(study.plan, looks=[3, 5]))
    assert [len(runs) for runs in as_far_as_needed(sequential).arms()[""].values()] == [5, 3, 5]


def test_other_source_or_other_last_bits_withhold_nothing(tmp_path):
    study = fingerprinted(tmp_path, code=["other"], manifests=manifests(1 + 1e-6, "other"), batches="other")
    edit(study, "full", 2, provenance={"versions": {"torch": "2.11.0"}})
    outcomes, warnings = audited(study)
    assert (outcomes["Code"], outcomes["Batches"], warnings) == ("passed", "unverified", [])
    assert analyse(study)[0].comparisons["full"].verdict == "better"


@pytest.mark.parametrize(("key", "verdict"), [("flips", "better"), ("width", "confounded")])
def test_only_a_setting_of_the_batches_excuses_other_batches(tmp_path, key, verdict):
    study = replace(fingerprinted(tmp_path, batches="other"), batch_keys=["flips"])
    edit(study, "full", 2, config={key: 1})
    assert analyse(study)[0].comparisons["full"].verdict == verdict


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [([0.1, 0.3, 0.5], "untuned"), ([0.1, 0.495, 0.5], "better"), ([0.3, 0.5], "better")],
)
def test_a_list_of_learning_rates_that_ends_while_improving_leaves_its_arm_untuned(tmp_path, scores, verdict):
    study = make_study(tmp_path)
    listed = [{"lr": lr, "status": "finished", "score": score} for lr, score in enumerate(scores, 1)]
    stage = {"name": "finetune", "lr": len(scores), "lr_at_edge": True, "candidates": listed}
    for seed in range(5):
        edit(study, "full", seed, stages=[stage])
    assert analyse(study)[0].comparisons["full"].verdict == verdict


def test_a_difference_that_the_plan_causes_is_no_alarm(tmp_path):
    outcomes, warnings = audited(
        fingerprinted(tmp_path, [("Batches", "varies by plan", "")], batches="other")
    )
    assert (outcomes["Batches"], warnings) == ("varies by plan", [])


def test_runs_on_different_data_are_neither_pooled_nor_compared(tmp_path):
    study = fingerprinted(tmp_path, data="other")
    for seed in range(5):
        edit(study, "additive", seed, fingerprints={"data": "another"})
    (finding,) = analyse(study)
    assert [each.difference.n for each in finding.comparisons.values()] == [4, 0]
    assert SCORES["full"][2] not in finding.arms[1].scores(METRIC)
    assert "its data differs" in tabulate(finding).absences[0]
    assert "saw different data: additive" in audited(study)[1][0]
    assert {each.verdict for each in finding.comparisons.values()} == {"confounded"}
    (planned,) = analyse(replace(study, plan=replace(study.plan, varies=["data"])))
    assert "5 are on different data" in explain(planned.comparisons["additive"], finding.digits())


@pytest.mark.parametrize(
    ("step", "total", "flagged"), [(0.11, 100, False), (0.14, 100, True), (0.2, 100, True), (0.2, 1, False)]
)
def test_step_times_under_a_changing_load_are_withheld(tmp_path, step, total, flagged):
    study = make_study(tmp_path, steps=1)
    edit(study, "full", 2, costs={"step_seconds": step, "train_seconds": total})
    assert ["among an arm's seeds" in warning for warning in audited(study)[1]] == [True] * flagged


@pytest.mark.parametrize(("wait", "flagged"), [(0.09, False), (0.11, True)])
def test_a_long_wait_for_data_in_any_stage_is_a_warning(tmp_path, wait, flagged):
    study = make_study(tmp_path, steps=1)
    stage = {"name": "pretrain", "lr": 0.01, "step_seconds": 1 - wait, "data_wait_seconds": wait}
    edit(study, "full", 2, stages=[stage, {"name": "finetune", "lr": 0.01}])
    assert ["in full (11%)" in warning for warning in audited(study)[1]] == [True] * flagged


@pytest.mark.parametrize(("busy", "flagged"), [(0.81, False), (0.79, True)])
def test_a_gpu_that_waits_for_the_host_is_a_warning(tmp_path, busy, flagged):
    study = make_study(tmp_path, steps=1)
    edit(study, "full", 2, stages=[{"name": "finetune", "lr": 0.01, "step_seconds": 1, "busy_seconds": busy}])
    assert ["In full, the GPU waited" in warning for warning in audited(study)[1]] == [True] * flagged


def test_a_smoke_study_says_that_its_verdicts_mean_nothing(tmp_path):
    study = make_study(tmp_path, steps=1)
    assert not audited(study)[1]
    (warning,) = audited(replace(study, command=f"{study.command} debug=smoke"))[1]
    assert "verdicts mean nothing" in warning


def test_whatever_qualifies_the_verdict_is_a_warning(tmp_path):
    study = make_study(tmp_path, steps=1, checks=[("Scale", "warning", "set by hand")])
    edit(study, "full", 0, provenance={"hardware": {"device": "Another CPU"}})
    edit(study, "full", 3, stages=[{"name": "finetune", "lr": 0.01, "lr_at_edge": True}])
    (run_of(study, "less", 0) / "curves.csv").write_text("stage\nbroken")
    edit(study, "full", 4, config={"callbacks": {"mine": {"_target_": "mine.Noise"}}})
    twins = [replace(run, label="twin") for run in study.runs[:5]]
    study = replace(study, plan=replace(study.plan, seeds=[0, 1, 2]), runs=study.runs + twins)
    expected = [
        "timed on different hardware",
        "Scale check before the study gave a warning: set by hand",
        "fixed seeds 0, 1 and 2, but this launch has seeds 0, 1, 2, 3 and 4",
        "finetune learning rate lay at an end of its list for full (0.01; seed 3)",
        "The runs had different callbacks",
        "The runs of twin are those of less",
        "curves.csv is missing or damaged",
    ]
    for words, warning in zip(expected, audited(study)[1], strict=True):
        assert words in warning


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"backend": "triton"}, "different back ends"), ({"started": "2030-01-02"}, "different times")],
)
def test_stored_times_that_do_not_compare_are_withheld_until_the_arms_are_timed(tmp_path, changes, cause):
    study = make_study(tmp_path, steps=1)
    for run in study.runs:
        recorded = {"backend": "torch", "started": "2030-01-01"} | (changes if run.label == "full" else {})
        edit(study, run.label, run.seed, **recorded)
    (finding,) = analyse(study)
    assert cause in audited(study)[1][0] and not front_of(finding, "step_seconds")
    assert len(front_of(finding, "flops")) == 3
    times = [
        StepTimes("", label, {"pretrain": [9], "finetune": [n, n + 1]}) for n, label in enumerate(SCORES)
    ]
    (finding,) = analyse(replace(study, step_times=times))
    assert front_of(finding, "step_seconds") == [0, 1, 2]


def test_seeds_with_splits_of_their_own_are_pooled(tmp_path):
    study = make_study(tmp_path)
    for run in study.runs:
        edit(
            study,
            run.label,
            run.seed,
            fingerprints={"data": f"{run.seed}"},
            config={"data": {"split_seed": run.seed}},
        )
    edit(study, "full", 2, fingerprints={"data": "other"})
    (finding,) = analyse(study)
    assert [each.difference.n for each in finding.comparisons.values()] == [4, 5]
    assert (
        "own data.split_seed, shared by its arms, so the verdict speaks of new splits"
        in tabulate(finding).caption
    )


@pytest.mark.parametrize(
    ("direction", "level", "flagged"), [("max", 0.5, True), ("max", 0.45, False), ("min", 0.4, True)]
)
def test_a_reference_that_beats_every_arm_is_a_warning(tmp_path, direction, level, flagged):
    study = make_study(tmp_path, direction=direction)
    for run in study.runs:
        edit(study, run.label, run.seed, baselines={"a rule": {METRIC: level}})
    assert ["a simple reference: a rule" in warning for warning in audited(study)[1]] == [True] * flagged


def test_a_report_removes_the_plots_of_the_last_and_no_other_file(tmp_path):
    study = make_study(tmp_path)
    write_report(study)
    figures = study.folder / "figures"
    (figures / "mine.png").touch()
    assert (figures / "paired-differences.pdf").exists()
    shutil.rmtree(tmp_path / "runs")
    write_report(study)
    assert [path.name for path in figures.iterdir()] == ["mine.png"]


def test_no_figure_is_a_negative_zero():
    assert [Digits(3).plain(-1e-4), Digits(3).signed(-1e-4), Digits(3).signed(6e-4)] == [
        "0.000",
        "0.000",
        "+0.001",
    ]


def test_no_name_or_number_is_cut_at_80_columns(tmp_path, capsys):
    labels = ["less", "additive fusion_init_scale=0.00031622777", "sparse topk=128 tile=[16,16,16]"]
    scores = {label: [1234.5 + index, 1200.25, 1290.125] for index, label in enumerate(labels)}
    write_report(make_study(tmp_path, scores, steps=1, margin=1e-4))
    table = capsys.readouterr().out.partition("On test")[0]
    assert all(table.count(label) == 2 for label in labels) and max(map(len, table.splitlines())) <= 80


def test_a_warning_names_its_arms_of_all_groups_at_once(tmp_path):
    study = make_study(tmp_path, groups=("a", "b"))
    for run in study.runs[5:10] + study.runs[20:25]:
        path = study.folder_of(run) / "result.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"unverified_costs": ["flops"]}))
    (warning,) = audited(study)[1]
    assert "FLOPs of full on a and full on b are unverified" in warning


def test_renaming_an_arm_makes_no_new_verdict_in_wandb(tmp_path):
    study, analyses = make_study(tmp_path), []
    first = Verdict(analysis_of(study)).id
    write_report(study, rename={"full": "Ours"}, then=analyses.append)
    assert "Ours" in analyses[0].headlines[0] and Verdict(*analyses).id == first
