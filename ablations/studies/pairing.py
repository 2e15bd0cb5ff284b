"""Which runs of a study count, and which two make a pair. The looks and the report share this one rule."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from ablations.store.result import Result
from ablations.store.state import RunState, read_state
from ablations.store.study import PlannedRun, Study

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


def same_data(ours: Result, theirs: Result) -> bool | None:
    first, second = ours.fingerprints.data, theirs.fingerprints.data
    return first == second if first and second else None


def is_pair(ours: Result, theirs: Result) -> bool:
    """Whether two finished runs of one seed count: they do, unless their data is known to differ."""
    return same_data(ours, theirs) is not False
