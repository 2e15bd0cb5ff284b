"""Train each stage, or reuse it, and choose among its learning rates."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from statistics import median

import torch

from ablations.errors import InputError
from ablations.identity.run import MOVE_AWAY, Stage
from ablations.models.weights import save_weights
from ablations.runs.display import StageProgress
from ablations.runs.provenance import rounding_platform
from ablations.runs.run import Run
from ablations.runs.tracking import Trackers
from ablations.runs.unfinished import cause_of
from ablations.store.curves import Point, surviving_curves, write_curves
from ablations.store.files import atomically
from ablations.store.folders import holding
from ablations.store.manifest import read_manifest
from ablations.store.records import read_record, write_record
from ablations.store.result import MANIFEST, WEIGHTS, Candidate, Progress, StageResult
from ablations.task import Task
from ablations.training.backend import attention_backends
from ablations.training.evaluation import Evaluator
from ablations.training.hooks import build_callbacks
from ablations.training.loop import Diverged, Loop
from ablations.training.memory import make_room_for, peak_memory
from ablations.training.module import StageModule

NUMERICAL_ERRORS = (ValueError, ArithmeticError, AssertionError, RuntimeError)


class Chain:
    """A run's stages. Each goes on from the candidate that won the stage before."""

    def __init__(self, run: Run, evaluator: Evaluator, trackers: Trackers) -> None:
        self.run, self.evaluator, self.ranks, self.trackers = run, evaluator, evaluator.ranks, trackers
        self.winners: list[StageResult] = []
        self.seconds = 0.0  # of all candidates so far

    def train(self, until: str | None) -> None:
        winner = None
        for name in self.run.task.stages:
            winner = self.choose(name, winner)
            if name == until:
                return

    def choose(self, name: str, earlier: Stage | None) -> Stage:
        """Train the stage at each of its learning rates, and return the one that validation prefers."""
        candidates = self.run.candidates(name, earlier)
        results = [self.train_or_reuse(stage, earlier) for stage in candidates]
        if not (finished := [index for index, result in enumerate(results) if result.status == "finished"]):
            raise Diverged(f"In {name}, {results[0].cause}. Lower {name}.lr.")
        metric, direction = self.run.chosen_by(name)
        if metric not in (scores := results[finished[0]].scores):
            raise InputError(f"{name} is judged by {metric}, but its module scores only {', '.join(scores)}.")
        index = (max if direction == "max" else min)(finished, key=lambda i: results[i].scores[metric])
        winner, at_edge = candidates[index], len(candidates) > 1 and index in (0, len(candidates) - 1)
        if len(candidates) > 1:
            self.trackers.log(surviving_curves(winner.folder))
            edge = " It lies at the end of the list, so a better one may lie beyond." if at_edge else ""
            self.ranks.say(f"{name}.lr={winner.recipe.lr:g} is best by {metric}.{edge}")
        tried = [Candidate(result.lr, result.status, result.scores.get(metric)) for result in results]
        chosen = replace(results[index], candidates=tried, chosen_by=metric, lr_at_edge=at_edge)
        self.winners.append(replace(chosen, folder=f"stages/{winner.folder.name}"))
        return winner

    def train_or_reuse(self, stage: Stage, earlier: Stage | None) -> StageResult:
        ranks, folder, path = self.ranks, stage.folder, stage.folder / "stage.json"
        title = f"{stage.name} lr={stage.recipe.lr:g}" if len(self.run.lrs(stage.name)) > 1 else stage.name
        with holding(folder, ranks):
            manifest = ranks.from_leader(lambda: read_manifest(folder / MANIFEST))
            self.run.identity.refuse_other_manifest(folder, stage.name, manifest)
            stored = ranks.from_leader(lambda: read_record(path, StageResult) if path.exists() else None)
            result = stored or self.train_stage(stage, earlier, title)
        if result.identity not in ("", stage.identity):
            raise InputError(f"{folder} holds another stage's record. {MOVE_AWAY}")
        if stored:
            ranks.say(f"{title}: reusing {folder}.{callbacks_note(self.run, stored.callbacks)}")
            self.trackers.log(surviving_curves(folder), title)
        self.seconds += result.seconds
        return result

    def progress_of(self, stage: Stage, title: str, step: int, seconds: float) -> StageProgress:
        run, names = self.run, self.run.task.stages
        steps = {one.name: one.recipe.steps for one in run.stages}
        later = sum(steps[name] * len(run.lrs(name)) for name in names[names.index(stage.name) + 1 :])
        later += stage.recipe.steps * sum(lr > stage.recipe.lr for lr in run.lrs(stage.name))
        folders = [*(one.folder for one in self.winners), f"stages/{stage.folder.name}"]
        metric = run.chosen_by(stage.name).metric
        begun = Progress(stage.name, step, stage.recipe.steps, None, None, metric, self.seconds + seconds)
        return StageProgress(run.folder, title, replace(begun, folders=folders), later)

    def train_stage(self, stage: Stage, earlier: Stage | None, title: str) -> StageResult:
        ranks, task, trainer, recipe = self.ranks, self.run.task, self.run.config.trainer, stage.recipe
        make_room_for(module := task.module(stage.name))
        task.initialise(module, earlier.folder / WEIGHTS if earlier else None, ranks.device)
        checkpointing = trainer.activation_checkpointing
        module.prepare(recipe, activation_checkpointing=checkpointing, compile=trainer.compile)
        loop = Loop(module, stage.folder, self.evaluator)
        loop.restore()
        history = loop.history
        if module.step:
            note = callbacks_note(self.run, history.callbacks)
            ranks.say(f"{title}: resuming at step {module.step}.{note}")
            self.trackers.log(history.points, title)
        elif ranks.leads and (manifest := self.run.identity.manifest(stage.name)):
            write_record(stage.folder / MANIFEST, manifest)
        history.code = sorted({*history.code, rounding_platform()})
        progress = self.progress_of(stage, title, module.step, history.seconds)
        progress.latest = {one.metric: one.value for one in history.points if one.metric in progress.shown}

        def listen(step: int, points: list[Point]) -> None:
            if ranks.leads:
                self.trackers.log(points, title)
                progress.update(step, points)

        result = StageResult(
            name=stage.name, lr=recipe.lr, steps=recipe.steps, identity=stage.identity, platforms=history.code
        )
        try:
            with progress.shown_if(ranks.leads), noticing_divergence(task, module):
                scores = loop.run(listen, build_callbacks(self.run.config), self.trackers.loggers)
        except Diverged as error:
            result = replace(result, status="diverged", cause=str(error))
            ranks.say(f"{title}: {error}.", "yellow")
        else:
            samples = module.batches.batch_size // (ranks.size * trainer.accumulate)
            with ranks.fabric.autocast():
                memory, backends = peak_memory(module, samples), attention_backends(module, samples)
            result = replace(
                result,
                scores=scores,
                callbacks=history.callbacks,
                seconds=history.seconds,
                modes=history.modes,
                step_seconds=median(history.step_seconds),
                data_wait_seconds=median(history.wait_seconds) if history.wait_seconds else None,
                busy_seconds=median(history.busy_seconds) if history.busy_seconds else None,
                attention_backends=backends,
                peak_memory_bytes=memory,
                initial_weights=module.initial_weights,
                batches=module.batches.fingerprint(),
                consumed="" if history.consumed is None else f"{history.consumed:016x}",
                notes=module.notes,
            )
        if ranks.leads:
            if result.status == "finished":
                with atomically(stage.folder / WEIGHTS) as temporary:
                    save_weights(module.network, temporary)
            write_curves(stage.folder, history.points)
            write_record(stage.folder / "stage.json", result)  # last: it marks the stage as done
            loop.checkpoint.unlink(missing_ok=True)
        return ranks.from_leader(lambda: result)


