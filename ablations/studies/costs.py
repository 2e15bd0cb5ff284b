"""What each arm will cost, and how long the study will take."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from rich import filesize

from ablations.console import console, plain_table, say
from ablations.launchers.slots import make_slots
from ablations.runs.fitting import USABLE, card_bytes, estimate_of, fewest_pieces
from ablations.runs.run import Run
from ablations.store.state import read_state
from ablations.store.study import UNTUNED, Check, Outcome, Plan
from ablations.studies.planning import GridRun, beside_baselines
from ablations.studies.tuning import Tuner
from ablations.training.memory import peak_memory
from ablations.training.module import StageModule
from ablations.training.workers import count_workers

TIMED_STEPS = 3


@dataclass(frozen=True)
class Cost:
    parameters: int
    flops: float | None
    step_seconds: float | None = None
    peak_memory_bytes: int | None = None  # estimated, where the step is not timed
    wait_seconds: float = 0.0  # for a step's data


Costs = dict[tuple[str, str], dict[str, Cost]]  # (group, label) -> stage -> cost


def measure_cost(run: Run, module: StageModule, timed: bool) -> Cost:
    """Steps are timed at the real batch size: no arm's batch is shrunk to make it fit."""
    sizes = sum(parameter.numel() for parameter in module.parameters()), run.task.costs(module).get("flops")
    trainer, stage, device = run.config.trainer, module.batches.stage, module.device
    if not timed:
        estimate = estimate_of(run, stage)
        return Cost(*sizes, None, estimate.total(trainer.accumulate) if estimate else None)
    recipe = run.task.recipe(stage, run.lrs(stage)[0])
    module.prepare(recipe, activation_checkpointing=trainer.activation_checkpointing, compile=False)
    samples = module.batches.batch_size // (run.hardware.ranks * trainer.accumulate)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=run.hardware.precision == "bf16")
    seconds, loading = [], []
    for step in range(1 + min(TIMED_STEPS, recipe.steps // 4 + 1)):  # the first warms up
        asked = time.perf_counter()
        batch = module.on_device(module.batches.training(step, range(samples)))
        began = time.perf_counter()
        loading.append(began - asked)
        with autocast:
            loss = module.train().loss(batch)
        loss.backward()
        module.optimizer.step()
        loss.item()  # waits for the device
        seconds.append(time.perf_counter() - began)
    step_seconds, wait = (statistics.median(own[1:]) * trainer.accumulate for own in (seconds, loading))
    if workers := count_workers(trainer, device.type == "cuda", recipe.steps):
        wait = max(wait / workers - step_seconds, 0)
    with autocast:
        return Cost(*sizes, step_seconds, peak_memory(module, samples), wait)


def with_accumulation(plan: Plan, runs: list[GridRun], trains_here: bool) -> list[GridRun]:
    """Settle `trainer.accumulate=auto`."""
    arms = [each for each, _ in beside_baselines(plan, runs) if is_automatic(each)]
    if not arms:
        return runs
    pieces = fewest_pieces([each.run for each in arms], trains_here)
    say(f"trainer.accumulate=auto comes to {pieces}, for every arm.")
    changes = {} if pieces == 1 else {"trainer.accumulate": pieces}
    return [each.with_values(changes) if is_automatic(each) else each for each in runs]


def is_automatic(each: GridRun) -> bool:
    return each.settings.config.trainer.accumulate == "auto"


def memory_checks(runs: list[GridRun], costs: Costs) -> Iterator[Check]:
    """Of the estimates, for jobs on cards."""
    if (run := runs[0].run).hardware.accelerator != "gpu":
        return
    card, needs = card_bytes(run, trains_here=False), {}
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
            if needs[name] <= USABLE * card
            else "warning"
            if USABLE * needs[name] <= card
            else "failed"
        )
        fix = (
            ""
            if outcome == "passed"
            else " Set trainer.accumulate=auto, or for another card trainer.gpu_memory_gb."
        )
        size = filesize.decimal(needs[name])
        yield Check(
            "Memory",
            outcome,
            f"The largest step, {name}, needs an estimated {size} of {card / 1e9:g} GB.{fix}",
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


def cost_check(plan: Plan, runs: list[GridRun], costs: Costs) -> Check:
    remaining: dict[tuple[str, bool], float] = {}
    searches, judged, pilots = Tuner(plan, runs).standing()
    for planned, _, run in judged + pilots:
        untuned = planned.folder_name.startswith(UNTUNED)  # so whatever lies in its folders may not serve
        earlier = None
        for name, cost in costs[planned.group, planned.label].items():
            if cost.step_seconds is None:
                return Check(
                    "Cost",
                    "passed",
                    "Time is left out, and memory is estimated: another kind of machine will train.",
                )
            candidates = run.candidates(name, earlier)
            if untuned or read_state(run.out / planned.folder_name).status != "finished":
                undone = [one for one in candidates if untuned or not (one.folder / "stage.json").exists()]
                remaining |= {
                    (stage.identity, untuned): stage.recipe.steps * (cost.step_seconds + cost.wait_seconds)
                    for stage in undone
                }
            earlier = candidates[0]
    first = runs[0].run.config
    at_once = len(make_slots(first.parallel, [each.run for each in runs]))
    minutes = sum(remaining.values()) / 60 / at_once
    span = (
        f"{minutes / 60:.1f} hours"
        if minutes > 120
        else f"{minutes:.0f} minutes"
        if minutes > 1.5
        else "a minute"
    )
    pace = "one run" if at_once == 1 else f"{at_once} runs"
    detail = f"About {span} of training is left, {pace} at a time; validation and testing come on top."
    if any(search.chosen is None for search in searches):
        detail += " So do the pilots of searches that must step further."
    if plan.looks:
        detail += " plan.looks may end it sooner."
    return Check("Cost", "passed", detail if remaining else "No training is left.")


def show_costs(costs: Costs) -> None:
    table = plain_table("Arm", "Stage")
    for heading in ("Parameters", "MFLOPs / sample", "Step", "Peak memory"):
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
            )
    console.print("", table, "")
