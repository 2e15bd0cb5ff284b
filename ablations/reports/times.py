"""Which times a report may compare. A run's own are of the day, the load and the back end that it had."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from ablations.reports.reading import ReportedRun
from ablations.store.result import EAGER, SHARED_GPU, Result
from ablations.store.study import PlannedRun, Study

UNSTEADY = 1.3  # the slowest seed's step over the fastest's
SHORTEST_TIMED_SECONDS = 10  # start-up blurs the step time of a shorter run

Runs = dict[PlannedRun, ReportedRun]


def with_step_times(study: Study, runs: Runs) -> Runs:
    """The runs with the study's times in place of their own. Each seed gets a round, and so its noise."""
    timed, groups = dict(runs), study.arms()
    for arm in study.step_times:
        for index, place in enumerate(groups[arm.group][arm.label]):
            if (run := runs[place]).finished and run.result.stages:
                steps = [
                    (stage.steps, (rounds := arm.stages[stage.name])[index % len(rounds)])
                    for stage in run.result.stages
                ]
                costs = {"step_seconds": steps[-1][1], "train_seconds": sum(n * each for n, each in steps)}
                timed[place] = replace(run, result=replace(run.result, costs=run.result.costs | costs))
    return timed


def why_untimed(
    study: Study, groups: Mapping[str, Mapping[str, list[PlannedRun]]], runs: Runs
) -> dict[str, str]:
    """For each value of `plan.by`, why its times do not compare; empty if they do.

    Where the study could not time the arms itself, their own times serve only if they took turns.
    """
    rungs: dict[str, list[list[list[Result]]]] = {question.by: [] for question in study.plan.questions}
    for question in [] if study.step_times else study.plan.questions:
        arms = [
            [runs[one].result for one in own if runs[one].finished] for own in groups[question.group].values()
        ]
        rungs[question.by].append(list(filter(None, arms)))
    return {by: why_apart(own) for by, own in rungs.items()}


def why_apart(rungs: list[list[list[Result]]]) -> str:
    """`rungs` holds each arm's finished runs on each rung."""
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
        return f"step times vary by over {UNSTEADY - 1:.0%} among an arm's seeds"
    return "" if all(map(took_turns, rungs)) else "the arms were timed one after another, and not in turns"


def is_unsteady(arm: list[Result]) -> bool:
    """Whether an arm's step times show a changing load. All its seeds do the same work."""
    costs = [run.costs for run in arm if run.costs.get("train_seconds", 0) >= SHORTEST_TIMED_SECONDS]
    steps = [own["step_seconds"] for own in costs if "step_seconds" in own]
    return bool(steps) and max(steps) > UNSTEADY * min(steps)


def took_turns(arms: list[list[Result]]) -> bool:
    """Whether every arm had begun before any had ended. Runs without a date cannot show otherwise."""

    def began(run: Result) -> float:
        return datetime.fromisoformat(run.started).timestamp()

    with suppress(ValueError):
        ends = [max(began(run) + run.costs.get("train_seconds", 0) for run in arm) for arm in arms]
        return max(min(map(began, arm)) for arm in arms) <= min(ends)
    return True
