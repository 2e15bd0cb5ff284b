"""Train each stage, or reuse it, and choose among its learning rates."""

import statistics
from dataclasses import dataclass, field, replace

from ablations.errors import InputError
from ablations.identity.ledger import read_entry
from ablations.identity.run import Stage
from ablations.models.weights import save_weights
from ablations.runs.damage import surviving_curves
from ablations.runs.display import StageProgress
from ablations.runs.divergence import noticing_divergence
from ablations.runs.locking import holding
from ablations.runs.provenance import rounding_platform
from ablations.runs.run import Run
from ablations.runs.tracking import Trackers
from ablations.store.curves import Point, write_curves
from ablations.store.files import atomically
from ablations.store.records import read_record, write_record
from ablations.store.result import MANIFEST, WEIGHTS, Candidate, Progress, StageResult
from ablations.training.backend import attention_backends
from ablations.training.evaluation import Evaluator
from ablations.training.hooks import build_callbacks
from ablations.training.loop import Diverged, Loop
from ablations.training.memory import make_room_for, peak_memory


@dataclass
class Chain:
    run: Run
    evaluator: Evaluator
    trackers: Trackers
    won: list[StageResult] = field(default_factory=list)  # of the stages so far
    seconds: float = 0.0  # of all their candidates

    def train(self, names: list[str]) -> list[StageResult]:
        """The winner of each stage, from which the next goes on."""
        winner = None
        for name in names:
            winner, result = self.best(name, winner)
            self.won.append(result)
        return self.won

    def best(self, name: str, earlier: Stage | None) -> tuple[Stage, StageResult]:
        """Train every candidate, and return the one that validation prefers."""
        candidates, (metric, direction) = (
            self.run.candidates(name, earlier),
            self.run.chosen_by(name),
        )
        results = [self.obtain(stage, earlier, alone=len(candidates) == 1) for stage in candidates]
        finished = [index for index, result in enumerate(results) if result.status == "finished"]
        if not finished:
            raise Diverged(f"In {name}, {results[0].cause}. Lower {name}.lr.")
        if metric not in (scores := results[finished[0]].scores):
            raise InputError(f"{name} is judged by {metric}, but its module scores only {', '.join(scores)}.")
        index = (max if direction == "max" else min)(finished, key=lambda i: results[i].scores[metric])
        winner, at_edge = candidates[index], len(candidates) > 1 and index in (0, len(candidates) - 1)
        if len(candidates) > 1:
            self.trackers.log(surviving_curves(winner.folder))
            edge = " It lies at the end of the list, so a better one may lie beyond." if at_edge else ""
            self.evaluator.ranks.say(f"{name}.lr={winner.recipe.lr:g} is best by {metric}.{edge}")
        tried = [Candidate(result.lr, result.status, result.scores.get(metric)) for result in results]
        folder = f"stages/{winner.folder.name}"
        return winner, replace(
            results[index], candidates=tried, chosen_by=metric, lr_at_edge=at_edge, folder=folder
        )

    def obtain(self, stage: Stage, earlier: Stage | None, alone: bool) -> StageResult:
        ranks, path = self.evaluator.ranks, stage.folder / "stage.json"
        title = stage.name if alone else f"{stage.name} lr={stage.recipe.lr:g}"
        section = title.replace(" ", "-")
        with holding(stage.folder, ranks):
            manifest = ranks.from_leader(lambda: read_entry(stage.folder / MANIFEST))
            self.run.identity.refuse_other_manifest(stage.folder, stage.name, manifest)
            result = ranks.from_leader(lambda: read_record(path, StageResult) if path.exists() else None)
            if result is None:
                result = self.train_stage(stage, earlier, title, section)
                self.seconds += result.seconds
                return result
        self.seconds += result.seconds
        if result.identity not in ("", stage.identity):
            raise InputError(f"{stage.folder} holds another stage's record. Move it away, or add fresh=true.")
        ranks.say(f"{title}: reusing {stage.folder}.{past_note(self.run, result.callbacks)}")
        self.trackers.log(surviving_curves(stage.folder), section)
        return result

    def progress_of(self, stage: Stage, title: str, step: int, seconds: float) -> StageProgress:
        run, names = self.run, self.run.task.stages
        steps = {one.name: one.recipe.steps for one in run.stages}
        later = sum(steps[name] * len(run.lrs(name)) for name in names[names.index(stage.name) + 1 :])
        later += stage.recipe.steps * sum(lr > stage.recipe.lr for lr in run.lrs(stage.name))
        folders = [*(one.folder for one in self.won), f"stages/{stage.folder.name}"]
        metric = run.chosen_by(stage.name).metric
        begun = Progress(stage.name, step, stage.recipe.steps, None, None, metric, self.seconds + seconds)
        return StageProgress(run.folder, title, replace(begun, folders=folders), later)

    def train_stage(self, stage: Stage, earlier: Stage | None, title: str, section: str) -> StageResult:
        ranks, task, settings = self.evaluator.ranks, self.run.task, self.run.config.trainer
        module = task.module(stage.name)
        make_room_for(module)
        task.initialise(module, earlier.folder / WEIGHTS if earlier else None, ranks.device)
        module.prepare(
            stage.recipe, activation_checkpointing=settings.activation_checkpointing, compile=settings.compile
        )
        loop = Loop(module, stage.folder, self.evaluator)
        loop.restore()
        history = loop.history
        if module.step:
            note = past_note(self.run, history.callbacks)
            ranks.say(f"{title}: resuming at step {module.step}.{note}")
            self.trackers.log(history.points, section)
        elif ranks.leads and (manifest := self.run.identity.manifest(stage.name)):
            write_record(stage.folder / MANIFEST, manifest)
        platforms = history.code = sorted({*history.code, rounding_platform()})
        progress = self.progress_of(stage, title, module.step, history.seconds)
        progress.latest = {one.metric: one.value for one in history.points if one.metric in progress.shown}

        def listen(step: int, points: list[Point]) -> None:
            if ranks.leads:
                self.trackers.log(points, section)
                progress.update(step, points)

        lr, steps = stage.recipe.lr, stage.recipe.steps
        result = StageResult(
            name=stage.name, lr=lr, steps=steps, identity=stage.identity, platforms=platforms
        )
        try:
            with progress.shown_if(ranks.leads), noticing_divergence(task, module):
                scores = loop.run(listen, build_callbacks(self.run.config), self.trackers.loggers)
        except Diverged as error:
            result = replace(result, status="diverged", cause=str(error))
            ranks.say(f"{title}: {error}.", "yellow")
        else:
            samples = module.batches.batch_size // (ranks.size * settings.accumulate)
            with ranks.fabric.autocast():
                memory, backends = peak_memory(module, samples), attention_backends(module, samples)
            result = replace(
                result,
                scores=scores,
                callbacks=history.callbacks,
                seconds=history.seconds,
                modes=history.modes,
                step_seconds=statistics.median(history.step_seconds),
                data_wait_seconds=statistics.median(history.wait_seconds) if history.wait_seconds else None,
                busy_seconds=statistics.median(history.busy_seconds) if history.busy_seconds else None,
                attention_backends=backends,
                peak_memory_bytes=memory,
                initial_weights=module.initial_weights,
                batches=module.batches.fingerprint(),
                consumed="" if history.consumed is None else f"{history.consumed:016x}",
                notes=module.notes,
            )

        def commit() -> StageResult:
            if result.status == "finished":
                with atomically(stage.folder / WEIGHTS) as draft:
                    save_weights(module.network, draft)
            write_curves(stage.folder, history.points)
            write_record(stage.folder / "stage.json", result)  # last: it marks the stage as done
            loop.checkpoint.unlink(missing_ok=True)
            return result

        return ranks.from_leader(commit)


def past_note(run: Run, callbacks: list[str]) -> str:
    """A note if earlier work had callbacks that the run no longer has."""
    if gone := set(callbacks) - {type(one).__name__ for one in build_callbacks(run.config)}:
        names = ", ".join(sorted(gone))
        return f" It trained under the callbacks {names}, which may have changed it; fresh=true starts over."
    return ""
