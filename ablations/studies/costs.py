"""What one step of an arm costs: counted, estimated or timed."""

import statistics
import time
from dataclasses import dataclass, replace

import torch
from rich import filesize

from ablations.console import print_rows, say, with_progress
from ablations.launchers.slots import threads_of
from ablations.runs.accumulation import estimate_of
from ablations.runs.run import Run
from ablations.runs.unfinished import cause_of
from ablations.store.study import Plan, StepTimes
from ablations.studies.planning import Arm, GridRun
from ablations.training.hardware import determinism
from ablations.training.memory import make_room_for, peak_memory
from ablations.training.module import StageModule
from ablations.training.workers import count_workers

TIMED_STEPS = 3
SIZED_SAMPLES = 4
ROUNDS = 5  # of timing all arms, where a choice or a multiplier rests on the times
PLOTTED_ROUNDS = 2  # where only a front does


@dataclass(frozen=True)
class Cost:
    parameters: int
    flops: float | None
    sample_bytes: float
    step_seconds: float | None = None
    wait_seconds: float = 0.0  # for a step's data
    peak_memory_bytes: int | None = None  # estimated, where the step is not timed
    kernel_calls: int = 0  # of one forward and backward pass, where the step is not timed


Costs = dict[Arm, dict[str, Cost]]  # by stage


def measure_cost(run: Run, module: StageModule, timed: bool) -> Cost:
    """Count a stage's costs, and time its steps if asked. No arm's batch is shrunk to make it fit."""
    trainer, flops = run.config.trainer, run.task.costs(module).get("flops")
    samples = (module.batches.training(step, range(1)) for step in range(SIZED_SAMPLES))
    sample_bytes = sum(value.nbytes for sample in samples for value in sample.values()) / SIZED_SAMPLES
    cost = Cost(sum(parameter.numel() for parameter in module.parameters()), flops, sample_bytes)
    if timed:
        step_seconds, wait = time_steps(run, module)
        if workers := count_workers(trainer, module.device.type == "cuda", module.recipe.steps):
            wait = max(wait / workers - step_seconds, 0)
        with precision_of(run, module):
            memory = peak_memory(module, micro_batch_size(run, module))
        return replace(cost, step_seconds=step_seconds, wait_seconds=wait, peak_memory_bytes=memory)
    if found := estimate_of(run, module.batches.stage):
        return replace(cost, peak_memory_bytes=found.total(trainer.accumulate), kernel_calls=found.calls)
    return cost


def device_of(run: Run) -> torch.device:
    return torch.device("cuda:0" if run.hardware.accelerator == "gpu" else "cpu")


def precision_of(run: Run, module: StageModule) -> torch.autocast:
    return torch.autocast(module.device.type, torch.bfloat16, enabled=run.hardware.precision == "bf16")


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
            with precision_of(run, module):
                loss = module.train().loss(batch)
            loss.backward()
            StageModule.on_before_optimizer_step(module, module.optimizer)  # a task's may need a Trainer
            module.optimizer.step()
            module.zero_grad()
            loss.item()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * trainer.accumulate, statistics.median(loading) * trainer.accumulate


def time_arms(plan: Plan, runs: list[GridRun]) -> list[StepTimes]:
    """Time the trained arms in turns, so that no arm's time is of another day, load or back end."""
    arms = {each.arm: each.run for each in runs}
    if len(arms) < 2 or any(run.hardware.ranks > 1 or run.config.trainer.compile for run in arms.values()):
        return []  # this process cannot take a step as such a run does
    rounds = ROUNDS if plan.ladder or (plan.cost or "").endswith("_seconds") else PLOTTED_ROUNDS
    found = {arm: StepTimes(*arm, {stage: [] for stage in run.task.stages}) for arm, run in arms.items()}
    turns = [(arm, run, stage) for arm, run in arms.items() for stage in run.task.stages]
    try:
        with threads_of([each.run for each in runs]):
            for arm, run, stage in with_progress("Timing the arms", turns * rounds):
                module = run.task.module(stage)  # anew, since all arms together may not fit the GPU
                run.task.initialise(module, None, device_of(run))
                with determinism(run.config.trainer):
                    found[arm].stages[stage].append(time_steps(run, module)[0])
    except Exception as error:  # a measurement of cost never fails a study that has trained
        say(f"The arms could not be timed together. {cause_of(error)}", "yellow")
        return []
    return list(found.values())


def show_costs(costs: Costs) -> None:
    rows = [
        {
            "Arm": "" if index else " ".join(arm).strip(),
            "Stage": stage,
            "Parameters": f"{cost.parameters:,}",
            "MFLOPs": "" if cost.flops is None else f"{cost.flops / 1e6:,.1f}",
            "Step": "" if cost.step_seconds is None else f"{cost.step_seconds * 1000:,.0f} ms",
            "Peak memory": "" if cost.peak_memory_bytes is None else filesize.decimal(cost.peak_memory_bytes),
            "Data wait": "" if cost.step_seconds is None else f"{cost.wait_seconds * 1000:,.0f} ms",
        }
        for arm, stages in costs.items()
        for index, (stage, cost) in enumerate(stages.items())
    ]
    print_rows(rows, "Arm", {"Arm", "Stage"}, lambda title, cell: "")
    say("")
