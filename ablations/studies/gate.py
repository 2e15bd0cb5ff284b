"""The gate before every verdict, choice and multiplier: was the comparison fair, and was each arm tuned?"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from statistics import fmean, stdev
from typing import NamedTuple

from ablations.config.keys import flatten, is_under
from ablations.store.manifest import difference
from ablations.store.result import EAGER, SHARED_GPU, Result, Scores
from ablations.store.study import Question, Study

Results = Mapping[int, Result]  # an arm's finished runs, by seed
MIN_SEARCHED_RATES = 3  # a shorter list of learning rates has only ends
MAX_SLOWDOWN = 1.3  # the slowest seed's step time over the fastest's
MIN_TIMED_SECONDS = 10  # start-up blurs the step time of a shorter run


class Withheld(NamedTuple):
    verdict: str  # confounded or untuned
    cause: str  # with its remedy


def same_data(ours: Result, theirs: Result) -> bool | None:
    first, second = ours.fingerprints.data, theirs.fingerprints.data
    return first == second if first and second else None


def same_digests(ours: Result, theirs: Result, pairs: list[tuple[str, str]]) -> bool | None:
    """Whether digests of exact bits agree. Across platforms, their differing proves nothing."""
    if all(first == second for first, second in pairs):
        return True if pairs else None
    platforms = {name for run in (ours, theirs) for stage in run.stages for name in stage.platforms}
    machines = [(run.provenance.versions, run.provenance.hardware) for run in (ours, theirs)]
    return False if len(platforms) < 2 and machines[0] == machines[1] else None


def same_initial_weights(ours: Result, theirs: Result) -> bool | None:
    first, second = ours.fingerprints.initial_weights, theirs.fingerprints.initial_weights
    return same_digests(ours, theirs, [(first[name], second[name]) for name in first.keys() & second])


def same_batches(ours: Result, theirs: Result) -> bool | None:
    """Whether two runs had the same batches: the first two, and all those of stages of equal length."""
    first, second = ours.fingerprints, theirs.fingerprints
    pairs = [
        (own, second.consumed[stage]) for stage, own in first.consumed.items() if stage in second.consumed
    ]
    pairs += [(first.batches, second.batches)] if first.batches and second.batches else []
    return same_digests(ours, theirs, pairs)


def same_code(run: Result, first: Result) -> bool | None:
    """Whether a run's manifests are those of its arm's first seed. One launch measured all arms' first."""
    ours, theirs = run.fingerprints.manifests, first.fingerprints.manifests
    comparable = [part for part in ours if part in theirs and ours[part].family == theirs[part].family]
    if any(difference(theirs[part], ours[part]) for part in comparable):
        return False
    return True if len(ours) > len(run.stages) and all(one.measured for one in ours.values()) else None


# Each test answers None where the runs did not record enough to tell.
PAIR_TESTS: dict[str, Callable[[Result, Result], bool | None]] = {
    "Data": same_data,
    "Start": same_initial_weights,
    "Batches": same_batches,
}
FAILURES = {
    "Data": "saw different data",
    "Start": "started from different weights",
    "Batches": "saw different batches",
    "Code": "were made by code that behaves differently",
}


def audit(name: str, ours: Results, theirs: Results) -> dict[int, bool | None]:
    """Whether each pair passes the audit of this name, by seed."""
    seeds = [seed for seed in ours if seed in theirs]
    if name in PAIR_TESTS:
        return {seed: PAIR_TESTS[name](ours[seed], theirs[seed]) for seed in seeds}
    answers = {seed: [same_code(arm[seed], arm[seeds[0]]) for arm in (ours, theirs)] for seed in seeds}
    return {seed: min(both, key=[False, None, True].index) for seed, both in answers.items()}


