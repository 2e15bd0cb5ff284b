"""Train one stage with Lightning, from wherever it was left."""

import math
import time
import zipfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from ablations.errors import InputError
from ablations.models.initialisation import digests
from ablations.store.curves import GRADIENT_NORM, Point, write_curves
from ablations.store.files import atomically
from ablations.store.migrations import format_of, upgraded
from ablations.store.records import checked_format
from ablations.training.batches import DIGEST, DIGESTS, Batches, loader
from ablations.training.compiled import CompiledLoss
from ablations.training.effective_rank import measuring_ranks
from ablations.training.evaluation import Evaluator, Loaders
from ablations.training.hardware import step_mode
from ablations.training.module import StageModule
from ablations.training.signals import Stopped
from ablations.training.stopwatch import BUSY_WINDOW_SECONDS, Stopwatch, busy_share

Listener = Callable[[int, list[Point]], None]  # hears of each finished step, and of the points it added
STOP_SECONDS = 1.0  # how often several ranks ask each other whether one has been told to stop


class Diverged(Exception):
    pass


@dataclass
class History:
    """What a stage has gathered so far. It is saved with the weights, so the two always agree."""

    points: list[Point] = field(default_factory=list)
    code: list[str] = field(default_factory=list)  # each platform that has worked on the stage
    callbacks: list[str] = field(default_factory=list)  # likewise, the class of each callback
    modes: list[str] = field(default_factory=list)  # likewise, each mode of its steps
    step_seconds: list[float] = field(default_factory=list)  # the mean of each logging interval
    wait_seconds: list[float] = field(default_factory=list)  # likewise: for data, and no part of a step
    busy_seconds: list[float] = field(default_factory=list)  # likewise: while a GPU ran a kernel
    seconds: float = 0.0
    loss_sum: float = 0.0  # over the steps since the last point
    consumed: int | None = None  # a digest of all batches so far; None if the first ones were not recorded


