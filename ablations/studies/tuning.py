"""`plan.tune`: each arm's pilots, and its judged runs at the value that they choose."""

from dataclasses import replace
from functools import partial
from itertools import count, islice
from statistics import fmean
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from ablations.config.keys import as_typed, flatten, is_under, plain, unknown_key
from ablations.config.rules import POSITIVE
from ablations.config.settings import Settings, resolve
from ablations.errors import InputError
from ablations.runs.revisions import revisions
from ablations.runs.run import Run
from ablations.store.state import read_state
from ablations.store.study import PILOTS, UNTUNED, Plan, Search, Trial
from ablations.studies.grid import Grid
from ablations.studies.planning import INCIDENTAL, GridRun, beside_baselines
from ablations.studies.search import MAX_INTEGER_TRIALS, MAX_TRIALS, MIN_TRIALS, search

FIRST_PILOT_SEED = 1000  # far from a study's own, so that adding seeds keeps the pilots


def with_tuning(plan: Plan, grid: Grid) -> Plan:
    """Refuse a search that makes no sense, and fix its seeds."""
    first = grid.points[0]
    stated, judged = plain(first.config.plan), {point.config.seed for point in grid.points}
    key, seeds = stated.get("tune"), stated.get("tune_seeds")
    if not key:
        if seeds:
            raise InputError("plan.tune_seeds has no use without plan.tune. Set that too, or leave it out.")
        return plan
    if reason := why_untunable(key, grid):
        raise InputError(f"plan.tune={key} cannot be searched: {reason}")
    if not isinstance(seeds, list):
        seeds = list(islice((seed for seed in count(FIRST_PILOT_SEED) if seed not in judged), seeds or 1))
    if both := sorted(judged.intersection(seeds)):
        raise InputError(
            f"plan.tune_seeds has seed {both[0]}, which the verdict uses. Give the pilots others."
        )
    return replace(plan, tune=key, tune_seeds=seeds, varies=list(dict.fromkeys([*plan.varies, key])))


def why_untunable(key: str, grid: Grid) -> str | None:
    first, users = grid.points[0], [point for point in grid.points if uses(point, key)]
    sizes = ["model", first.schema.arm_key]
    if not users:
        unused = first.why_unused(key)
        return f"{unused}." if unused else str(unknown_key(key, flatten(plain(first.config))))
    if is_under(key, [*INCIDENTAL, "trainer", "evaluation", "data"]):
        return "it is no setting of the model or its training."
    if key in grid.swept or key in first.config.plan.by:
        return "the study also sweeps it. Do one or the other."
    if first.config.plan.match and (
        is_under(key, sizes) or key.endswith((".steps", ".epochs", ".batch_size"))
    ):
        return "it would undo plan.match. Leave out one of the two."
    for point in users:
        if not POSITIVE.accepts(value := plain(OmegaConf.select(point.config, key))):
            return f"it is {as_typed(value)}. Give it one number above 0, for the search to start from."
    return None


def describe_tuning(plan: Plan, runs: list[GridRun]) -> str:
    searches, seeds = len(Tuner(plan, runs).arms), plan.tune_seeds or []
    fewest, most = (trials * searches * len(seeds) for trials in (MIN_TRIALS, MAX_TRIALS))
    return (
        f"Before them, {fewest} to {most} pilots choose {plan.tune} for each arm"
        f"{' on each rung' if plan.ladder else ''}, on validation and with seed {', '.join(map(str, seeds))}."
    )


def uses(point: Settings, key: str) -> bool:
    return key in flatten(plain(point.config)) and not point.why_unused(key)


class Standing(NamedTuple):
    """How far the records have brought the searches."""

    searches: list[Search]
    runs: list[GridRun]  # the judged ones. Those of an open search are named as untuned
    pilots: list[GridRun]  # of all trials so far


