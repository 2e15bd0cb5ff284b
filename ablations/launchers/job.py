"""A job is what a launcher gives to one process, or to the ranks of one allocation."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from omegaconf import DictConfig

from ablations.config.schema import Values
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
    tested: bool = True  # a pilot is not, nor is a shared stage
    until: tuple[str, float] | None = None  # the shared stage, and its learning rate
    needs: tuple[str, ...] = ()  # the jobs that must have succeeded before it starts
    rehearses: bool = False  # it trains twice, and keeps the second time
    held: Path | None = None  # a folder whose lock the launching process holds, for the job to confirm


# Does the rest of a study in another process, given a way to launch and the wave that was under way.
Sequel = Callable[[Callable[[Study, list[Job], "Sequel"], None], list[Job]], None]


class Detached(Exception):
    """The study goes on without this process."""


class Launcher(Protocol):
    trains_here: bool  # so that steps can be timed before launching
    machine: object  # whatever of the allocation can change a step's time

    def check(self, settings: Settings) -> None:
        """Refuse a run that cannot be placed as it asks."""

    def require_tools(self) -> None:
        """Refuse to launch from this machine, if it lacks what that takes."""

    def hardware(self, trainer: DictConfig) -> "Hardware": ...

    def briefly(self) -> "Launcher":
        """The same for jobs of a few steps, which must not outlive the command."""

    def serving(self, study: Study, runs: Collection["Run"]) -> AbstractContextManager[None]:
        """A context for all of a study's waves."""

    def launch(self, study: Study, jobs: list[Job], sequel: Sequel | None = None) -> None:
        """Run these jobs, and return when all have ended. Each is listed after those that it needs."""
