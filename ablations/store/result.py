"""The records in a run's folder (docs/formats.md), and the state of the run that they show."""

import copy
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ablations.config.keys import assign, flatten, is_under
from ablations.errors import InputError
from ablations.store.folders import is_held
from ablations.store.manifest import Manifest
from ablations.store.migrations import unused_settings
from ablations.store.records import OTHER_KEYS, read_record, write_record

WEIGHTS = "model.safetensors"
MANIFEST = "manifest.json"  # of a stage, written at its first step
USER_CODE = "operator"  # the folder with a copy of the user's code
MIN_BUSY = 0.8  # of a step. Below it, the GPU waits for the host
EAGER, SHARED_GPU = "eager", "on a shared GPU"  # words of a stage's `modes`

Scores = dict[str, float]


@dataclass(frozen=True)
class Candidate:
    lr: float
    status: str
    score: float | None = None


@dataclass(frozen=True, kw_only=True)
class StageResult:
    name: str
    lr: float
    steps: int = 0
    identity: str = ""  # the hash in its folder's name
    platforms: list[str] = field(default_factory=list)  # each that worked on it, and so may round otherwise
    callbacks: list[str] = field(default_factory=list)  # likewise, the class of each callback
    status: Literal["finished", "diverged"] = "finished"
    cause: str = ""
    scores: Scores = field(default_factory=dict)  # on validation
    seconds: float = 0.0
    modes: list[str] = field(default_factory=list)  # each in which its steps were timed
    step_seconds: float = 0.0
    data_wait_seconds: float | None = None  # for each step. If None, it was counted into the step
    busy_seconds: float | None = None  # of a step, on a GPU
    attention_backends: list[str] = field(default_factory=list)  # those of PyTorch's fused attention
    peak_memory_bytes: int = 0
    initial_weights: dict[str, str] = field(default_factory=dict, metadata={"key": "start"})
    batches: str = ""  # a digest of the first two
    consumed: str = ""  # of all that it trained on
    notes: dict[str, Any] = field(default_factory=dict, metadata={"key": OTHER_KEYS})  # the task's own
    # A run's result adds how the stage won, and where it lies under `out`.
    candidates: list[Candidate] = field(default_factory=list)
    chosen_by: str = ""
    lr_at_edge: bool = False
    folder: str = ""

    @property
    def is_bound_by_host(self) -> bool:
        return self.busy_seconds is not None and self.busy_seconds < MIN_BUSY * self.step_seconds


@dataclass(frozen=True)
class Fingerprints:
    data: str = ""
    code: list[str] = field(default_factory=list)
    batches: str = ""
    initial_weights: dict[str, str] = field(default_factory=dict, metadata={"key": "start"})
    consumed: dict[str, str] = field(default_factory=dict)  # "<stage> <steps>" -> a digest of all its batches
    operator: str = ""  # of the code of a user's own arm
    own_code: dict[str, str] = field(default_factory=dict)  # a user's import path -> its code's digest
    manifests: dict[str, Manifest] = field(default_factory=dict)  # of each stage, and of the test
    corrections: list[str] | None = None  # see identity/corrections.py; None if none were looked for


@dataclass(frozen=True, kw_only=True)
class Series:
    """One quantity against another. The report plots those of one title together, a line for each arm."""

    title: str
    x_title: str
    y_title: str
    x: list[float]
    y: list[float]
    log_x: bool = False
    from_zero: bool = False  # for a cost, so that a trifling difference looks trifling
    caption: str = ""
    metrics: list[str] = field(default_factory=list)  # those that `y` repeats, to plot the baselines by


@dataclass(frozen=True)
class Git:
    commit: str | None = None
    diff: str | None = None


@dataclass(frozen=True)
class Provenance:
    versions: dict[str, str] = field(default_factory=dict)
    git: Git = Git()
    hardware: dict[str, Any] = field(default_factory=dict)
    slurm_job: str | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    folder: Path = field(default=Path(), metadata={"key": None})
    status: Literal["running", "finished", "failed", "diverged"]
    arm: str = ""
    seed: int | None = None
    task: str = ""
    metrics: Scores  # on the test split
    costs: dict[str, float] = field(default_factory=dict)
    unverified_costs: list[str] = field(default_factory=list)
    stated_costs: list[str] = field(default_factory=list)  # those of them that a user's formula gives
    baselines: dict[str, Scores] = field(default_factory=dict)  # simple methods on the same data
    series: list[Series] = field(default_factory=list, repr=False)
    started: str = ""
    config: dict[str, Any] = field(default_factory=dict, repr=False)
    stages: list[StageResult] = field(default_factory=list, repr=False)
    fingerprints: Fingerprints = field(default_factory=Fingerprints, repr=False)
    provenance: Provenance = field(default_factory=Provenance, repr=False)
    backend: str | None = None
    cause: str = ""
    log: str = ""  # the file with the traceback
    failed_in_job: str | None = None

    @property
    def validation(self) -> Scores:
        """The tested model's scores at its last validation."""
        return self.stages[-1].scores if self.stages else {}

    def used_config(self) -> dict[str, Any]:
        """The config, with null for each setting that this run does not use, such as another arm's."""
        config, unused = copy.deepcopy(self.config), unused_settings(self)
        for key in flatten(config):
            if is_under(key, unused):
                assign(config, key, None)
        return config

    def save(self) -> "Result":
        write_record(self.folder / "result.json", self)
        return self


@dataclass(frozen=True)
class Progress:
    stage: str
    step: int
    steps: int
    loss: float | None = None  # the latest, in training
    score: float | None = None  # the latest, on validation
    metric: str = ""  # of that score
    seconds: float | None = None  # in all stages so far
    seconds_left: float | None = None  # at this stage's pace
    folders: list[str] = field(default_factory=list)  # under `out`: the stages that have the curves so far


def read_progress(folder: Path) -> Progress | None:
    path = folder / "progress.json"
    # It is not synced, so a power cut can leave it empty.
    return read_record(path, Progress) if path.exists() and path.stat().st_size else None


def read_result(folder: Path) -> Result | None:
    """A run's `result.json`, or None if the run has not begun."""
    path = folder / "result.json"
    return replace(read_record(path, Result), folder=folder) if path.exists() else None


@dataclass(frozen=True)
class RunState:
    folder: Path
    status: str  # a stored status, or missing, interrupted or unreadable
    cause: str = ""
    result: Result | None = None


def read_state(folder: Path) -> RunState:
    """Never raises for a bad file: one run must not hide the others."""
    try:
        result = read_result(folder)
        if result and result.status == "running" and not is_held(folder):
            result = read_result(folder)  # it may have ended since the first look
            if result and result.status == "running":
                cause = "its process ended; the same command resumes it"
                return RunState(folder, "interrupted", cause, result)
    except InputError as error:
        return RunState(folder, "unreadable", str(error))
    if result is None:
        return RunState(folder, "missing", "has not started")
    return RunState(folder, result.status, result.cause, result)


def count_statuses(states: Iterable[RunState]) -> str:
    counts = Counter(state.status for state in states)
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "no runs"


@dataclass(frozen=True)
class Confusion:
    """`confusion.json`: how often each class of the test split was taken for each other."""

    classes: list[str]
    counts: list[list[int]]  # [true class, predicted class]

    def __post_init__(self) -> None:
        if {len(self.counts), *map(len, self.counts)} != {len(self.classes)}:
            raise ValueError("counts needs a row and a column for each class")
