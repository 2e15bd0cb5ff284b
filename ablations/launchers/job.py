"""A job is what a launcher gives to one process, or to the ranks of one allocation."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from omegaconf import DictConfig

from ablations.config.keys import Values
from ablations.config.settings import Settings
from ablations.identity.sources import Source
from ablations.store.study import Study

if TYPE_CHECKING:
    from ablations.runs.run import Run
    from ablations.training.hardware import Hardware


@dataclass(frozen=True, kw_only=True)
class Job:
    """One process's work. It carries its config and the user's code, so no edit reaches it while it waits."""

    name: str  # unique in its study
    title: str
    folder: Path  # gets the job's state, progress and tracebacks
    config: Values
    sources: dict[str, Source]
    environment: dict[str, str]  # Hydra's `job.env_set`
    run_folder: Path  # what the config must come to when the job starts
    tags: dict[str, str]  # for W&B
    tested: bool = True  # a tuning trial is not, nor is a shared stage
    until: tuple[str, float] | None = None  # the shared stage, and its learning rate
    needs: tuple[str, ...] = ()  # the jobs that must have succeeded before it starts
    warms_up: bool = False  # it trains twice, and keeps the second time
    held: Path | None = None  # a folder whose lock the launching process holds, for the job to confirm


# Runs a wave of jobs, and returns when all have ended. Each job is listed after those that it needs.
Launch = Callable[[Study, list[Job], "Sequel | None"], None]
# Does the rest of a study in another process, from the wave that was under way.
Sequel = Callable[[Launch, list[Job]], None]
# Reports on a study whose jobs have outlived its command. Timing jobs have none.
Conclude = Callable[[Study], object] | None


class Detached(Exception):
    """The study goes on without this process."""


class Launcher(Protocol):
    trains_here: bool  # so that steps can be timed before launching
    machine: object  # whatever of the allocation can change a step's time

    def check(self, points: list[Settings], launches: bool) -> None:
        """Refuse runs that cannot be placed as they ask, or a machine that cannot launch them."""

    def hardware(self, trainer: DictConfig) -> "Hardware": ...

    def serving(self, study: Study, runs: list["Run"], brief: bool = False) -> AbstractContextManager[Launch]:
        """A context for all of a study's waves. `brief` jobs take a few steps, and end with the command."""
