"""What a run prints: its progress, checks and scores."""

import math
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from rich import progress
from rich.text import Text

from ablations.console import console, plain_table, printable, say
from ablations.errors import InputError
from ablations.store.curves import Point
from ablations.store.records import write_record
from ablations.store.result import Progress, Scores
from ablations.store.study import Check
from ablations.task import Task

STYLES = {
    "failed": "red",
    "estimate": "blue",
    "varies by plan": "cyan",
    "passed": "green",
    "not applicable": "dim",
}


class StageProgress:
    """A bar in a terminal, a line for each validation in a log, and `progress.json` for `arms status`."""

    in_pool = False  # then the study shows the progress of all its runs, from their files

    def __init__(self, run: Path, title: str, begun: Progress, later_steps: int) -> None:
        """`begun` is the run's progress as this stage starts or resumes, and `later_steps` follow it."""
        self.path, self.title, self.begun, self.later_steps = run / "progress.json", title, begun, later_steps
        self.steps, self.shown = begun.steps, ("train/loss", begun.metric)
        self.latest: dict[str, float] = {}
        self.started, self.written = time.monotonic(), 0.0
        self.first: tuple[int, float] | None = None  # a step and its time. The pace leaves out starting up
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[figures]}", markup=False),
        )
        self.bar = progress.Progress(*columns, console=console, refresh_per_second=2)
        self.task = self.bar.add_task(title, total=self.steps, figures="")

    def shown_if(self, wanted: bool) -> AbstractContextManager:
        return self.bar if wanted and console.is_terminal and not self.in_pool else nullcontext()

    def update(self, step: int, points: list[Point]) -> None:
        known, now = len(self.latest), time.monotonic()
        self.latest |= {point.metric: point.value for point in points if point.metric in self.shown}
        figures = "  ".join(f"{metric} {value:z.3f}" for metric, value in self.latest.items())
        self.bar.update(self.task, completed=step, figures=figures)
        validated = any(point.metric == self.shown[1] for point in points)
        if validated and not (console.is_terminal or self.in_pool):
            say(f"{self.title} {step}/{self.steps}  {figures}")
        self.first = first_step, first_time = self.first or (step, now)
        if now - self.written > 1 or step == self.steps or len(self.latest) > known:
            pace = (now - first_time) / (step - first_step) if step > first_step else None
            seconds = (self.begun.seconds or 0) + now - self.started
            left = self.steps - step + self.later_steps
            timed = replace(self.begun, seconds=seconds, seconds_left=pace and pace * left)
            finite = {metric: value for metric, value in self.latest.items() if math.isfinite(value)}
            loss, score = map(finite.get, self.shown)
            write_record(self.path, replace(timed, step=step, loss=loss, score=score))
            self.written = now


def default_style() -> AbstractContextManager:
    """Draw in Matplotlib's default style, whatever `matplotlibrc` lies in the working folder."""
    import matplotlib.style

    return matplotlib.style.context("default")


def show_scores(task: Task, models: Mapping[str, Scores]) -> None:
    """The task's metrics, for the run's arm and then for any simple methods."""
    measures, (arm, *_) = task.schema.glossary.measures, models
    scored = [key.rpartition("/")[2] for key in task.metrics]
    columns = [name for name in dict.fromkeys([*measures, *scored]) if name in scored]
    table = plain_table("", "test set")
    for name in columns:
        unit = f" ({measures[name].unit})" if name in measures and measures[name].unit else ""
        table.add_column(task.schema.glossary.measure_title(name) + unit, justify="right")
    for model, scores in models.items():
        subsets = dict.fromkeys(key.rpartition("/")[0] for key in task.metrics if key in scores)
        for index, prefix in enumerate(subsets):
            row = [f"{scores[key]:z.3f}" if (key := f"{prefix}/{name}") in scores else "" for name in columns]
            where = prefix.partition("/")[2] or "all"
            table.add_row("" if index else model, where, *row, style=None if model == arm else "dim")
    console.print("", table, "")


def show_checks(checks: Iterable[Check]) -> None:
    table = plain_table("Check", "Outcome", "")
    for check in checks:
        outcome = Text(check.outcome, STYLES.get(check.outcome, "yellow"))
        table.add_row(printable(check.name), outcome, printable(check.detail))
    console.print("", table, "", soft_wrap=False)


def require_valid(arm: str, checks: list[Check]) -> list[Check]:
    """Show an operator's checks, and refuse it if one has failed."""
    if checks:
        show_checks(checks)
    if failed := [f"{check.name}: {check.detail}" for check in checks if check.outcome == "failed"]:
        raise InputError("\n".join([f"{arm} failed its checks, so nothing was trained.", *failed]))
    return checks
