"""Is the comparison fair? Asked of the built models and real batches, before anything trains."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import get_args

import torch
from omegaconf import OmegaConf

from ablations.config.keys import is_under, plain
from ablations.config.schema import Schema
from ablations.console import printable, say, with_progress
from ablations.errors import InputError
from ablations.launchers.job import Launcher
from ablations.launchers.slots import make_slots, thread_count
from ablations.runs.display import show_checks
from ablations.runs.revisions import announce_stale, revisions
from ablations.store.study import Check, Outcome, Plan
from ablations.studies.budgets import match_budgets
from ablations.studies.costs import (
    Cost,
    ladder_checks,
    measure_cost,
    memory_checks,
    show_costs,
    with_accumulation,
)
from ablations.studies.effects import effect_checks
from ablations.studies.estimate import cost_check
from ablations.studies.grid import Grid
from ablations.studies.pilot_jobs import run_pilot_jobs, with_stored_timings
from ablations.studies.planning import GridRun, beside_baselines, differing_keys, grouped, refuse_overwritten
from ablations.studies.tuning import describe_tuning
from ablations.task import Task

LOGIN_NODE_SAMPLES = 4
TROUBLES = {
    "Memory": "A step would not fit on the GPU",
    "Cost": "The study may cost more than plan.max_gpu_hours",
    **dict.fromkeys(["Jobs", "Locks"], "The pilot's jobs did not work"),
}
RUN_COSTS = ("train_flops", "parameters", "step_seconds", "train_seconds", "peak_memory_bytes")
REMEDIES = {  # for a failure that no setting of the plan explains
    "Start": "Draw it in a reset_parameters() of its module, in the same way in all arms. "
    "If the arms are not meant to share it, rename it in one."
}


@dataclass
class Probe:
    """One arm of one group, built at the study's first seed."""

    label: str
    group: str
    task: Task
    initial_weights: dict[str, str] = field(default_factory=dict)
    batches: list[str] = field(default_factory=list)
    costs: dict[str, Cost] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)  # the task's own
    cost_names: list[str] = field(default_factory=list)  # of what its runs will record


def checked(
    grid: Grid, plan: Plan, runs: list[GridRun], launcher: Launcher, pilot: bool = False
) -> tuple[Plan, list[GridRun], list[Check]]:
    """Settle what takes built models, show the checks, and refuse the study if one has failed."""
    count = f"{'at most ' if plan.looks else ''}{len({each.run.folder for each in runs})}"
    say(f"Study {grid.name}: {count} runs, against the baseline {plan.baseline}", "bold")
    for rung, words in (plan.ladder or {}).items():
        say(printable(f"Rung {rung}: {' '.join(words) or 'as configured'}"))
    if plan.tune:
        say(describe_tuning(plan, runs))
    for notice in dict.fromkeys(notice for each in runs for notice in each.run.task.notices):
        say(notice)
    checks = own_arm_checks(plan, runs)
    if any(check.outcome == "failed" for check in checks):
        show_checks(checks)
    else:
        plan, runs, budgets = match_budgets(plan, runs)
        runs = with_accumulation(plan, runs, launcher.trains_here)
        refuse_overwritten(runs)
        announce_stale([each.run for each in runs], plan.tune_seeds or ())
        runs = [each.with_values(revisions(each.run)) for each in runs]
        checks = run_checks(grid, plan, runs, checks + budgets, launcher, pilot)
    if failed := [check.name for check in checks if check.outcome == "failed"]:
        trouble = TROUBLES.get(failed[0], "The comparison would not be fair")
        raise InputError(f"{trouble}, so nothing was trained. Failed: {', '.join(failed)}.")
    return plan, runs, checks


def own_arm_checks(plan: Plan, runs: list[GridRun]) -> list[Check]:
    """The checks of users' operators and models. They come first, since the others need a sound operator."""
    found = [
        (each.planned.label, each.run.arm_checks(baseline and baseline.run))
        for each, baseline in beside_baselines(plan, runs)
    ]

    def whose(label: str, check: Check) -> str:
        common = all(check in checks for _, checks in found) and any(other != label for other, _ in found)
        return "Every arm" if common else label

    return gravest(
        replace(check, detail=f"{whose(label, check)}: {check.detail}")
        for label, checks in found
        for check in checks
    )


