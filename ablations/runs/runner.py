"""One run, from its settings to `result.json`."""

import copy
import math
import os
from dataclasses import replace
from pathlib import Path

from ablations.config.keys import with_values
from ablations.console import say
from ablations.errors import InputError
from ablations.identity.hashing import fingerprint
from ablations.runs.display import default_style
from ablations.runs.provenance import code_fingerprint, keep_sources, provenance
from ablations.runs.run import Run
from ablations.runs.stages import Chain, callbacks_note
from ablations.runs.tracking import Trackers
from ablations.runs.unfinished import new_result, save_failure
from ablations.runs.wandb_run import Tags
from ablations.store.curves import read_curves, surviving_curves, write_curves
from ablations.store.files import copy_file
from ablations.store.folders import holding, set_aside
from ablations.store.manifest import TEST, read_manifest
from ablations.store.result import MANIFEST, WEIGHTS, Result, Scores, StageResult, read_result
from ablations.task import Task, load_weights
from ablations.training.evaluation import Evaluator
from ablations.training.hardware import determinism
from ablations.training.loop import Diverged
from ablations.training.module import StageModule
from ablations.training.ranks import Ranks
from ablations.training.signals import StopFlag, stop_flag


def execute(run: Run, tags: Tags, tested: bool = True, until: str | None = None) -> Result:
    """Do what is left of the run, until it has finished or diverged. A failure is recorded, and raised.

    A tuning trial is not `tested`. Nor is the job of a shared stage, which trains only `until` that stage.
    """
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
            begun = ranks.from_leader(lambda: begin(run, ranks, stored, backend))
            try:
                with Trackers(run, begun, tags, ranks.leads, stop) as trackers:
                    chain = Chain(run, Evaluator(ranks, run.config.evaluation), trackers)
                    try:
                        chain.train(until)
                    except Diverged as error:
                        return ranks.from_leader(replace(begun, status="diverged", cause=str(error)).save)
                    if tested:
                        return test(chain, begun)
                    return ranks.from_leader(lambda: finish_untested(chain, begun, until))
            except Exception as error:
                save_failure(run.folder, run.resolved_config, error, ranks.rank)
                raise


def begin(run: Run, ranks: Ranks, stored: Result | None, backend: str | None) -> Result:
    for log in run.folder.glob("error-rank*.log"):
        log.replace(log.with_name(f"earlier-{log.name}"))
    keep_sources(run.code.sources, run.folder)
    if not stored and (reason := run.identity.why_new()):
        say(f"{reason}, so this is a new run.")
    result = new_result(run.folder, run.resolved_config)
    return replace(
        result,
        started=(stored or result).started,
        backend=backend,
        provenance=provenance(ranks.device, ranks.size),
        fingerprints=replace(run.identity.fingerprints, code=[code_fingerprint(type(run.task))]),
    ).save()


def test(chain: Chain, begun: Result) -> Result:
    """Test the last stage's model from its stored weights, just as `eval.py` will."""
    run, ranks, task = chain.run, chain.evaluator.ranks, chain.run.task
    module = trained_module(task, run.out / chain.winners[-1].folder, ranks)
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
    result = replace(begun, metrics=metrics, series=task.series(module, chain.evaluator, metrics))
    return ranks.from_leader(lambda: finish(chain, module, result))


def trained_module(task: Task, folder: Path, ranks: Ranks) -> StageModule:
    module, path = task.module(task.stages[-1]), folder / WEIGHTS
    try:
        module.network.load_state_dict(load_weights(path))
    except RuntimeError as error:
        raise InputError(f"{path} holds another model's weights. Restore the run's own.") from error
    return module.to(ranks.device).eval()


def finish(chain: Chain, module: StageModule, tested: Result) -> Result:
    run, task, stages, last = chain.run, chain.run.task, chain.winners, chain.winners[-1]
    copy_file(run.out / last.folder / WEIGHTS, run.folder / WEIGHTS)
    task.export(module, run.folder)
    baselines = task.baselines(chain.evaluator)
    costs = {
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        **task.costs(module),
        "step_seconds": last.step_seconds,
        "data_wait_seconds": last.data_wait_seconds,
        "busy_seconds": last.busy_seconds,
        **training_costs(chain, module),
        "peak_memory_bytes": last.peak_memory_bytes,
    }
    manifests = {stage.name: read_manifest(run.out / stage.folder / MANIFEST) for stage in stages}
    manifests[TEST] = run.identity.manifest(TEST)
    result = replace(
        tested,
        baselines=baselines,
        costs={name: cost for name, cost in costs.items() if cost is not None},
        unverified_costs=task.unverified_costs(module),
        stated_costs=task.stated_costs(module),
        fingerprints=replace(
            tested.fingerprints,
            manifests={part: manifest for part, manifest in manifests.items() if manifest},
            batches=fingerprint([stage.batches for stage in stages]),
            initial_weights={k: v for stage in reversed(stages) for k, v in stage.initial_weights.items()},
            consumed={f"{stage.name} {stage.steps}": stage.consumed for stage in stages if stage.consumed},
        ),
    )
    chain.trackers.summarise(result := save_finished(chain, result, stages))
    return result


