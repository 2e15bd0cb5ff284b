"""`plan.tune`: each arm's tuning trials, and its judged runs at the value that they choose."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count, islice
from statistics import fmean

from omegaconf import OmegaConf

from ablations.config.glossary import Direction
from ablations.config.keys import as_typed, flatten, is_under, plain, unknown_key
from ablations.config.rules import POSITIVE
from ablations.config.settings import Settings, resolve
from ablations.errors import InputError
from ablations.runs.revisions import revisions
from ablations.runs.run import Run
from ablations.store.result import read_state
from ablations.store.study import TRIALS_FOLDER, UNTUNED, Plan, Search, Trial
from ablations.studies.grid import Grid
from ablations.studies.planning import INCIDENTAL, GridRun, beside_baselines

FIRST_TRIAL_SEED = 1000  # far from a study's own, so that adding seeds keeps the trials
FACTOR = 3
MIN_TRIALS, MAX_TRIALS = 3, 12
MAX_INTEGER_TRIALS = 7  # an integer is mostly a size, and each trial triples its cost


def search(
    start: float, direction: Direction, attempt: Callable[[float], Trial], limit: int = MAX_TRIALS
) -> tuple[list[Trial], float | None, bool]:
    """Try the start, a third of it and three times it, and step on while the best lies at an end.

    Returns the trials so far; the best value, once the search has ended; and whether a better may lie beyond.
    """
    trials = {step: attempt(start * FACTOR**step) for step in (0, -1, 1)}
    sign = 1 if direction == "max" else -1
    while all(trial.status != "pending" for trial in trials.values()):
        scores = {step: sign * trial.score for step, trial in trials.items() if trial.score is not None}
        # A tie goes to the value tried first. If all have diverged, the way on is down.
        best = max(scores, key=scores.__getitem__, default=min(trials))
        beyond = [step for step in (best - 1, best + 1) if step not in trials]
        if not beyond or len(trials) == limit:
            at_edge = bool(beyond) or "invalid" in (trials[best - 1].status, trials[best + 1].status)
            return list(trials.values()), trials[best].value if scores else None, at_edge
        trials[beyond[0]] = attempt(start * FACTOR ** beyond[0])
    return list(trials.values()), None, False


def with_tuning(plan: Plan, grid: Grid) -> Plan:
    """Refuse a search that makes no sense, and fix its seeds."""
    stated, judged = plain(grid.points[0].config.plan), {point.config.seed for point in grid.points}
    key, seeds = stated.get("tune"), stated.get("tune_seeds")
    if not key:
        if seeds:
            raise InputError("plan.tune_seeds has no use without plan.tune. Set that too, or leave it out.")
        return plan
    if reason := why_untunable(key, grid):
        raise InputError(f"plan.tune={key} cannot be searched: {reason}")
    if not isinstance(seeds, list):
        seeds = list(islice((seed for seed in count(FIRST_TRIAL_SEED) if seed not in judged), seeds or 1))
    if both := sorted(judged.intersection(seeds)):
        raise InputError(f"plan.tune_seeds has seed {both[0]}, which the verdict uses. Give it others.")
    return replace(plan, tune=key, tune_seeds=seeds, varies=list(dict.fromkeys([*plan.varies, key])))


def why_untunable(key: str, grid: Grid) -> str | None:
    first, users = grid.points[0], [point for point in grid.points if uses(point, key)]
    if not users:
        unused = first.why_unused(key)
        return f"{unused}." if unused else str(unknown_key(key, flatten(plain(first.config))))
    if is_under(key, [*INCIDENTAL, "trainer", "evaluation", "data"]):
        return "it is no setting of the model or its training."
    if key in grid.swept or key in grid.by:
        return "the study also sweeps it. Do one or the other."
    is_budget = key.endswith((".steps", ".epochs", ".batch_size"))
    if first.config.plan.match and (is_budget or is_under(key, ["model", first.schema.arm_key])):
        return "it would undo plan.match. Leave out one of the two."
    for point in users:
        if not POSITIVE.accepts(value := plain(OmegaConf.select(point.config, key))):
            return f"it is {as_typed(value)}. Give it one number above 0, for the search to start from."
    return None


def uses(point: Settings, key: str) -> bool:
    return key in flatten(plain(point.config)) and not point.why_unused(key)


class Tuner:
    """Replays each arm's search from the records of its trials."""

    def __init__(self, plan: Plan, runs: list[GridRun]) -> None:
        self.plan, self.key, self.seeds, self.runs = plan, plan.tune or "", plan.tune_seeds or [], runs
        self.arms = [each for each, _ in beside_baselines(plan, runs) if uses(each.settings, self.key)]
        self.built: dict[tuple, GridRun] = {}

    def describe(self) -> str:
        fewest, most = (trials * len(self.arms) * len(self.seeds) for trials in (MIN_TRIALS, MAX_TRIALS))
        where, seeds = " on each rung" if self.plan.ladder else "", ", ".join(map(str, self.seeds))
        return (
            f"Before them, {fewest} to {most} tuning trials choose {self.key} for each arm{where}, "
            f"on validation and with seed {seeds}."
        )

    def replay(self) -> tuple[list[Search], list[GridRun], list[GridRun]]:
        """The searches, the judged runs, and the runs of all trials so far."""
        searches, tried = {}, list[GridRun]()
        for each in self.arms:
            metric, direction = each.run.chosen_by(each.run.task.stages[-1])
            start, rule = OmegaConf.select(each.settings.config, self.key), each.settings.rules.get(self.key)
            is_integer = isinstance(start, int) and not (rule and rule.accepts(start / 1))
            attempt = partial(self.trial, each, metric, start, is_integer, tried)
            found = search(start, direction, attempt, MAX_INTEGER_TRIALS if is_integer else MAX_TRIALS)
            searches[each.arm] = Search(each.planned.group, each.planned.label, metric, direction, *found)
        return list(searches.values()), [self.judged(one, searches.get(one.arm)) for one in self.runs], tried

    def judged(self, each: GridRun, found: Search | None) -> GridRun:
        if found and found.chosen is not None:
            return self.at(each, found.chosen, each.planned.seed)
        return each.named(UNTUNED + each.name) if found else each

    def trial(
        self, arm: GridRun, metric: str, start: float, is_integer: bool, tried: list, value: float
    ) -> Trial:
        """What the records say of one value. Its runs are added to `tried`."""
        if is_integer and round(value) == 0:
            try:
                self.at(arm, value, arm.planned.seed)
            except (ValueError, AssertionError, TypeError, RuntimeError):  # it really is an integer
                return Trial(0, [], "invalid")
            raise InputError(
                f"plan.tune would try {self.key}={value:.2g}, but the value was typed as an integer.\n"
                f"Type it as {self.key}={start}.0."
            )
        value = round(value) if is_integer else float(f"{value:.12g}")
        try:
            runs = [self.at(arm, value, seed) for seed in self.seeds]
        except (ValueError, AssertionError):  # an InputError, or how a user's model refuses a value
            if value == start:
                raise
            return Trial(value, [], "invalid")
        tried += [each.named(TRIALS_FOLDER + each.name) for each in runs]
        folders = [TRIALS_FOLDER + each.name for each in runs]
        states = [read_state(arm.run.out / name) for name in folders]
        if any(state.status == "diverged" for state in states):
            return Trial(value, folders, "diverged")
        results = [state.result for state in states if state.result and state.status == "finished"]
        if len(results) < len(states):
            return Trial(value, folders)
        return Trial(value, folders, "finished", fmean(one.stages[-1].scores[metric] for one in results))

    def at(self, each: GridRun, value: float, seed: int) -> GridRun:
        """The run with another value and seed, which any setting that interpolates them follows."""
        planned, settings, run = each
        if (each.arm, value, seed) not in self.built:
            changes = {self.key: (value, as_typed(value)), "seed": (seed, str(seed))}
            anew = resolve(settings.composed.with_overrides(changes))
            asked, used = flatten(plain(settings.config)), flatten(plain(run.config))
            derived = {key: item for key, item in used.items() if item != asked.get(key)}  # as by plan.match
            other = GridRun(replace(planned, seed=seed), anew, Run.checked(anew, run.hardware, run.group))
            other = other.with_values(derived)
            self.built[each.arm, value, seed] = other.with_values(revisions(other.run))
        return self.built[each.arm, value, seed]