def run_checks(
    grid: Grid, plan: Plan, runs: list[GridRun], earlier: list[Check], launcher: Launcher, pilot: bool
) -> list[Check]:
    differing, trains_here = differing_keys(runs), launcher.trains_here
    arms = [each for each, _ in beside_baselines(plan, runs)]
    slots = make_slots(runs[0].run.config.parallel, [each.run for each in runs]) if trains_here else []
    with thread_count(slots[0].threads if slots else torch.get_num_threads()):  # as a run will have
        probes = [probe(each, trains_here) for each in with_progress("Checking the arms", arms)]
    known = dict.fromkeys(name for one in probes for name in one.cost_names)
    if plan.choose == "cheapest" and (plan.cost or "flops") not in known:
        raise InputError(
            f"plan.cost={plan.cost or 'flops'} is no cost of these runs. Choose from {', '.join(known)}."
        )
    groups = [[one for one in probes if one.group == group] for group in grouped(runs)]
    schemas = [one.task.schema for one in probes]
    batch_keys = [key for one in probes for key in one.task.batch_keys()]
    costs = {(one.group, one.label): one.costs for one in probes}
    untested = "No arm of this study has what it tests."
    checks = gravest(
        [
            *earlier,
            settings_check(plan, differing, schemas),
            excused(
                start_check(groups), differing, [key for s in schemas for key in s.weight_keys], plan.tune
            ),
            excused(batches_check(groups), differing, batch_keys, plan.tune),
            *effect_checks(arms, [one.initial_weights for one in probes], trains_here),
            *(Check(name, "not applicable", untested) for schema in schemas for name in schema.checks),
            *(as_planned(check, one.task, plan) for one in probes for check in one.checks),
            *(check for group in groups for check in group_checks(group)),
            *leakage_checks(runs, probes),
            *([] if trains_here else memory_checks(runs, costs)),
            *ladder_checks(plan, runs, costs),
        ]
    )
    if pilot and all(check.outcome != "failed" for check in checks):
        checks += gravest(run_pilot_jobs(plan, arms, launcher, plain(grid.hydra.job.env_set)))
    if pilot or not trains_here:
        costs = with_stored_timings(arms, launcher, costs)
    checks.append(cost_check(plan, runs, costs, launcher))
    show_checks(checks)
    show_costs(costs)
    return checks


def probe(grid_run: GridRun, trains_here: bool) -> Probe:
    planned, _, run = grid_run
    task, found = run.task, Probe(planned.label, planned.group, run.task)
    on_gpu = trains_here and run.hardware.accelerator == "gpu"
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    if trains_here:
        task.backend(device)
    for stage in task.stages:
        module = task.module(stage)
        if not trains_here:
            module.batches.most_in_first = LOGIN_NODE_SAMPLES
        task.initialise(module, None, device)
        found.initial_weights = module.initial_weights | found.initial_weights
        found.batches.append(module.batches.fingerprint())
        if stage == task.stages[0]:  # later stages take their weights from this one
            found.checks = [
                check
                if check.name == "Leakage"
                else replace(check, detail=f"{planned.label}: {check.detail}")
                for check in task.checks(module)  # that one is of the data, and so the same for all arms
            ]
        found.costs[stage] = measure_cost(run, module, timed=trains_here)
    found.cost_names = [*task.costs(module), *RUN_COSTS]
    return found


def settings_check(plan: Plan, differing: list[str], schemas: list[Schema]) -> Check:
    # Varying the arm excuses its class, but not an option that the arms share, such as their dropout.
    sections = {schema.group_keys.get(key, key) for schema in schemas for key in plan.varies}
    sections -= {schema.arm_key for schema in schemas}
    differing = [key for key in differing if key != "seed"]  # a setting may follow it, as ${seed}
    if unplanned := [key for key in differing if key not in plan.varies and not is_under(key, sections)]:
        fix = "Give all arms one value, or add it to plan.varies or plan.by."
        return Check("Settings", "failed", f"The arms also differ in {', '.join(unplanned)}. {fix}")
    return Check("Settings", "passed", f"The arms differ only in {', '.join(differing) or 'the seed'}.")


