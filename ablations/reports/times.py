"""Whether the times that runs recorded can be compared. Each depends on its day, load and back end."""

from contextlib import suppress
from datetime import datetime

from ablations.store.result import EAGER, SHARED_GPU, Result

MAX_SLOWDOWN = 1.3  # the slowest seed's step time over the fastest's
MIN_TIMED_SECONDS = 10  # start-up blurs the step time of a shorter run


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
    return "" if all(map(took_turns, rungs)) else "the arms were timed one after another, and not in turns"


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
