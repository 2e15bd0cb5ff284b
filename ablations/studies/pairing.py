"""Which runs of a study count. That follows from its results, so the looks and the report agree."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ablations.store.result import Result, RunState, read_state
from ablations.store.study import PlannedRun, Study
from ablations.studies.gate import is_pair, withheld

STRAY = "its data differs from that of this arm's other seeds, and of the other arms"


def read_runs(study: Study) -> dict[PlannedRun, RunState]:
    """The state of each planned run. One with neither its seed's nor its arm's usual data is `excluded`."""
    states = {run: read_state(study.folder_of(run)) for run in study.runs}
    for run, state in states.items():
        if state.result and (seed := state.result.seed) != run.seed:
            cause = f"{state.folder / 'result.json'} holds seed {seed}, but the study expects {run.seed}."
            states[run] = RunState(state.folder, "unreadable", f"{cause} Launch the study again.")
    data = {run: digest for run, one in finished(states).items() if (digest := one.fingerprints.data)}
    of_seed: dict[tuple, Counter] = defaultdict(Counter)
    of_arm: dict[tuple, Counter] = defaultdict(Counter)
    for run, digest in data.items():
        of_seed[run.group, run.seed][digest] += 1
        of_arm[run.group, run.label][digest] += 1
    return states | {
        run: RunState(states[run].folder, "excluded", STRAY)
        for run, digest in data.items()
        if of_seed[run.group, run.seed][digest] == 1 < len(of_seed[run.group, run.seed])
        and digest != of_arm[run.group, run.label].most_common(1)[0][0]
    }


def finished(states: Mapping[PlannedRun, RunState]) -> dict[PlannedRun, Result]:
    return {run: one.result for run, one in states.items() if one.result and one.status == "finished"}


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
            gaps = [
                paired_difference(ours.get(run.seed), theirs.get(run.seed), question.metric) for run in runs
            ]
            last = last_look(gaps, comparisons, looks, question)
            for look in looks:  # more seeds would not repair what the gate withholds
                so_far = {label: by_seed(runs[:look]), study.plan.baseline: by_seed(baseline[:look])}
                if look == last or withheld(study, question, so_far):
                    break
            needed.update(runs[:look], baseline[:look])
    return replace(study, runs=[run for run in study.runs if run in needed])


def paired_difference(ours: Result | None, theirs: Result | None, metric: str) -> float:
    """NaN unless the two make a pair that holds the metric."""
    if ours and theirs and is_pair(ours, theirs):
        return ours.metrics.get(metric, math.nan) - theirs.metrics.get(metric, math.nan)
    return math.nan
