"""Two equal arms whose searches choose different values by noise must not be told apart."""

from types import SimpleNamespace

import numpy as np
import pytest

from ablations.store.study import Plan, PlannedRun, Question, Search, Study, Trial
from ablations.studies.gate import why_lucky
from ablations.studies.statistics import decide, estimate
from ablations.studies.tuning import search

QUESTION = Question("", "test/score", "max", 0.0)


def run(test, val):
    return SimpleNamespace(metrics={"test/score": test}, stages=[SimpleNamespace(scores={"val/score": val})])


def verdicts(random, curve, leads, seeds=5, trial_seeds=1, noise=1, shift=0):
    """One study, with and without the gate. An arm scores `curve` of its value's step, its lead and noise.

    The baseline's noise is 1. The other arms have `noise`, and their curve lies `shift` steps further on.
    """
    searches, results = [], {}
    for label, lead in enumerate([0, *leads]):

        def scores(value, size, lead=lead, is_rival=label > 0):
            step = round(np.log(value) / np.log(3)) - shift * is_rival
            return curve(step) + lead + random.normal(scale=noise if is_rival else 1, size=size)

        trials, best, _ = search(1, "max", lambda v: Trial(v, [], "finished", scores(v, trial_seeds).mean()))
        searches.append(Search("", str(label), "val/score", "max", trials, best))
        results[str(label)] = {
            seed: run(*pair) for seed, pair in enumerate(scores(best, (seeds, 2)).tolist())
        }
    plan = Plan([], "0", [], [QUESTION], tune="lr", tune_seeds=list(range(trial_seeds)))
    runs = [PlannedRun(label, "", seed, "") for label in results for seed in range(seeds)]
    study = Study(name="", command="", plan=plan, runs=runs, checks=[], wandb={}, searches=searches)
    baseline, found = results.pop("0"), []
    for label, ours in results.items():
        differences = [
            ours[seed].metrics["test/score"] - baseline[seed].metrics["test/score"] for seed in ours
        ]
        verdict = decide(estimate(differences, len(leads)), seeds, QUESTION)
        found.append((verdict, why_lucky(study, QUESTION, {label: ours, "0": baseline})))
    return found


@pytest.mark.parametrize(("arms", "seeds", "peak"), [(1, 20, 0), (4, 5, 0), (1, 20, 2)])
def test_false_verdicts_stay_at_5_percent_where_the_searches_are_noisy(arms, seeds, peak):
    random, trials = np.random.default_rng(0), 1000
    studies = [verdicts(random, lambda at: -1.5 * abs(at - peak), [0] * arms, seeds) for _ in range(trials)]
    ungated = sum(any(verdict != "inconclusive" for verdict, _ in study) for study in studies)
    gated = sum(any(verdict != "inconclusive" and not cause for verdict, cause in study) for study in studies)
    assert ungated > 100 and gated <= 64  # 5% of 1,000 is 50 ± 7
    causes = [(verdict, cause) for study in studies for verdict, cause in study if cause]
    assert all(verdict in ("better", "worse") and "plan.tune_seeds=4" in cause for verdict, cause in causes)


def test_a_clear_lead_stands_however_flat_the_search():
    random = np.random.default_rng(0)
    assert {verdicts(random, lambda step: 0, [12])[0] for _ in range(100)} == {("better", None)}


def test_a_steady_winner_is_not_held_to_the_noise_of_the_loser():
    random = np.random.default_rng(0)
    found = [verdicts(random, lambda step: -abs(step), [5], noise=0.25)[0] for _ in range(100)]
    assert set(found) == {("better", None)}


def test_more_trial_seeds_decide_between_arms_whose_best_values_lie_far_apart():
    random = np.random.default_rng(0)
    found = [verdicts(random, lambda at: -3 * abs(at), [-8], trial_seeds=64, shift=3)[0] for _ in range(100)]
    assert set(found) == {("worse", None)}
