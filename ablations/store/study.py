"""`study.json`: what a study planned, and which runs make it up."""

import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from ablations.config.glossary import Direction, Glossary
from ablations.console import counted, listing, printable
from ablations.errors import InputError
from ablations.grouping import distinct
from ablations.store.records import read_record, write_record
from ablations.store.result import count_statuses, read_state

TRIALS_FOLDER = "pilots/"  # under `out`
UNTUNED = "untuned-"  # before the name of a run whose search has not chosen; no such folder exists

# The most severe first.
Outcome = Literal["failed", "warning", "unverified", "varies by plan", "estimate", "passed", "not applicable"]


@dataclass(frozen=True)
class Question:
    """One set of comparisons against the baseline. A plan asks one for each value of `by` and each rung."""

    group: str  # the values of the plan's `by` keys, and then the rung's name; or ""
    metric: str
    direction: Direction
    margin: float
    rung: str | None = None

    @property
    def by(self) -> str:
        """The group without its rung, which the questions of one ladder have in common."""
        return self.group.removesuffix(self.rung).rstrip() if self.rung else self.group

    @property
    def sign(self) -> int:
        """Turns a difference of scores into an advantage."""
        return 1 if self.direction == "max" else -1

    def __post_init__(self) -> None:
        if not 0 <= self.margin < math.inf:
            raise ValueError(f"margin cannot be {self.margin}")


@dataclass(frozen=True)
class Plan:
    varies: list[str]  # config keys
    baseline: str  # a label
    seeds: list[int]  # as the study's file planned them, whichever were launched
    questions: list[Question]
    looks: list[int] | None = None  # after how many seeds the study is judged, if more than once
    tune: str | None = None  # the key that is searched for each arm
    tune_seeds: list[int] | None = None  # those of the tuning trials
    ladder: dict[str, list[str]] | None = None  # each rung's overrides, cheapest first
    choose: Literal["best", "cheapest"] | None = None
    cost: str | None = None  # what `cheapest` minimises


@dataclass(frozen=True)
class PlannedRun:
    label: str
    group: str
    seed: int
    folder_name: str = field(metadata={"key": "run"})  # under `out`

    @property
    def title(self) -> str:
        group = f" on {self.group}" if self.group else ""
        return printable(f"{self.label}{group}, seed {self.seed}")


@dataclass(frozen=True)
class Trial:
    """One value of a search. A value that the settings do not allow is `invalid`, and has no runs."""

    value: float
    folders: list[str] = field(metadata={"key": "pilots"})  # under `out`, one for each of `tune_seeds`
    status: Literal["finished", "diverged", "invalid", "pending"] = "pending"
    score: float | None = None  # on validation, as a mean over its runs


@dataclass(frozen=True)
class Search:
    """`plan.tune` for one arm of one group, as far as it has come."""

    group: str
    label: str
    metric: str  # of validation
    direction: Direction
    trials: list[Trial]  # in the order in which they were tried
    chosen: float | None = None  # None until it ends, and if every trial diverged
    at_edge: bool = False

    @property
    def is_open_ended(self) -> bool:
        """Whether it ran out of trials while still improving, as opposed to meeting an invalid value."""
        values = [trial.value for trial in self.trials]
        return self.at_edge and self.chosen in (min(values), max(values))


@dataclass(frozen=True)
class StepTimes:
    """The seconds of an arm's steps, measured in turn with all other arms."""

    group: str
    label: str
    stages: dict[str, list[float]]  # one for each round


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Outcome
    detail: str

    def __post_init__(self) -> None:
        if self.outcome not in get_args(Outcome):
            raise ValueError(f"The outcome of {self.name} must be one of {get_args(Outcome)}")