def callbacks_note(run: Run, callbacks: list[str]) -> str:
    """A note if earlier work had callbacks that the run no longer has."""
    if gone := set(callbacks) - {type(one).__name__ for one in build_callbacks(run.config)}:
        names = ", ".join(sorted(gone))
        return f" It trained under the callbacks {names}, which may have changed it; fresh=true starts over."
    return ""


@contextmanager
def noticing_divergence(task: Task, module: StageModule) -> Iterator[None]:
    """Tell divergence from a failure, where a model raises before its loss can be NaN."""
    try:
        yield
    except NUMERICAL_ERRORS as error:
        with suppress(RuntimeError):  # a GPU that has failed cannot tell
            # One rank of several cannot end the stage for the others.
            if task.hardware.ranks == 1 and module.step > 0 and weights_are_to_blame(task, module):
                raise Diverged(
                    f"its weights had blown up by step {module.step} ({cause_of(error)})"
                ) from error
        raise


@torch.no_grad()
def weights_are_to_blame(task: Task, module: StageModule) -> bool:
    """Whether they are not finite, or the step raises again with them and not with untrained ones."""
    if not all(parameter.to_dense().isfinite().all() for parameter in module.parameters()):
        return True
    batches = module.batches

    def step_raises() -> bool:
        with suppress(*NUMERICAL_ERRORS), torch.compiler.set_stance("force_eager"):
            module.loss(module.on_device(batches.training(module.step, range(batches.batch_size))))
            return False
        return True

    if not step_raises():
        return False
    for parameter, new in zip(module.parameters(), task.module(batches.stage).parameters(), strict=True):
        parameter.copy_(new)
    return not step_raises()