def finish_untested(chain: Chain, begun: Result, until: str | None) -> Result:
    if until:
        return save_finished(chain, begun, chain.winners[-1:])
    task = chain.run.task
    costs = training_costs(chain, task.module(task.stages[-1]))
    result = replace(begun, costs=costs, baselines=task.references("val", chain.evaluator))
    return save_finished(chain, result, chain.winners)


def training_costs(chain: Chain, last_module: StageModule) -> Scores:
    """The seconds of all stages, and the FLOPs of all their forward passes if the task counts them."""
    run, flops = chain.run, 0.0
    seconds = {"train_seconds": sum(stage.seconds for stage in chain.winners)}
    for stage in chain.winners:
        module = last_module if stage is chain.winners[-1] else run.task.module(stage.name)
        if not (per_sample := run.task.costs(module).get("flops")):
            return seconds
        flops += stage.steps * run.config[stage.name].batch_size * per_sample
    return {"train_flops": flops} | seconds


def save_finished(chain: Chain, result: Result, stages: list[StageResult]) -> Result:
    write_curves(result.folder, surviving_curves(*(chain.run.out / stage.folder for stage in stages)))
    stages = [replace(stage, initial_weights={}) for stage in stages]
    chain.trackers.result = replace(result, status="finished", stages=stages).save()
    return chain.trackers.result


def reuse(run: Run, result: Result, tags: Tags) -> None:
    """Verify a run that has ended, repair its files, and send it to any logger that lacks it."""
    for part, manifest in result.fingerprints.manifests.items():
        run.identity.refuse_other_manifest(result.folder, part, manifest)
    callbacks = [name for stage in result.stages for name in stage.callbacks]
    say(f"{run.name} has already {result.status}.{callbacks_note(run, callbacks)}")
    if any(run.config.get("callbacks", {})):
        say("Nothing is trained, so the callbacks are not called; fresh=true starts over.", "yellow")
    if result.status != "finished":
        return
    repair(result.folder, [run.out / stage.folder for stage in result.stages])
    try:
        with Trackers(run, result, tags, leads=True, stop=StopFlag()) as trackers:
            if trackers.loggers or trackers.wandb.remote:
                trackers.log(surviving_curves(run.folder))
                trackers.summarise(result)
    except InputError as error:
        say(f"The run was not logged: {error}", "yellow")


def repair(run: Path, stages: list[Path]) -> None:
    """Restore a finished run's files from its stages, or say how to make them again. Its scores stand."""
    parts = [stage / "curves.csv" for stage in stages]
    try:
        if len(read_curves(run)) < sum(path.read_bytes().count(b"\n") - 1 for path in parts if path.exists()):
            raise InputError(f"{run / 'curves.csv'} is cut short.")
    except InputError as error:
        if all(map(Path.exists, parts)):
            write_curves(run, surviving_curves(*stages))
            say(f"{error} Restored it from the run's stages.", "yellow")
    # Weights that are absent were deleted to save space.
    for path in filter(Path.exists, [run / WEIGHTS, run / "encoder" / WEIGHTS]):
        if fault := fault_of(path, run):
            if path.parent == run and not fault_of(stages[-1] / WEIGHTS, stages[-1]):
                copy_file(stages[-1] / WEIGHTS, path)
                fault = f"{path} was damaged. Restored it from the run's last stage."
            say(fault, "yellow")


def fault_of(weights: Path, owner: Path) -> str | None:
    try:
        load_weights(weights, owner)
    except InputError as error:
        return str(error)
    return None


def execute_untested(run: Run, folder: Path, tags: Tags, until: tuple[str, float] | None = None) -> Result:
    """The stages go where the run would put them, and `folder` gets the state, progress and tracebacks.

    `until` is the last stage to train and its one learning rate. A tuning trial has none, and trains all.
    """
    narrowed = copy.copy(run)
    narrowed.folder = folder
    if until:
        narrowed.config = with_values(run.config, {f"{until[0]}.lr": until[1]})
    return execute(narrowed, tags, tested=False, until=until[0] if until else None)