@dataclass(frozen=True, kw_only=True)
class Study:
    folder: Path = field(default=Path(), metadata={"key": None})  # <out>/studies/<name>-<hash>
    name: str
    command: str  # repeats the study, quoted for a shell
    plan: Plan
    runs: list[PlannedRun] = field(metadata={"key": "cells"})
    checks: list[Check]
    wandb: dict[str, Any]  # that section of its config
    glossary: Glossary = field(default_factory=lambda: Glossary({}))  # so a report needs no task's code
    groups: dict[str, dict[str, str]] = field(default_factory=dict)  # each one's keys, with their values
    cautions: list[str] | None = None  # the task's own
    late_pairs: list[str] | None = None  # those that had finished before any plan compared them
    undated_pairs: list[str] = field(default_factory=list)  # those of which that is not known
    # Whether those two cover all of the plan's rules, and not just its metric.
    covers_rules: bool = field(default=False, metadata={"key": "heeds_rules"})
    factors: dict[str, dict[str, str]] = field(default_factory=dict)  # label -> the overrides that make it
    searches: list[Search] = field(default_factory=list)
    batch_keys: list[str] | None = None  # the settings that may change the batches
    step_times: list[StepTimes] = field(default_factory=list)

    @property
    def out(self) -> Path:
        return self.folder.parent.parent

    def folder_of(self, run: PlannedRun) -> Path:
        return self.out / run.folder_name

    def trial_runs(self) -> list[PlannedRun]:
        """The runs of all tuning trials so far, each labelled with its value."""
        return [
            PlannedRun(f"{search.label} {self.plan.tune}={trial.value:.3g}", search.group, seed, name)
            for search in self.searches
            for trial in search.trials
            for seed, name in zip(self.plan.tune_seeds or (), trial.folders, strict=False)
        ]

    def heading(self, group: str) -> str:
        return " ".join(f"{key}={value}" for key, value in self.groups.get(group, {}).items()) or group

    def arms(self) -> dict[str, dict[str, list[PlannedRun]]]:
        """Group -> label -> its runs, in the order of the seeds."""
        arms: dict[str, dict[str, list[PlannedRun]]] = {one.group: {} for one in self.plan.questions}
        for run in self.runs:
            if run.group not in arms:
                raise InputError(f"{self.folder} plans no metric for {run.group!r}. Launch it again.")
            arms[run.group].setdefault(run.label, []).append(run)
        return arms

    def count_comparisons(self) -> int:
        """The planned comparisons. Counting only finished ones would let failures narrow the intervals."""
        return sum(len(arms.keys() - {self.plan.baseline}) for arms in self.arms().values())

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_record(self.folder / "study.json", self)


def load_study(folder: Path) -> Study:
    study = read_record(folder / "study.json", Study, "Launch the study again to rewrite it.")
    return replace(study, folder=folder.resolve())


class SeveralStudies(InputError):
    """A folder holds several studies. The message lists them."""


def find_study(folder: Path) -> Study:
    """Open a study's folder, `<out>/<name>`, or the only study under an `out`."""
    for path in (folder, folder.parent / "studies" / folder.name):
        if (path / "study.json").exists():
            return load_study(path)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a study's folder, or the `out` that holds it.")
    files = [path for pattern in ("studies/*", "*") for path in folder.glob(f"{pattern}/study.json")]
    if not files:
        raise InputError(f"{folder} holds no study. Launch one with `python train.py -m sweep=NAME`.")
    if len(files) > 1:
        entries = [entry_of(file) for file in sorted(files, key=lambda file: file.stat().st_mtime)]
        raise SeveralStudies("\n\n".join([f"{folder} holds {len(files)} studies. Name one:", *entries]))
    return load_study(files[0].parent)


def entry_of(file: Path) -> str:
    """A study in a list: its folder, which has its name, then its date, state and arms."""
    date = time.strftime("%Y-%m-%d %H:%M", time.localtime(file.stat().st_mtime))
    try:
        study = load_study(file.parent)
    except InputError as error:
        return f"{file.parent}\n  {date}  {error}"
    states = count_statuses(read_state(folder) for folder in set(map(study.folder_of, study.runs)))
    labels, seeds = distinct(run.label for run in study.runs), {run.seed for run in study.runs}
    arms = f"{listing(labels, 8)}; {counted(len(seeds), 'seed')}"
    return f"{file.parent}\n  {date}  {states.replace('missing', 'not begun')}\n  {printable(arms)}"
