"""The rule of `plan.tune`, the same for every arm. It is given validation scores and nothing else."""

from collections.abc import Callable

from ablations.config.glossary import Direction
from ablations.store.study import Trial

FACTOR = 3
MIN_TRIALS, MAX_TRIALS = 3, 12
MAX_INTEGER_TRIALS = 7  # an integer is mostly a size, and each trial triples its cost


def search(
    start: float, direction: Direction, attempt: Callable[[float], Trial], limit: int = MAX_TRIALS
) -> tuple[list[Trial], Trial | None, bool]:
    """Try the start, a third of it and three times it, and step on while the best lies at an end.

    Returns the trials so far; the best, once the search has ended; and whether a better one may lie beyond.
    """
    trials = {step: attempt(start * FACTOR**step) for step in (0, -1, 1)}
    sign = 1 if direction == "max" else -1
    while all(trial.status != "pending" for trial in trials.values()):
        scores = {step: sign * trial.score for step, trial in trials.items() if trial.score is not None}
        # A tie goes to the value tried first. If all have diverged, the way on is down.
        best = max(scores, key=scores.__getitem__, default=min(trials))
        beyond = [step for step in (best - 1, best + 1) if step not in trials]
        if not beyond or len(trials) == limit:
            barred = any(trials[step].status == "invalid" for step in (best - 1, best + 1) if step in trials)
            return list(trials.values()), trials[best] if scores else None, bool(beyond) or barred
        trials[beyond[0]] = attempt(start * FACTOR ** beyond[0])
    return list(trials.values()), None, False