class Loop(Callback):
    def __init__(self, module: StageModule, folder: Path, evaluator: Evaluator) -> None:
        self.module, self.folder, self.checkpoint = module, folder, folder / "resume.ckpt"
        self.ranks, self.settings = evaluator.ranks, evaluator.ranks.settings
        self.history = History(consumed=0)
        self.loaders: Loaders = {}  # those of validation
        self.stopped_by, self.has_saved = 0, False
        self.effective_ranks: dict[str, float] = {}  # at the latest validation; only rank 0 has them
        self.final_weights: dict[str, str] = {}  # digests, to tell whether a callback has changed them
        watch = partial(measuring_ranks, module.network, self.effective_ranks)
        self.evaluator = replace(evaluator, around_first_batch=watch, loaders=self.loaders)

    def restore(self) -> None:
        if not self.checkpoint.exists():
            return
        try:
            with zipfile.ZipFile(self.checkpoint) as archive:
                if entry := archive.testzip():  # PyTorch writes each entry's CRC, but checks none
                    raise zipfile.BadZipFile(entry)
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            state = upgraded(self.checkpoint, checked_format(self.checkpoint, state), state)
            self.module.network.load_state_dict(state["network"])
            self.module.optimizer.load_state_dict(state["optimizer"])
            self.module.step = state["step"]
            self.history = History(**state["history"])
        except InputError:
            raise
        except PermissionError as error:
            raise InputError(f"Cannot read {self.checkpoint}. Check its permissions.") from error
        except Exception as error:  # on damaged bytes, the two readers raise errors of nearly every type
            raise InputError(
                f"{self.checkpoint} is damaged. Restore it, or delete it to start only that stage over."
            ) from error
        self.history.points = [Point(*point) for point in self.history.points]

    def save(self) -> None:
        self.collect_losses()
        if not self.ranks.leads:
            return
        state: dict[str, Any] = {
            "format": format_of(self.checkpoint),
            "step": self.module.step,
            "network": self.module.network.state_dict(),
            "optimizer": self.module.optimizer.state_dict(),
            "history": {**asdict(self.history), "points": [tuple(point) for point in self.history.points]},
        }
        with atomically(self.checkpoint) as temporary, temporary.open("wb") as file:
            torch.save(state, file)  # given a path, it would not say why a write failed
        self.has_saved = True
        write_curves(self.folder, self.history.points)

    def run(self, listener: Listener, callbacks: list[Callback], loggers: list[Any]) -> dict[str, float]:
        """Train to the last step, and return the validation scores."""
        module, self.listener, self.callbacks = self.module, listener, callbacks
        self.history.callbacks = sorted({*self.history.callbacks, *(type(one).__name__ for one in callbacks)})
        try:
            if self.validation_is_due():  # a stop cut it short
                listener(module.step, self.validate())
            if module.step < module.recipe.steps:
                self.fit(loggers)
            if self.stopped_by:
                self.ranks.say(f"{module.batches.stage}: saved step {module.step}.")
                raise Stopped(self.stopped_by)
            module.to(self.ranks.device)  # Lightning leaves it on the CPU
            listener(module.step, self.validate())
            return self.scores
        finally:
            self.loaders.clear()  # which ends their workers

    def fit(self, loggers: list[Any]) -> None:
        module, settings, accumulate = self.module, self.settings, self.settings.accumulate
        self.history.modes = sorted({*self.history.modes, step_mode(settings)})
        make = partial(micro_batch, module.batches, accumulate, self.ranks.rank, self.ranks.size)
        requests = range(module.step * accumulate, module.recipe.steps * accumulate)
        features: dict[str, Any] = {"barebones": True}
        if self.callbacks or loggers:
            features = {
                "logger": loggers,
                "log_every_n_steps": settings.log_every,
                "enable_checkpointing": any(isinstance(one, Checkpoint) for one in self.callbacks),
                "enable_progress_bar": any(isinstance(one, ProgressBar) for one in self.callbacks),
                "enable_model_summary": False,
            }
        samples = module.batches.batch_size // (accumulate * self.ranks.size)
        precision = self.ranks.hardware.precision
        compiled = CompiledLoss(module, samples, precision) if module.compile_mode else None
        trainer = Trainer(
            **self.ranks.lightning_arguments(),
            **features,
            default_root_dir=self.folder,
            max_epochs=1,
            accumulate_grad_batches=accumulate,
            callbacks=list(filter(None, [compiled, self, *self.callbacks])),
            use_distributed_sampler=False,
        )
        # It would drain the GPU before each micro-batch. The ranks agree on stopping in `end_step`.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        with compiled.in_use() if compiled else nullcontext():
            trainer.fit(module.train(), loader(make, requests, settings, self.ranks.device))
        if self.callbacks and not self.stopped_by and self.final_weights != digests(module.network):
            deed = "replaced the weights of" if self.final_weights else f"stopped, at step {module.step},"
            self.refuse_callback(deed)

    def refuse_callback(self, deed: str) -> None:
        """Reject a callback that changed the run. Its checkpoint is kept but not resumed."""
        if self.has_saved:
            self.checkpoint.replace(self.folder / "refused.ckpt")
        raise InputError(
            f"A callback {deed} {self.module.batches.stage}. Callbacks are no part of a run's identity, "
            "so they may watch a run but not change it. Leave that one out."
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.ranks.stop.listen()  # Lightning has just installed a SIGTERM handler that exits without saving
        self.losses: list[torch.Tensor] = []
        self.consumed = 0  # this rank's part of the digest, since the losses were collected
        self.clock, self.clock_step = time.perf_counter(), self.module.step
        self.began, self.stop_every = self.clock, 1
        self.waiting = Stopwatch(self.ranks.device)
        self.waiting.start()

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.waiting.stop()
        if trainer.accumulate_grad_batches != self.settings.accumulate:
            self.refuse_callback("changed the accumulation of gradients in")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.losses.append(outputs["loss"])  # already divided by the number of micro-batches
        self.consumed += batch[DIGEST]
        if (batch_idx + 1) % self.settings.accumulate == 0:
            self.end_step(trainer)
        self.waiting.start()

    def end_step(self, trainer: Trainer) -> None:
        module, settings = self.module, self.settings
        if module.mean_weight is not None:
            sums = self.losses[-settings.accumulate :]
            self.losses[-settings.accumulate :] = [total / module.mean_weight for total in sums]
        module.step += 1
        step, steps = module.step, module.recipe.steps
        points = []
        if step % settings.log_every == 0 or step == steps:
            self.collect_losses()
            loss = self.history.loss_sum / (step % settings.log_every or settings.log_every)
            self.history.loss_sum = 0.0
            lr, norm = module.lr_at(step - 1, module.recipe.lr), module.gradient_norm.item()
            points += self.add_points({"train/loss": loss, "train/lr": lr, GRADIENT_NORM: norm})
        if validates := self.validation_is_due():
            points += self.validate_midway()
        if self.ranks.size == 1 or validates or step % self.stop_every == 0 or step == steps:
            self.stopped_by = self.ranks.stop_signal()
        if self.stopped_by or step % settings.checkpoint_every == 0 or step == steps:
            self.save()
        self.listener(step, points)
        if self.stopped_by:
            trainer.should_stop = True
        if self.callbacks:
            trainer.callback_metrics.update({point.metric: torch.tensor(point.value) for point in points})
            self.final_weights = digests(module.network) if step == steps else {}

    def collect_losses(self) -> None:
        """Sum the recent losses and time their steps. Only here does training wait for the device."""
        if not self.losses:
            return
        loss = torch.stack(self.losses).double().sum().item()
        local = loss, self.consumed, self.waiting.take(), time.perf_counter() - self.clock
        losses, consumed, waits, spans = zip(*self.ranks.gather(local), strict=True)
        self.history.loss_sum += sum(losses) / len(losses)
        if self.history.consumed is not None:
            self.history.consumed = (self.history.consumed + sum(consumed)) % DIGESTS
        if not math.isfinite(self.history.loss_sum):
            raise Diverged(f"the loss was not finite by step {self.module.step}")
        now = time.perf_counter()
        self.history.seconds += now - self.clock
        steps, waited = self.module.step - self.clock_step, max(waits)  # all ranks wait for the slowest
        self.stop_every = min(math.ceil(STOP_SECONDS * steps / max(spans)), self.settings.log_every)
        self.history.step_seconds.append((now - self.clock - waited) / steps)
        self.history.wait_seconds.append(waited / steps)
        if now - self.began > BUSY_WINDOW_SECONDS and (busy := busy_share(self.ranks.device)) is not None:
            self.history.busy_seconds.append(busy * (now - self.clock) / steps)
        self.losses, self.consumed, self.clock, self.clock_step = [], 0, now, self.module.step

    def validation_is_due(self) -> bool:
        """Whether this is a step in mid-stage that should have validation scores and has none yet."""
        step, steps = self.module.step, self.module.recipe.steps
        if not 0 < step < steps or step % math.ceil(steps / self.settings.validations):
            return False
        return not any(one.step == step and one.metric.startswith("val/") for one in self.history.points)

    def validate_midway(self) -> list[Point]:
        self.collect_losses()
        try:
            return self.validate()
        except Stopped:
            return []  # save now, and validate on resuming
        finally:
            self.module.train()
            self.clock = time.perf_counter()

    def validate(self) -> list[Point]:
        self.scores = self.module.eval().score("val", self.evaluator)
        if not all(map(math.isfinite, self.scores.values())):
            raise Diverged(f"the validation loss was not finite at step {self.module.step}")
        return self.add_points(self.scores | self.effective_ranks)

    def add_points(self, values: dict[str, float]) -> list[Point]:
        points = [Point(self.module.batches.stage, self.module.step, *item) for item in values.items()]
        self.history.points += points
        return points


def micro_batch(batches: Batches, accumulate: int, rank: int, ranks: int, index: int) -> dict[str, Any]:
    """A rank's slice of a step's batch under gradient accumulation, with its digest."""
    step, part = divmod(index, accumulate)
    size = batches.batch_size // (accumulate * ranks)
    first = (rank * accumulate + part) * size
    positions = range(first, first + size)
    batch = batches.training(step, positions)
    return {**batch, DIGEST: batches.digest(step, positions, batch)}
