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
    results = finished(read_runs(study))
    needed: set[PlannedRun] = set()
    for question in study.plan.questions:
        arms = groups[question.group]
        baseline, reached = arms.pop(base := study.plan.baseline, []), [looks[0]]
        theirs = {run.seed: results.get(run) for run in baseline}
        for label, runs in arms.items():
            differences = [
                difference(results.get(run), theirs.get(run.seed), question.metric) for run in runs
            ]
            last, both = last_look(differences, comparisons, looks, question), {label: runs, base: baseline}
            for look in looks:  # more seeds would not mend what the gate withholds
                so_far = {
                    name: {run.seed: results[run] for run in own[:look] if run in results}
                    for name, own in both.items()
                }
                if look == last or withheld(study, question, so_far):
                    break
            reached.append(look)
            needed.update(runs[: reached[-1]])
        needed.update(baseline[: max(reached)])
    return replace(study, runs=[run for run in study.runs if run in needed])


def difference(ours: Result | None, theirs: Result | None, metric: str) -> float:
    """NaN unless the two make a pair that holds the metric."""
    if ours and theirs and is_pair(ours, theirs):
        return ours.metrics.get(metric, math.nan) - theirs.metrics.get(metric, math.nan)
    return math.nan
