"""A run in W&B. The local files are complete, so its failures fail nothing. Nothing here imports torch."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from ablations.config.keys import Values
from ablations.config.settings import wandb_mode
from ablations.console import say
from ablations.identity.hashing import fingerprint
from ablations.store.curves import Point
from ablations.store.migrations import has_earlier_marker
from ablations.store.result import Result, Scores
from ablations.store.study import PlannedRun, Study
from ablations.training.signals import StopFlag

Tags = dict[str, str]  # a run's position in a study: `study`, `label`, `question` and `rung`

PATIENCE_SECONDS = 5  # with W&B, once a run has been told to stop
UPLOAD_SECONDS = 300  # at a run's end; by default W&B would hold the job's GPUs until the network is back


def study_tags(study: Study, run: PlannedRun) -> Tags:
    rung = next(question.rung for question in study.plan.questions if question.group == run.group)
    tags = {"study": study.folder.name, "label": run.label, "question": run.group}
    return tags | ({"rung": rung} if rung else {})


def wandb_id(folder: Path, result: Result, study: str | None) -> str:
    """A run has a copy for each study, and a new one after `fresh=true`."""
    return hashlib.sha256(f"{folder.name}/{result.started}/{study}".encode()).hexdigest()[:16]


def by_step(points: Iterable[Point], section: str | None = None) -> Iterator[tuple[str, int, Scores]]:
    for (stage, step), group in groupby(points, lambda point: point[:2]):
        yield section or stage, step, {f"{section or stage}/{point.metric}": point.value for point in group}


def final_values(result: Result) -> Scores:
    costs = {f"cost/{name}": value for name, value in result.costs.items()}
    return result.validation | result.metrics | costs


def start_run(**options: Any) -> Any:
    """A new W&B run with the given id, which W&B would ignore under a sweep's agent."""
    import wandb

    shared = wandb.setup().settings
    agent = shared.sweep_id, shared.launch
    shared.sweep_id, shared.launch = None, False
    options["reinit"] = "create_new"  # by default we would log into any run that is open
    try:
        return wandb.init(**options)
    finally:
        shared.sweep_id, shared.launch = agent


class WandbRun:
    def __init__(
        self, folder: Path, settings: Values, run_id: str, name: str, config: Values, stop: StopFlag
    ) -> None:
        """`settings` is the command's `wandb` section."""
        self.folder, self.id, self.name, self.config, self.stop = folder, run_id, name, config, stop
        self.settings = settings | {"mode": wandb_mode(settings["mode"])}
        destination = fingerprint([settings["entity"] or os.environ.get("WANDB_ENTITY"), settings["project"]])
        self.copies, self.mode = folder / "wandb", self.settings["mode"]
        self.marker = self.copies / f"{run_id}.{self.mode}-{destination}-complete"  # an empty file
        self.partial: list[Path] = []  # offline copies that earlier attempts left incomplete
        self.remote: Any = None
        self.axes: set[str] = set()

    @classmethod
    def of(cls, folder: Path, settings: Values, result: Result, tags: Tags, stop: StopFlag) -> "WandbRun":
        config = result.used_config() | {"label": result.arm, "study": None, "question": ""} | tags
        name = f"{config['label']} seed {result.seed}"
        return cls(folder, settings, wandb_id(folder, result, config["study"]), name, config, stop)

    def open(self) -> None:
        """Start the W&B run, unless W&B is off or has a complete copy."""
        was_logged = has_earlier_marker(self.copies, self.id, self.settings, self.config.get("wandb", {}))
        if self.mode == "disabled" or self.marker.exists() or was_logged:
            return
        if not any(self.copies.glob(f"{self.id}.offline*-complete")):
            self.partial = list(self.copies.glob(f"offline-run-*-{self.id}"))
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self.tolerantly():
            import wandb

            init = partial(
                start_run,
                **self.settings,
                id=self.id,
                name=self.name,
                group=self.config["study"],
                dir=self.folder,
                config=self.config,
                resume="allow" if self.mode == "online" else None,
                settings=wandb.Settings(
                    silent=True,
                    console="off",
                    disable_git=True,
                    finish_timeout=UPLOAD_SECONDS,
                    finish_timeout_raises=True,
                ),
            )
            self.remote = self.stop.wait_for(init, PATIENCE_SECONDS)
            if self.mode == "offline":
                self.supersede_partial()

    def supersede_partial(self) -> None:
        """Move them aside: they cannot be continued, and folders with one id would sync over each other."""
        while self.partial:
            (aside := self.copies / "superseded").mkdir(exist_ok=True)
            self.partial.pop().rename(tempfile.mkdtemp(prefix="attempt-", dir=aside))

    def close(self, finished: bool) -> None:
        """Finish the W&B run. Otherwise all runs of a multirun would land in it."""
        if self.remote is not None:
            with self.tolerantly():
                self.finish(exit_code=0 if finished else 1)
                if finished:
                    self.marker.touch()
                    self.supersede_partial()

    def finish(self, exit_code: int) -> None:
        remote, self.remote = self.remote, None
        self.stop.wait_for(partial(remote.finish, exit_code=exit_code), PATIENCE_SECONDS)

    def log(self, prefix: str, step: int, values: Scores) -> None:
        if self.remote is not None:
            with self.tolerantly():
                if prefix not in self.axes:
                    # W&B's own step restarts with each stage's process, so ours is the x axis.
                    self.remote.define_metric(f"{prefix}/*", step_metric=f"{prefix}/step")
                    self.axes.add(prefix)
                self.remote.log({f"{prefix}/step": step, **values})

    def summarise(self, final: Values) -> None:
        if self.remote is not None:
            import wandb

            with self.tolerantly():
                if (picture := self.folder / "prediction.png").exists():
                    final = final | {"prediction": wandb.Image(str(picture))}
                self.remote.log(final)

    @contextmanager
    def tolerantly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"W&B failed ({error}). The local files are complete; the same command sends them.", "yellow")
            if self.remote is not None:
                with suppress(Exception):
                    self.finish(exit_code=1)