def start_check(groups: list[list[Probe]]) -> Check:
    shared: set[str] = set()
    for group in groups:
        digests = defaultdict(list)
        for one in group:
            for name, digest in one.initial_weights.items():
                digests[name].append(digest)
        if unequal := [name for name, found in digests.items() if len(set(found)) > 1]:
            if all(one.task.keeps_initialisation for one in group):
                common = sum(len(found) > 1 for found in digests.values())
                detail = (
                    f"{len(unequal)} of {common} shared parameters will not start equal, such as "
                    f"{unequal[0]}, since each arm draws in its own way. That adds noise to each pair, and "
                    "makes the start a part of what is compared."
                )
                return Check("Start", "warning", detail)
            several = f"{len(unequal)} shared parameters start unequal, such as {unequal[0]}."
            one_only = f"The shared parameter {unequal[0]} starts unequal."
            return Check("Start", "failed", several if unequal[1:] else one_only)
        shared |= {name for name, found in digests.items() if len(found) > 1}
    if not shared:
        return Check("Start", "not applicable", "No two arms share a parameter.")
    return Check("Start", "passed", f"All {len(shared)} parameters that two or more arms share start equal.")


def group_checks(group: list[Probe]) -> list[Check]:
    return group[0].task.group_checks({one.label: one.task for one in group})


def batches_check(groups: list[list[Probe]]) -> Check:
    for first, *others in groups:
        if unequal := [one.label for one in others if one.batches != first.batches]:
            return Check("Batches", "failed", f"{unequal[0]} gets other batches than {first.label}.")
    return Check("Batches", "passed", "All arms get the same first batches, in every tensor.")


def excused(check: Check, differing: list[str], upsetting: list[str], tuned: str | None) -> Check:
    causes = [key for key in differing if is_under(key, upsetting)]
    if check.outcome == "passed" and tuned and is_under(tuned, upsetting):
        return Check(check.name, "varies by plan", f"It will follow each arm's choice of {tuned}.")
    if check.outcome == "failed" and causes:
        return Check(check.name, "varies by plan", f"{check.detail} That follows from {', '.join(causes)}.")
    if check.outcome == "failed" and check.name in REMEDIES:
        return replace(check, detail=f"{check.detail} {REMEDIES[check.name]}")
    return check


def as_planned(check: Check, task: Task, plan: Plan) -> Check:
    """Turn a warning about the very setting that the study sweeps into `varies by plan`."""
    varied = {*plan.varies, *task.config.plan.by}.intersection(task.schema.check_keys.get(check.name, ()))
    return replace(check, outcome="varies by plan") if varied and check.outcome == "warning" else check


def gravest(checks: Iterable[Check]) -> list[Check]:
    """One check of each name, with the details of all that share its gravest outcome."""
    details: dict[str, dict[Outcome, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for check in checks:
        details[check.name][check.outcome][check.detail] = None
    outcomes = {name: min(found, key=get_args(Outcome).index) for name, found in details.items()}
    return [Check(name, outcome, " ".join(details[name][outcome])) for name, outcome in outcomes.items()]


def leakage_checks(runs: list[GridRun], probes: list[Probe]) -> list[Check]:
    """The Leakage check, unless the task lists no leaks and has its own check of that name."""
    check = leakage_check(runs)
    replaced = check.outcome == "unverified" and all(
        any(own.name == check.name for own in one.checks) for one in probes
    )
    return [] if replaced else [check]


def leakage_check(runs: list[GridRun]) -> Check:
    tasks: dict[str, Task] = {}  # one for each data, and each source of weights that may have seen it
    for task in (each.run.task for each in runs):
        sources = [OmegaConf.select(task.config, key) for key in task.schema.weight_keys]
        tasks.setdefault(str([task.data_fingerprint(), task.stages, *sources]), task)
    found = [task.leaks() for task in tasks.values()]
    if leaks := [leak for own in found for leak in own or ()]:
        return Check(
            "Leakage", "failed", f"Training inputs reach {len(leaks)} held-out places, such as {leaks[0]}."
        )
    if None in found:
        return Check("Leakage", "unverified", "The task does not look for held-out inputs in training.")
    return Check("Leakage", "passed", "No part of a validation or test input is in any training input.")
