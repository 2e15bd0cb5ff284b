"""One run, from its settings to `result.json`."""

import math
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ablations.console import say
from ablations.errors import InputError
from ablations.identity.hashing import fingerprint
from ablations.identity.ledger import read_entry
from ablations.runs.damage import mend, surviving_curves
from ablations.runs.display import default_style
from ablations.runs.locking import holding
from ablations.runs.provenance import code_fingerprint, keep_sources, provenance
from ablations.runs.run import Run
from ablations.runs.stages import Chain, past_note
from ablations.runs.tracking import Tags, Trackers
from ablations.runs.unfinished import new_result, save_failure
from ablations.store.curves import write_curves
from ablations.store.files import atomically
from ablations.store.folders import set_aside
from ablations.store.manifest import TEST
from ablations.store.result import MANIFEST, WEIGHTS, Result, Scores, StageResult, read_result
from ablations.task import Task, load_weights
from ablations.training.evaluation import Evaluator
from ablations.training.hardware import determinism
from ablations.training.loop import Diverged
from ablations.training.module import StageModule
from ablations.training.ranks import Ranks
from ablations.training.signals import StopFlag, stop_flag


def execute(run: Run, tags: Tags) -> Result:
    """Do what is left of the run, until it has finished or diverged."""
    return attempt(run, tags, train_and_test)


def attempt(run: Run, tags: Tags, work: Callable[[Chain, Result], Result]) -> Result:
    """Do the work in the run's folder, unless it has ended before. A failure is saved, and raised."""
    with stop_flag() as stop, determinism(run.config.trainer):
        ranks = Ranks(run.config.trainer, run.hardware, stop)
        backend = run.task.backend(ranks.device)
        # A requeued job continues the fresh start that it has already made.
        if run.config.fresh and not os.environ.get("SLURM_RESTART_COUNT"):
            ranks.from_leader(lambda: set_aside(run.folders, run.out))
        with holding(run.folder, ranks):
            stored = ranks.from_leader(lambda: read_result(run.folder))
            if stored and stored.status in ("finished", "diverged"):
                if ranks.leads:
                    reuse(run, stored, tags)
                return stored
            result = ranks.from_leader(lambda: begin(run, ranks, stored, backend))
            try:
                with Trackers(run, result, tags, ranks.leads, stop) as trackers:
                    return work(Chain(run, Evaluator(ranks, run.config.evaluation), trackers), result)
            except Exception as error:
                save_failure(run.folder, run.resolved_config, error, ranks.rank)
                raise


def reuse(run: Run, result: Result, tags: Tags) -> None:
    for part, manifest in result.fingerprints.manifests.items():
        run.identity.refuse_other_manifest(result.folder, part, manifest)
    callbacks = [name for stage in result.stages for name in stage.callbacks]
    say(f"{run.name} has already {result.status}.{past_note(run, callbacks)}")
    if any(run.config.get("callbacks", {})):
        say("Nothing is trained, so the callbacks are not called; fresh=true starts over.", "yellow")
    if result.status != "finished":
        return
    mend(result, run.out)
    try:
        with Trackers(run, result, tags, leads=True, stop=StopFlag()) as trackers:
            if trackers.loggers or trackers.wandb.remote:
                trackers.log(surviving_curves(run.folder))
                trackers.summarise(result)
    except InputError as error:
        say(f"The run was not logged: {error}", "yellow")


def begin(run: Run, ranks: Ranks, stored: Result | None, backend: str | None) -> Result:
    for log in run.folder.glob("error-rank*.log"):
        log.replace(log.with_name(f"earlier-{log.name}"))
    keep_sources(run.code.sources, run.folder)
    if not stored and (reason := run.identity.why_new()):
        say(reason)
    result = new_result(run.folder, run.resolved_config)
    return replace(
        result,
        started=(stored or result).started,
        backend=backend,
        provenance=provenance(ranks.device, ranks.size),
        fingerprints=replace(run.identity.fingerprints, code=[code_fingerprint(type(run.task))]),
    ).save()


