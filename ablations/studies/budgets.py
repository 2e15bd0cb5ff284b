"""`plan.match`: give every arm the baseline's parameters, or its training FLOPs."""

import math
from dataclasses import replace
from typing import Any

from omegaconf import OmegaConf

from ablations.config.keys import as_typed
from ablations.errors import InputError
from ablations.runs.run import Run
from ablations.store.study import Check, Plan
from ablations.studies.planning import GridRun, beside_baselines

TOLERANCE = 0.01

Changes = dict[str, Any]  # key -> its new value


def parameters(run: Run) -> float:
    """The number of parameters of the tested model, as in the report."""
    return sum(parameter.numel() for parameter in run.task.module(run.task.stages[-1]).parameters())


def stage_flops(run: Run) -> dict[str, tuple[int, float]]:
    """Each stage's steps, and the FLOPs of a step's forward pass."""
    task, found = run.task, {}
    for stage in task.stages:
        module = task.module(stage)
        unknown = {*task.unverified_costs(module)} - {*task.stated_costs(module)}
        if not (flops := task.costs(module).get("flops")) or "flops" in unknown:
            raise InputError(
                f"plan.match=flops cannot be met: the FLOPs of {run.config.arm} are unverified.\n"
                "State them in a method flops(), or a function flops(model) (docs/adding-an-arm.md#flops)."
            )
        found[stage] = task.recipe(stage, run.lrs(stage)[0]).steps, flops * run.config[stage].batch_size
    return found


def training_flops(run: Run) -> float:
    return sum(steps * flops for steps, flops in stage_flops(run).values())


def mlp_width_for(run: Run, baseline: Run) -> Changes:
    if (keys := run.task.schema.mlp_keys) is None:
        raise InputError(f"plan.match=parameters cannot be met: task={run.config.task.name} names no MLP.")
    ratio, dim = (OmegaConf.select(run.config, key) for key in keys)
    if not ratio:
        raise InputError("plan.match=parameters cannot be met: the model has no MLP to widen.")
    width, count = int(ratio * dim), parameters(run)

    def with_width(width: int) -> Changes:
        return {keys[0]: math.ceil(width / dim * 1e4) / 1e4}  # up, since models round the width down

    wider = run.with_values(with_width(2 * width))
    nearest = width + round((parameters(baseline) - count) / (parameters(wider) - count) * width)
    return {} if nearest == width else with_width(max(nearest, 1))


def steps_for(run: Run, baseline: Run) -> Changes:
    ours, theirs = stage_flops(run), stage_flops(baseline)
    if ours.keys() != theirs.keys():
        raise InputError("plan.match=flops cannot be met: the arms train different stages.")
    steps = {stage: max(round(math.prod(theirs[stage]) / flops), 1) for stage, (_, flops) in ours.items()}
    return {f"{stage}.steps": count for stage, count in steps.items() if count != ours[stage][0]}


def matched(budget: str, label: str, run: Run, baseline: Run) -> tuple[Changes, Check]:
    if budget == "parameters":
        name, size, changes = "parameters", parameters, mlp_width_for(run, baseline)
        fix = "Change its size in plan.arms, or the baseline's."
    else:
        name, size, changes = "training FLOPs", training_flops, steps_for(run, baseline)
        fix = "Train the baseline for more steps."
    ratio = size(run.with_values(changes)) / size(baseline)
    setting = " ".join(f"{key}={as_typed(value)}" for key, value in changes.items()) or "its own settings"
    detail = f"{label} has {ratio:.1%} of the baseline's {name}, with {setting}."
    if abs(ratio - 1) > TOLERANCE:
        raise InputError(f"plan.match={budget} cannot be met within {TOLERANCE:.0%}: {detail}\n{fix}")
    tasks = (run.task, baseline.task) if budget == "flops" else ()
    if stated := [one.config.arm for one in tasks if "flops" in one.stated_costs(one.module(one.stages[-1]))]:
        detail += f" That rests on the FLOPs of {' and '.join(dict.fromkeys(stated))} as stated, not counted."
    return changes, Check("Budget", "unverified" if stated else "passed", detail)


def match_budgets(plan: Plan, runs: list[GridRun]) -> tuple[Plan, list[GridRun], list[Check]]:
    """The runs with what was set for them, and the plan with that among what varies."""
    budget, found, checks = runs[0].run.config.plan.match, {}, []
    for each, baseline in beside_baselines(plan, runs) if budget else ():
        if baseline and baseline is not each:
            found[each.arm], check = matched(budget, each.title, each.run, baseline.run)
            checks.append(check)
    runs = [each.with_values(found.get(each.arm, {})) for each in runs]
    varies = dict.fromkeys([*plan.varies, *(key for changes in found.values() for key in changes)])
    return replace(plan, varies=list(varies)), runs, checks
