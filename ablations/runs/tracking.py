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
    """The loggers, W&B included, that lack the finished run.

    A receipt in its folder marks each that has it.
    """

    def __init__(self, run: Run, result: Result, tags: Tags, leads: bool, stop: StopFlag) -> None:
        self.wandb = WandbRun.of(run.folder, plain(run.config.wandb), result, tags, stop)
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
        for prefix, step, values in by_step(points if self.leads else (), section):
            self.wandb.log(prefix, step, values)
            for logger in self.loggers:
                logger.log_metrics(values, step)

    def summarise(self, result: Result) -> None:
        self.result = result
        self.wandb.summarise(final := final_values(result))
        for logger in self.loggers:
            logger.log_metrics(final, result.stages[-1].steps)