def train_and_test(chain: Chain, result: Result) -> Result:
    run, ranks, task = chain.run, chain.evaluator.ranks, chain.run.task
    try:
        stages = chain.train(task.stages)
    except Diverged as error:
        return ranks.from_leader(replace(result, status="diverged", cause=str(error)).save)

    # Tested from the stored weights, just as `eval.py` will.
    module = trained_module(task, run.out / stages[-1].folder, ranks)
    metrics = module.score("test", chain.evaluator)
    if lacking := [name for name in task.metrics if name not in metrics]:
        raise InputError(f"The task promises {lacking[0]}, but its module scores only {', '.join(metrics)}.")
    if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
        raise InputError(
            f"{broken[0]} is not finite, though the validation scores were. Look for a NaN or an infinity "
            "among the test samples, or for a score that none of them counts towards."
        )
    with default_style():
        task.draw(module, chain.evaluator, run.folder)
    result = replace(result, series=task.series(module, chain.evaluator, metrics))
    return ranks.from_leader(lambda: finish(chain, module, stages, metrics, result))


def trained_module(task: Task, folder: Path, ranks: Ranks) -> StageModule:
    module = task.module(task.stages[-1])
    try:
        module.network.load_state_dict(load_weights(folder / WEIGHTS))
    except RuntimeError as error:
        raise InputError(
            f"{folder / WEIGHTS} holds another model's weights. Restore the run's own."
        ) from error
    return module.to(ranks.device).eval()


def training_flops(run: Run, tested: StageModule, stages: list[StageResult]) -> Scores:
    """The FLOPs of the forward passes of all steps of all stages, if the task counts them."""
    total = 0.0
    for stage in stages:
        module = tested if stage is stages[-1] else run.task.module(stage.name)
        if not (flops := run.task.costs(module).get("flops")):
            return {}
        total += stage.steps * run.config[stage.name].batch_size * flops
    return {"train_flops": total}


def finish(
    chain: Chain, module: StageModule, stages: list[StageResult], metrics: Scores, begun: Result
) -> Result:
    run, last = chain.run, stages[-1]
    with atomically(run.folder / WEIGHTS) as draft:
        shutil.copyfile(run.out / last.folder / WEIGHTS, draft)
    write_curves(
        run.folder, [point for stage in stages for point in surviving_curves(run.out / stage.folder)]
    )
    run.task.export(module, run.folder)
    manifests = {stage.name: read_entry(run.out / stage.folder / MANIFEST) for stage in stages}
    manifests[TEST] = run.identity.manifest(TEST)
    result = replace(
        begun,
        status="finished",
        metrics=metrics,
        baselines=run.task.baselines(chain.evaluator),
        stages=[replace(stage, initial_weights={}) for stage in stages],
        costs={
            "parameters": sum(parameter.numel() for parameter in module.parameters()),
            **run.task.costs(module),
            "step_seconds": last.step_seconds,
            **({} if last.data_wait_seconds is None else {"data_wait_seconds": last.data_wait_seconds}),
            **({} if last.busy_seconds is None else {"busy_seconds": last.busy_seconds}),
            **training_flops(run, module, stages),
            "train_seconds": sum(stage.seconds for stage in stages),
            "peak_memory_bytes": last.peak_memory_bytes,
        },
        unverified_costs=run.task.unverified_costs(module),
        stated_costs=run.task.stated_costs(module),
        fingerprints=replace(
            begun.fingerprints,
            manifests={part: manifest for part, manifest in manifests.items() if manifest},
            batches=fingerprint([stage.batches for stage in stages]),
            initial_weights={k: v for stage in reversed(stages) for k, v in stage.initial_weights.items()},
            consumed={f"{stage.name} {stage.steps}": stage.consumed for stage in stages if stage.consumed},
        ),
    ).save()
    chain.trackers.summarise(result)
    return result
