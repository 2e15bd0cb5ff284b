"""W&B and the user's loggers get a copy of a run's local files. Every attempt sends the whole history."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from ablations.config.keys import flatten, plain
from ablations.console import say
from ablations.identity.hashing import fingerprint
from ablations.runs.run import Run
from ablations.runs.wandb_copies import Copies
from ablations.store.curves import Point
from ablations.store.result import Result, Scores
from ablations.training.hooks import build_loggers
from ablations.training.signals import StopFlag, Stopped

Tags = dict[str, str]  # a run's place in a study: `study`, `label`, `question` and `rung`

PATIENCE_SECONDS = 5  # with W&B, once a run has been told to stop
UPLOAD_SECONDS = 300  # at a run's end; by default W&B would hold the job's GPUs until the network is back


class Trackers:
    """The loggers, W&B included, that lack the finished run.

    A receipt in its folder marks each that has it.
    """

    def __init__(self, run: Run, result: Result, tags: Tags, leads: bool, stop: StopFlag) -> None:
        self.wandb = WandbRun(run, result, tags, stop)
        hooks = flatten({"logger": plain(run.config.get("logger"))})
        self.receipt = run.folder / f".logged-{fingerprint([result.started, hooks])}"
        self.loggers = [] if self.receipt.exists() else build_loggers(run.config, run.folder)
        self.result, self.leads = result, leads

    def __enter__(self) -> "Trackers":
        if self.leads:
            for index, logger in enumerate(self.loggers):
                if isinstance(logger, WandbLogger):  # it would take any open run, and never finish one
                    own = {"id": fingerprint([self.wandb.id, index, logger._wandb_init["id"]])}
                    mode = {"mode": "offline"} if logger._offline else {}
                    logger._experiment = start_run(**logger._wandb_init | own | mode)
                logger.log_hyperparams(self.result.config)
            self.wandb.open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        finished = self.result.status == "finished" and error is None
        if isinstance(error, Stopped):
            self.wandb.stop.number = error.number  # the signal may have reached only another rank
        self.wandb.close(finished)
        for logger in self.loggers:
            logger.finalize("success" if finished else "failed")
            if self.leads and isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code=0 if finished else 1)
        if finished and self.loggers:
            self.receipt.touch()

    def log(self, points: Iterable[Point], section: str | None = None) -> None:
        for (stage, step), group in groupby(points if self.leads else (), lambda point: point[:2]):
            prefix = section or stage
            values = {f"{prefix}/{point.metric}": point.value for point in group}
            self.wandb.log(prefix, step, values)
            for logger in self.loggers:
                logger.log_metrics(values, step)

    def summarise(self, result: Result) -> None:
        self.result = result
        costs = {f"cost/{name}": value for name, value in result.costs.items()}
        final = result.validation | result.metrics | costs
        self.wandb.summarise(final)
        for logger in self.loggers:
            logger.log_metrics(final, result.stages[-1].steps)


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
    """A run's copy in W&B, one for each study. The local files are complete, so its failures fail nothing."""

    def __init__(self, run: Run, result: Result, tags: Tags, stop: StopFlag) -> None:
        self.folder, self.settings, self.seed, self.stop = run.folder, run.config.wandb, result.seed, stop
        self.config = result.config | {"label": result.arm, "study": None, "question": ""} | tags
        identity = f"{self.folder.name}/{result.started}/{tags.get('study')}"
        self.id = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.copies = Copies(
            self.folder / "wandb", self.id, plain(self.settings), result.config.get("wandb", {})
        )
        self.remote: Any = None
        self.axes: set[str] = set()

    def open(self) -> None:
        if self.settings.mode == "disabled" or self.copies.complete:
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self.tolerantly():
            import wandb

            init = partial(
                start_run,
                **self.settings,
                id=self.id,
                name=f"{self.config['label']} seed {self.seed}",
                group=self.config["study"],
                dir=self.folder,
                config=self.config,
                resume="allow" if self.settings.mode == "online" else None,
                settings=wandb.Settings(
                    silent=True,
                    console="off",
                    disable_git=True,
                    finish_timeout=UPLOAD_SECONDS,
                    finish_timeout_raises=True,
                ),
            )
            self.remote = self.stop.wait_for(init, PATIENCE_SECONDS)
            self.copies.mark_begun()

    def close(self, finished: bool) -> None:
        """Finish the W&B run. Otherwise all runs of a multirun would land in it."""
        if self.remote is not None:
            with self.tolerantly():
                self.finish(exit_code=0 if finished else 1)
                if finished:
                    self.copies.mark_complete()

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

    def summarise(self, final: Scores) -> None:
        if self.remote is not None:
            import wandb

            with self.tolerantly():
                picture = self.folder / "prediction.png"
                self.remote.log(
                    final | ({"prediction": wandb.Image(str(picture))} if picture.exists() else {})
                )

    @contextmanager
    def tolerantly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"W&B failed ({error}). The local files are complete; the same command sends them.", "yellow")
            if self.remote is not None:
                with suppress(Exception):
                    self.finish(exit_code=1)
