"""What one step of each arm will cost."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from rich import filesize

from ablations.console import console, plain_table, say
from ablations.runs.fitting import USABLE, estimate_of, fewest_pieces, gpu_bytes
from ablations.runs.run import Run
from ablations.store.study import Check, Outcome, Plan
from ablations.studies.planning import GridRun, beside_baselines
from ablations.training.memory import make_room_for, peak_memory
from ablations.training.module import StageModule
from ablations.training.workers import count_workers

TIMED_STEPS = 3
SIZED_SAMPLES = 4


@dataclass(frozen=True)
class Cost:
    parameters: int
    flops: float | None
    step_seconds: float | None = None
    peak_memory_bytes: int | None = None  # estimated, where the step is not timed
    wait_seconds: float = 0.0  # for a step's data
    sample_bytes: float = 0.0
    kernel_calls: int = 0  # of one forward and backward pass, where the step is not timed


Costs = dict[tuple[str, str], dict[str, Cost]]  # (group, label) -> stage -> cost


def measure_cost(run: Run, module: StageModule, timed: bool) -> Cost:
    """Count a stage's costs, and time its steps if asked. No arm's batch is shrunk to make it fit."""
    sizes = sum(parameter.numel() for parameter in module.parameters()), run.task.costs(module).get("flops")
    trainer, stage, device = run.config.trainer, module.batches.stage, module.device
    tensors = (
        value for step in range(SIZED_SAMPLES) for value in module.batches.training(step, range(1)).values()
    )
    cost = Cost(*sizes, sample_bytes=sum(value.nbytes for value in tensors) / SIZED_SAMPLES)
    if not timed:
        if estimate := estimate_of(run, stage):
            return replace(
                cost, peak_memory_bytes=estimate.total(trainer.accumulate), kernel_calls=estimate.calls
            )
        return cost
    step_seconds, wait = time_steps(run, module)
    if workers := count_workers(trainer, device.type == "cuda", module.recipe.steps):
        wait = max(wait / workers - step_seconds, 0)
    with precision_of(run, device):
        memory = peak_memory(module, micro_batch_size(run, module))
    return replace(cost, step_seconds=step_seconds, peak_memory_bytes=memory, wait_seconds=wait)


def precision_of(run: Run, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=run.hardware.precision == "bf16")


def micro_batch_size(run: Run, module: StageModule) -> int:
    return module.batches.batch_size // (run.hardware.ranks * run.config.trainer.accumulate)


def time_steps(run: Run, module: StageModule) -> tuple[float, float]:
    """The median seconds of a few steps, and of loading their data."""
    trainer, stage, samples = run.config.trainer, module.batches.stage, micro_batch_size(run, module)
    make_room_for(module)
    recipe = run.task.recipe(stage, run.lrs(stage)[0])
    module.prepare(recipe, activation_checkpointing=trainer.activation_checkpointing, compile=False)
    seconds, loading = [], []
    for step in range(min(TIMED_STEPS, recipe.steps // 8 + 1)):
        asked = time.perf_counter()
        batch = module.on_device(module.batches.training(step, range(samples)))
        loading.append(time.perf_counter() - asked)
        for _ in range(2):  # the first warms up: a GPU's libraries plan anew for each shape
            began = time.perf_counter()
            with precision_of(run, module.device):
                loss = module.train().loss(batch)
            loss.backward()
            StageModule.on_before_optimizer_step(module, module.optimizer)  # a task's may need a Trainer
            module.optimizer.step()
            module.zero_grad()
            loss.item()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * trainer.accumulate, statistics.median(loading) * trainer.accumulate


def with_accumulation(plan: Plan, runs: list[GridRun], trains_here: bool) -> list[GridRun]:
    """Settle `trainer.accumulate=auto`."""
    arms = [each for each, _ in beside_baselines(plan, runs) if is_automatic(each)]
    if not arms:
        return runs
    accumulate = fewest_pieces([each.run for each in arms], trains_here)
    say(f"trainer.accumulate=auto comes to {accumulate}, for every arm.")
    changes = {} if accumulate == 1 else {"trainer.accumulate": accumulate}
    return [each.with_values(changes) if is_automatic(each) else each for each in runs]


def is_automatic(each: GridRun) -> bool:
    return each.settings.config.trainer.accumulate == "auto"


def memory_checks(runs: list[GridRun], costs: Costs) -> Iterator[Check]:
    """The Memory check of jobs on GPUs, from the estimates."""
    if (run := runs[0].run).hardware.accelerator != "gpu":
        return
    capacity, needs = gpu_bytes(run, trains_here=False), {}
    for (group, label), stages in costs.items():
        for stage, cost in stages.items():
            name = f"{stage} of {label}{group and f' on {group}'}"
            if cost.peak_memory_bytes is None:
                yield Check("Memory", "unverified", f"The shapes in {name} depend on its values.")
            else:
                needs[name] = cost.peak_memory_bytes
    if needs:
        name = max(needs, key=needs.__getitem__)
        outcome: Outcome = (
            "passed"
            if needs[name] <= USABLE * capacity
            else "warning"
            if USABLE * needs[name] <= capacity
            else "failed"
        )
        fix = (
            ""
            if outcome == "passed"
            else " Set trainer.accumulate=auto, or for another GPU trainer.gpu_memory_gb."
        )
        size = filesize.decimal(needs[name])
        yield Check(
            "Memory",
            outcome,
            f"The largest step, {name}, needs an estimated {size} of {capacity / 1e9:g} GB.{fix}",
        )


def ladder_checks(plan: Plan, runs: list[GridRun], costs: Costs) -> Iterator[Check]:
    """Do the rungs come cheapest first? By the FLOPs of training the baseline."""
    ladders: dict[str, dict[str, float]] = defaultdict(dict)
    for (planned, settings, run), _ in beside_baselines(plan, runs) if plan.ladder else ():
        if planned.label == plan.baseline:
            ladders[run.group][settings.rung] = sum(
                run.task.recipe(stage, 0).steps * run.config[stage].batch_size * (cost.flops or math.nan)
                for stage, cost in costs[planned.group, planned.label].items()
            )
    for flops in ladders.values():
        ratios = {rung: own / next(iter(flops.values())) for rung, own in flops.items()}
        listed = ", ".join(f"{rung} {ratio:.3g}" for rung, ratio in ratios.items())
        detail = f"The baseline's training FLOPs, over those of the first rung: {listed}."
        if any(map(math.isnan, ratios.values())):
            yield Check("Ladder", "unverified", "The task counts no FLOPs, so the rungs' order is as given.")
        elif list(ratios.values()) == sorted(ratios.values()):
            yield Check("Ladder", "passed", detail)
        else:
            yield Check("Ladder", "failed", f"{detail} List the rungs of plan.ladder cheapest first.")


def show_costs(costs: Costs) -> None:
    table = plain_table("Arm", "Stage")
    for heading in ("Parameters", "MFLOPs", "Step", "Peak memory", "Data wait"):
        table.add_column(heading, justify="right")
    for (group, label), stages in costs.items():
        for index, (stage, cost) in enumerate(stages.items()):
            table.add_row(
                "" if index else f"{group} {label}".strip(),
                stage,
                f"{cost.parameters:,}",
                "" if cost.flops is None else f"{cost.flops / 1e6:,.1f}",
                "" if cost.step_seconds is None else f"{cost.step_seconds * 1000:,.0f} ms",
                "" if cost.peak_memory_bytes is None else filesize.decimal(cost.peak_memory_bytes),
                "" if cost.step_seconds is None else f"{cost.wait_seconds * 1000:,.0f} ms",
            )
    console.print("", table, "")
