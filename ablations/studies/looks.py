"""`plan.looks`: which runs a sequential study needs. That follows from its results, so nothing is stored."""

import math
from dataclasses import replace

from ablations.store.result import Result
from ablations.store.study import PlannedRun, Study
from ablations.studies.gate import withheld
from ablations.studies.pairing import finished, is_pair, read_runs


def as_far_as_needed(study: Study) -> Study:
    """The study with each arm cut to the look that it has reached, and the baseline to the furthest of those.

    A run beyond that does not count, even if another study has finished it.
    """
    if not study.plan.looks:
        return study
    from ablations.studies.statistics import last_look  # SciPy would keep `arms status` waiting

    looks, comparisons, groups = tuple(study.plan.looks), study.count_comparisons(), study.arms()
    results, needed = finished(read_runs(study)), set[PlannedRun]()

    def by_seed(runs: list[PlannedRun]) -> dict[int, Result]:
        return {run.seed: results[run] for run in runs if run in results}

    for question in study.plan.questions:
        theirs = by_seed(baseline := groups[question.group].pop(study.plan.baseline, []))
        needed.update(baseline[: looks[0]])
        for label, runs in groups[question.group].items():
            ours = by_seed(runs)
            gaps = [difference(ours.get(run.seed), theirs.get(run.seed), question.metric) for run in runs]
            last = last_look(gaps, comparisons, looks, question)
            for look in looks:  # more seeds would not repair what the gate withholds
                so_far = {label: by_seed(runs[:look]), study.plan.baseline: by_seed(baseline[:look])}
                if look == last or withheld(study, question, so_far):
                    break
            needed.update(runs[:look], baseline[:look])
    return replace(study, runs=[run for run in study.runs if run in needed])


def difference(ours: Result | None, theirs: Result | None, metric: str) -> float:
    """NaN unless the two make a pair that holds the metric."""
    if ours and theirs and is_pair(ours, theirs):
        return ours.metrics.get(metric, math.nan) - theirs.metrics.get(metric, math.nan)
    return math.nan
