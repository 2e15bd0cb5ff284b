"""Which runs of a study count, and which two make a pair. The looks and the report share this one rule."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from ablations.store.result import Result
from ablations.store.state import RunState, read_state
from ablations.store.study import PlannedRun, Study

STRAY = "its data differs from that of this arm's other seeds, and of the other arms"


def read_run(study: Study, run: PlannedRun) -> RunState:
    state = read_state(folder := study.folder_of(run))
    if state.result and state.result.seed != run.seed:
        cause = f"{folder / 'result.json'} holds seed {state.result.seed}, but the study expects {run.seed}."
        return RunState(folder, "unreadable", f"{cause} Launch the study again.")
    return state


def read_runs(study: Study) -> dict[PlannedRun, RunState]:
    """The state of each planned run.

    One whose data is neither its seed's nor its arm's usual is `excluded`.
    """
    states = {run: read_run(study, run) for run in study.runs}
    data = {run: own for run, one in finished(states).items() if (own := one.fingerprints.data)}
    of_seed: dict[tuple, Counter] = defaultdict(Counter)
    of_arm: dict[tuple, Counter] = defaultdict(Counter)
    for run, own in data.items():
        of_seed[run.group, run.seed][own] += 1
        of_arm[run.group, run.label][own] += 1
    return states | {
        run: RunState(states[run].folder, "excluded", STRAY)
        for run, own in data.items()
        if of_seed[run.group, run.seed][own] == 1 < len(of_seed[run.group, run.seed])
        and own != of_arm[run.group, run.label].most_common(1)[0][0]
    }


def finished(states: Mapping[PlannedRun, RunState]) -> dict[PlannedRun, Result]:
    return {run: one.result for run, one in states.items() if one.result and one.status == "finished"}


def same_data(ours: Result, theirs: Result) -> bool | None:
    first, second = ours.fingerprints.data, theirs.fingerprints.data
    return first == second if first and second else None


def is_pair(ours: Result, theirs: Result) -> bool:
    """Whether two finished runs of one seed count: they do, unless their data is known to differ."""
    return same_data(ours, theirs) is not False
