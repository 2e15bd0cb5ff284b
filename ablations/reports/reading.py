"""A study's runs and tuning trials, read from their folders. A bad file costs only its own run."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import numpy as np

from ablations.console import printable
from ablations.errors import InputError
from ablations.grouping import grouped
from ablations.store.curves import rows_of
from ablations.store.result import Result, RunState, Scores, read_progress, read_state
from ablations.store.study import PlannedRun, Search, Study
from ablations.studies.pairing import read_runs

CurveName = tuple[str, str]  # stage, metric


class ReportedRun:
    """A run as the report reads it: its names are printable, and its numbers finite."""

    def __init__(self, state: RunState) -> None:
        self.folder, self.status, self.finished = state.folder, state.status, state.status == "finished"
        self.stored = stored = state.result
        self.result = stored if stored and self.finished else Result(status="failed", metrics={})
        self.cause, self.log = printable(state.cause), printable(stored.log if stored else "")
        validation = {key: value for key, value in self.result.validation.items() if key.startswith("val/")}
        self.metrics, self.costs = finite(self.result.metrics | validation), finite(self.result.costs)
        self.curves, self.curves_problem = load_curves(self.folder)
        with suppress(InputError):  # until it has finished, its stages hold its curves
            if not self.finished and (progress := read_progress(self.folder)):
                for name in progress.folders:
                    self.curves |= load_curves(self.folder.parent / name)[0]


class Tuning:
    """One arm's search, with the runs of its trials that have finished."""

    def __init__(self, study: Study, search: Search) -> None:
        self.key, self.search = printable(study.plan.tune or ""), search
        self.sign = 1 if search.direction == "max" else -1
        self.is_open = any(trial.status == "pending" for trial in search.trials)
        self.trials = [trial for trial in search.trials if trial.status in ("finished", "diverged")]
        self.scores = dict(sorted((one.value, one.score) for one in self.trials if one.score is not None))
        states = (read_state(study.out / name) for trial in search.trials for name in trial.folders)
        self.results = [state.result for state in states if state.result and state.status == "finished"]
        references = reference_scores(self.results, search.metric)
        self.references = {name: fmean(scores) for name, scores in references.items()}
        stages = enumerate(stage for result in self.results for stage in result.stages)
        trained = {stage.folder or index: stage for index, stage in stages}.values()  # a shared one once
        self.steps, self.seconds = sum(one.steps for one in trained), sum(one.seconds for one in trained)


def finite(numbers: Scores) -> Scores:
    return {printable(key): float(value) for key, value in numbers.items() if math.isfinite(value)}


def reference_scores(results: list[Result], metric: str) -> dict[str, list[float]]:
    """Each simple reference method's score in each of these runs."""
    methods = (method for result in results for method in result.baselines.items())
    return grouped((printable(name), scores[metric]) for name, scores in methods if metric in finite(scores))


def load_curves(folder: Path) -> tuple[dict[CurveName, np.ndarray], str]:
    """A run's curves, each [points, 2] of step and value, and what is wrong with their file."""
    if not (folder / "curves.csv").exists():
        return {}, ""
    # Steps and values in turn, since a large study has millions of points.
    numbers: dict[CurveName, list[float]] = defaultdict(list)
    try:
        with rows_of(folder) as rows:
            for stage, step, metric, text in rows:
                if math.isfinite(value := float(text)):
                    numbers[stage, metric] += int(step), value
    except InputError as error:
        return {}, printable(str(error))
    return {name: np.array(values, float).reshape(-1, 2) for name, values in numbers.items()}, ""


def load_runs(study: Study) -> dict[PlannedRun, ReportedRun]:
    """Each planned run. Where the study timed its arms together, those times replace the run's."""
    seen: dict[tuple[str, str, int], PlannedRun] = {}
    for planned in study.runs:
        if seen.setdefault((planned.group, planned.label, planned.seed), planned) != planned:
            raise InputError(
                f"{study.folder / 'study.json'} lists two runs for {planned.title}.\n"
                "A seed counts once: launch the study again without repeated seeds."
            )
    runs, groups = {planned: ReportedRun(state) for planned, state in read_runs(study).items()}, study.arms()
    for timed in study.step_times:
        for index, run in enumerate(runs[planned] for planned in groups[timed.group][timed.label]):
            # Each seed gets one round of the timing, and so its noise.
            seconds = {name: rounds[index % len(rounds)] for name, rounds in timed.stages.items()}
            if stages := run.result.stages:
                run.costs["step_seconds"] = float(seconds[stages[-1].name])
                run.costs["train_seconds"] = float(sum(stage.steps * seconds[stage.name] for stage in stages))
    return runs