class Tuner:
    def __init__(self, plan: Plan, runs: list[GridRun]) -> None:
        self.plan, self.key, self.runs = plan, plan.tune or "", runs
        self.arms = [each for each, _ in beside_baselines(plan, runs) if uses(each.settings, self.key)]
        self.built: dict[tuple, GridRun] = {}

    def standing(self) -> Standing:
        pilots: list[GridRun] = []
        searches = {}
        for arm in self.arms:
            place = arm.planned.group, arm.planned.label
            metric, direction = arm.run.chosen_by(arm.run.task.stages[-1])
            start = OmegaConf.select(arm.settings.config, self.key)
            limit = MAX_INTEGER_TRIALS if self.counts_whole(arm.settings) else MAX_TRIALS
            trials, best, at_edge = search(start, direction, partial(self.trial, arm, metric, pilots), limit)
            searches[place] = Search(*place, metric, direction, trials, best.value if best else None, at_edge)
        runs = [
            self.judged(each, searches.get((each.planned.group, each.planned.label))) for each in self.runs
        ]
        return Standing(list(searches.values()), runs, pilots)

    def judged(self, each: GridRun, found: Search | None) -> GridRun:
        if found is None:
            return each
        if found.chosen is None:
            return each._replace(
                planned=replace(each.planned, folder_name=UNTUNED + each.planned.folder_name)
            )
        return self.at(each, found.chosen, each.planned.seed)

    def trial(self, arm: GridRun, metric: str, pilots: list[GridRun], value: float) -> Trial:
        """What the records say of one value. Its pilots are added to `pilots`."""
        if self.counts_whole(arm.settings) and round(value) == 0:
            self.refuse_rounding(arm, value)
            return Trial(0, [], "invalid")
        value = round(value) if self.counts_whole(arm.settings) else float(f"{value:.12g}")
        try:
            own = [self.at(arm, value, seed) for seed in self.plan.tune_seeds or ()]
        except (ValueError, AssertionError):  # an InputError, or how a user's model refuses a value
            if value == OmegaConf.select(arm.settings.config, self.key):
                raise
            return Trial(value, [], "invalid")
        folders = [PILOTS + each.planned.folder_name for each in own]
        pilots += [
            each._replace(planned=replace(each.planned, folder_name=name))
            for each, name in zip(own, folders, strict=True)
        ]
        states = [read_state(arm.run.out / name) for name in folders]
        if any(state.status == "diverged" for state in states):
            return Trial(value, folders, "diverged")
        results = [state.result for state in states if state.result and state.status == "finished"]
        if len(results) < len(states):
            return Trial(value, folders)
        return Trial(
            value, folders, "finished", fmean(result.stages[-1].scores[metric] for result in results)
        )

    def refuse_rounding(self, arm: GridRun, fraction: float) -> None:
        """Refuse a search that was typed as an integer if the model takes the fraction that it wants."""
        try:
            self.at(arm, fraction, arm.planned.seed)
        except (ValueError, AssertionError, TypeError, RuntimeError):  # it really is an integer
            return
        start = OmegaConf.select(arm.settings.config, self.key)
        raise InputError(
            f"plan.tune would try {self.key}={fraction:.2g}, but the value was typed as an integer.\n"
            f"Type it as {self.key}={start}.0."
        )

    def counts_whole(self, settings: Settings) -> bool:
        rule, start = settings.rules.get(self.key), OmegaConf.select(settings.config, self.key)
        return isinstance(start, int) and not (rule and rule.accepts(start / 1))

    def at(self, each: GridRun, value: float, seed: int) -> GridRun:
        """The run with another value and seed, which any setting that interpolates them follows."""
        planned, settings, run = each
        if (place := (planned.group, planned.label, value, seed)) not in self.built:
            changes: dict[str, Any] = {self.key: value, "seed": seed}
            anew = resolve(
                settings.composed.with_overrides({k: (v, as_typed(v)) for k, v in changes.items()})
            )
            anew = replace(anew, name=settings.name, rung=settings.rung, by=settings.by)
            asked, used = flatten(plain(settings.config)), flatten(plain(run.config))
            derived = {key: own for key, own in used.items() if own != asked.get(key)}  # as by plan.match
            other = GridRun(replace(planned, seed=seed), anew, Run.checked(anew, run.hardware, run.group))
            other = other.with_values(derived)
            self.built[place] = other.with_values(revisions(other.run))
        return self.built[place]