def is_planned(study: Study, name: str, ours: Result, theirs: Result) -> bool:
    """Whether the plan gives two runs a reason to fail this audit."""
    first, second, tuned = flatten(ours.config), flatten(theirs.config), study.plan.tune or ""
    differing = [key for key in first.keys() | second if first.get(key) != second.get(key)]
    foreseen = any(one.name == name and one.outcome in ("varies by plan", "warning") for one in study.checks)
    match name:
        case "Data":
            return any(is_under(key, ["data"]) for key in study.plan.varies)
        case "Start":  # the checks saw only the value that a search began with
            return foreseen or (tuned in differing and not tuned.endswith(".lr"))
        case "Batches" if study.batch_keys is not None:
            return any(is_under(key, study.batch_keys) for key in differing)
    return name == "Batches" and foreseen


def confounds(study: Study, name: str, ours: Results, theirs: Results) -> list[int]:
    """The seeds whose pairs fail this audit for no reason of the plan's."""
    failed = [seed for seed, passes in audit(name, ours, theirs).items() if passes is False]
    return [seed for seed in failed if not is_planned(study, name, ours[seed], theirs[seed])]


def why_untuned(study: Study, question: Question, label: str, runs: Results) -> str | None:
    """Why an arm may be far from its best: its search or its list of learning rates ended too soon."""
    for search in study.searches:
        if (search.group, search.label) == (question.group, label) and search.is_open_ended:
            key = study.plan.tune
            return f"{label} still improved where its search ended. Start it there: {key}={search.chosen!r}"
    stages = [run.stages[-1] for run in runs.values() if run.stages]
    if len({stage.lr for stage in stages}) != 1 or not all(stage.lr_at_edge for stage in stages):
        return None
    gains = []  # over the next rate in the list, on validation
    for stage in stages:
        listed = sorted(stage.candidates, key=lambda candidate: abs(candidate.lr - stages[0].lr))
        if len(listed) >= MIN_SEARCHED_RATES and listed[0].score is not None and listed[1].score is not None:
            gains.append(abs(listed[0].score - listed[1].score))
    if gains and fmean(gains) > question.margin:
        key = f"{stage.name}.lr"
        return f"{label} still improved at {key}={stage.lr:g}. Widen that list, or use plan.tune={key}"
    return None


def why_lucky(study: Study, question: Question, arms: Mapping[str, Results]) -> str | None:
    """Why a win may be the luck of the searches, which can give two equal arms values that really differ.

    So at the value nearest the winner's, the loser's trial must be worse by a t test: than its own best
    trial, than the winner's trial there, or than the winner's runs there. Equal arms would be none of these.
    """
    searches = {one.label: one for one in study.searches if one.group == question.group and one.label in arms}
    if len({one.chosen for one in searches.values()}) < 2:
        return None
    from ablations.studies.statistics import critical_value, decide, estimate  # SciPy is slow to import

    (label, ours), (baseline, theirs) = arms.items()
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    on_test = paired_differences([(a.metrics, b.metrics) for a, b in pairs], question.metric)
    n, comparisons, looks = len(on_test), study.count_comparisons(), tuple(study.plan.looks or ())
    planned = n if n in looks else len(study.arms()[question.group][label])
    verdict = decide(estimate(on_test, comparisons, looks), planned, question)
    if verdict not in ("better", "worse") or not stdev(on_test):
        return None
    winner, loser = (searches[name] for name in (arms if verdict == "better" else (baseline, label)))
    metric, sign, value = loser.metric, 1 if loser.direction == "max" else -1, winner.chosen or 0
    on_validation = paired_differences([(a.stages[-1].scores, b.stages[-1].scores) for a, b in pairs], metric)
    nearest = min(loser.trials, key=lambda trial: (trial.value == loser.chosen, abs(trial.value - value)))
    if nearest.score is None or len(on_validation) < n:
        return None
    rivals = [*loser.trials, *(trial for trial in winner.trials if trial.value == nearest.value)]
    gap = max(sign * (trial.score - nearest.score) for trial in rivals if trial.score is not None)
    scores = [pair[verdict == "worse"].stages[-1].scores[metric] for pair in pairs]  # the winner's
    lead = sign * (fmean(scores) - nearest.score) if nearest.value == value else 0
    critical = critical_value(n, comparisons * len(loser.trials))  # any of them may have misled
    trial_seeds = len(study.plan.tune_seeds or [0])
    gap_error = stdev(on_validation) * math.sqrt(1 / trial_seeds)
    if gap > critical * gap_error or lead > critical * stdev(scores) * math.sqrt(1 / n + 1 / trial_seeds):
        return None
    return (
        f"{loser.label} may have lost by the noise of its search, which could not tell {study.plan.tune}="
        f"{loser.chosen:.3g} from {nearest.value:.3g}. Add trial seeds: plan.tune_seeds={4 * trial_seeds}"
    )


