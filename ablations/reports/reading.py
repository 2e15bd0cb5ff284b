"""A study's runs, read from their folders. A bad file costs only its own run."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ablations.console import printable
from ablations.errors import InputError
from ablations.store.curves import rows_of
from ablations.store.result import Result, Scores, StageResult, read_progress
from ablations.store.state import RunState, read_state
from ablations.store.study import PlannedRun, Search, Study, Trial
from ablations.studies.pairing import read_runs

CurveName = tuple[str, str]  # stage, metric


@dataclass(frozen=True)
class ReportedRun:
    """A run as the report reads it: its names are printable, and its numbers finite."""

    folder: Path
    status: str
    cause: str = ""
    log: str = ""
    result: Result = field(default_factory=lambda: Result(status="failed", metrics={}))  # if unfinished
    curves: dict[CurveName, np.ndarray] = field(default_factory=dict)  # [points, 2]: step, value
    curves_problem: str = ""

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @cached_property
    def metrics(self) -> Scores:
        """The scores on test, and those of the last validation."""
        validation = {key: value for key, value in self.result.validation.items() if key.startswith("val/")}
        return finite(self.result.metrics | validation)

    @cached_property
    def costs(self) -> Scores:
        return finite(self.result.costs)

    @cached_property
    def environment(self) -> dict[str, str]:
        result, provenance = self.result, self.result.provenance
        git, operator = provenance.git, result.fingerprints.operator
        edits = " with uncommitted changes" if git.diff else ""
        hardware = (f"{v}" if key == "device" else f"{key}: {v}" for key, v in provenance.hardware.items())
        backends = {name for stage in result.stages for name in stage.attention_backends}
        described = {
            "Hardware": ", ".join(hardware),
            "Kernel back end": result.backend,
            "Attention back end": ", ".join(sorted(backends)),
            "Custom operator": operator and f"{result.arm} {operator}",
            "Commit": git.commit and git.commit[:12] + edits,
            "Versions": ", ".join(map(" ".join, provenance.versions.items())),
        }
        return {name: printable(text) for name, text in described.items() if text}


@dataclass(frozen=True)
class Tuning:
    """One arm's search, with the pilots that have finished."""

    key: str
    search: Search
    pilots: list[Result]

    @property
    def trials(self) -> list[Trial]:
        """The trials that were trained."""
        return [trial for trial in self.search.trials if trial.status in ("finished", "diverged")]

    @property
    def scores(self) -> dict[float, float]:
        """Each trial's score by its value, in rising order of the values."""
        return dict(sorted((one.value, one.score) for one in self.trials if one.score is not None))

    @property
    def references(self) -> Scores:
        """The simple methods' scores on validation."""
        scores, metric = defaultdict(list), self.search.metric
        for name, metrics in (one for pilot in self.pilots for one in pilot.baselines.items()):
            if metric in finite(metrics):
                scores[printable(name)].append(metrics[metric])
        return {name: float(np.mean(values)) for name, values in scores.items()}

    @property
    def stages(self) -> list[StageResult]:
        """What the pilots trained. A stage that they share counts once."""
        stages = (stage for pilot in self.pilots for stage in pilot.stages)
        return list({stage.folder or index: stage for index, stage in enumerate(stages)}.values())

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)


def load_tunings(study: Study) -> dict[tuple[str, str], Tuning]:
    """Each arm's search with its pilots, by group and label."""
    tunings = {}
    for search in study.searches:
        states = (read_state(study.out / name) for trial in search.trials for name in trial.pilots)
        pilots = [state.result for state in states if state.result and state.status == "finished"]
        tunings[search.group, search.label] = Tuning(printable(study.plan.tune or ""), search, pilots)
    return tunings


def finite(numbers: Scores) -> Scores:
    return {printable(key): float(value) for key, value in numbers.items() if math.isfinite(value)}


def load_curves(folder: Path) -> tuple[dict[CurveName, np.ndarray], str]:
    """The run's curves, and what is wrong with their file."""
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


def load_run(state: RunState) -> ReportedRun:
    folder, result = state.folder, state.result
    curves, problem = load_curves(folder)
    if result and state.status == "finished":
        return ReportedRun(folder, state.status, result=result, curves=curves, curves_problem=problem)
    log = result.log if result else ""
    with suppress(InputError):  # until it has finished, its stages hold its curves
        for name in progress.folders if (progress := read_progress(folder)) else ():
            curves |= load_curves(folder.parent / name)[0]
    return ReportedRun(folder, state.status, printable(state.cause), printable(log), curves=curves)


def load_runs(study: Study) -> dict[PlannedRun, ReportedRun]:
    seen: dict[tuple[str, str, int], PlannedRun] = {}
    for run in study.runs:
        if seen.setdefault((run.group, run.label, run.seed), run) != run:
            raise InputError(
                f"{study.folder / 'study.json'} lists two runs for {run.title}.\n"
                "A seed counts once: launch the study again without repeated seeds."
            )
    return {run: load_run(state) for run, state in read_runs(study).items()}
