"""W&B and the user's loggers get a copy of a run's local files. Every attempt sends the whole history."""

from collections.abc import Iterable

from lightning.pytorch.loggers import WandbLogger

from ablations.config.keys import flatten, plain
from ablations.identity.hashing import fingerprint
from ablations.runs.run import Run
from ablations.runs.wandb_run import Tags, WandbRun, by_step, final_values, start_run
from ablations.store.curves import Point
from ablations.store.result import Result
from ablations.training.hooks import build_loggers
from ablations.training.signals import StopFlag, Stopped


class Trackers:
    """The loggers, W&B included, that lack the finished run. Each that has it has left a marker file."""

    def __init__(self, run: Run, result: Result, tags: Tags, leads: bool, stop: StopFlag) -> None:
        self.wandb = WandbRun.of(run.folder, plain(run.config.wandb), result, tags, stop)
        hooks = flatten({"logger": plain(run.config.get("logger"))})
        self.marker = run.folder / f".logged-{fingerprint([result.started, hooks])}"
        self.loggers = [] if self.marker.exists() else build_loggers(run.config, run.folder)
        self.result, self.leads = result, leads

    def __enter__(self) -> "Trackers":
        if self.leads:
            for index, logger in enumerate(self.loggers):
                if isinstance(logger, WandbLogger):  # it would take any open run, and never finish one
                    new_id = {"id": fingerprint([self.wandb.id, index, logger._wandb_init["id"]])}
                    mode = {"mode": "offline"} if logger._offline else {}
                    logger._experiment = start_run(**logger._wandb_init | new_id | mode)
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
            self.marker.touch()

    def log(self, points: Iterable[Point], title: str | None = None) -> None:
        """Log points under the name of their stage, or under the `title` of one of its candidates."""
        for prefix, step, values in by_step(points if self.leads else (), title and title.replace(" ", "-")):
            self.wandb.log(prefix, step, values)
            for logger in self.loggers:
                logger.log_metrics(values, step)

    def summarise(self, result: Result) -> None:
        self.wandb.summarise(final := final_values(result))
        for logger in self.loggers:
            logger.log_metrics(final, result.stages[-1].steps)