def paired_differences(pairs: list[tuple[Scores, Scores]], metric: str) -> list[float]:
    return [ours[metric] - theirs[metric] for ours, theirs in pairs if metric in ours and metric in theirs]


def withheld(
    study: Study, question: Question, arms: Mapping[str, Results], has_strays: bool = False
) -> Withheld | None:
    """Why two arms, given by label, get no verdict. A stray is a run that is `excluded` for its data."""
    for name, failure in FAILURES.items():
        if (seeds := confounds(study, name, *arms.values())) or (has_strays and name == "Data"):
            where = f" of seed {', '.join(map(str, seeds))}" if seeds else ""
            fix = f"Train them again: {study.command} fresh=true"
            return Withheld("confounded", f"The runs{where} {failure}. {fix}")
    causes = (why_untuned(study, question, label, runs) for label, runs in arms.items())
    cause = next(filter(None, causes), None) or why_lucky(study, question, arms)
    return Withheld("untuned", cause) if cause else None


def why_apart(rungs: list[list[list[Result]]]) -> str:
    """Why these times do not compare; empty if they do. `rungs` has each arm's finished runs on each rung."""
    every = [run for arms in rungs for arm in arms for run in arm]
    if len({str(run.provenance.hardware) for run in every if run.provenance.hardware}) > 1:
        return "the runs were timed on different hardware"
    if len({run.backend for run in every} - {None}) > 1:
        return "the runs were timed on different back ends"
    modes = {mode for run in every for stage in run.stages for mode in stage.modes or [EAGER]}
    if any(SHARED_GPU in mode for mode in modes):
        return "runs were timed side by side on one GPU"
    if len(modes) > 1:
        return f"the runs were timed in different modes ({'; '.join(sorted(modes))})"
    if any(is_unsteady(arm) for arms in rungs for arm in arms):
        return f"step times vary by over {MAX_SLOWDOWN - 1:.0%} among an arm's seeds"
    return "" if all(map(took_turns, rungs)) else "the arms ran at different times, maybe under other loads"


def is_unsteady(arm: list[Result]) -> bool:
    """Whether an arm's step times show a changing load. All its seeds do the same work."""
    costs = [run.costs for run in arm if run.costs.get("train_seconds", 0) >= MIN_TIMED_SECONDS]
    steps = [cost["step_seconds"] for cost in costs if "step_seconds" in cost]
    return bool(steps) and max(steps) > MAX_SLOWDOWN * min(steps)


def took_turns(arms: list[list[Result]]) -> bool:
    """Whether every arm had begun before any had ended. Runs without a date cannot show otherwise."""

    def began(run: Result) -> float:
        return datetime.fromisoformat(run.started).timestamp()

    with suppress(ValueError):
        ends = [max(began(run) + run.costs.get("train_seconds", 0) for run in arm) for arm in arms]
        return max(min(map(began, arm)) for arm in arms) <= min(ends)
    return True


def is_pair(ours: Result, theirs: Result) -> bool:
    """Whether two finished runs of one seed count: they do, unless their data is known to differ."""
    return same_data(ours, theirs) is not False
