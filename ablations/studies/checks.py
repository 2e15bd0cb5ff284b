"""Is the comparison fair? Asked of the built models and real batches, before anything trains."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple, get_args

from omegaconf import OmegaConf

from ablations.config.keys import as_typed, is_under, plain
from ablations.config.schema import Schema
from ablations.console import printable, say, with_progress
from ablations.errors import InputError
from ablations.grouping import grouped
from ablations.launchers.job import Launcher
from ablations.launchers.slots import threads_of
from ablations.runs.accumulation import min_accumulation
from ablations.runs.display import show_checks
from ablations.runs.revisions import announce_stale, revisions
from ablations.store.study import Check, Outcome, Plan
from ablations.studies.budgets import match_budgets
from ablations.studies.costs import Cost, device_of, measure_cost, show_costs
from ablations.studies.effects import effect_checks
from ablations.studies.estimate import cost_check, ladder_checks, memory_checks
from ablations.studies.grid import Grid
from ablations.studies.planning import INCIDENTAL, GridRun, beside_baselines, differing_keys
from ablations.studies.timing_jobs import run_timing_jobs, with_stored_timings
from ablations.studies.tuning import Tuner
from ablations.task import Task
from ablations.training.randomness import CPU

LOGIN_NODE_SAMPLES = 4
TROUBLES = {
    "Memory": "A step would not fit on the GPU",
    "Cost": "The study may cost more than plan.max_gpu_hours",
    **dict.fromkeys(["Jobs", "Locks"], "The timing jobs did not work"),
}
RUN_COSTS = ("train_flops", "parameters", "step_seconds", "train_seconds", "peak_memory_bytes")
REDRAW = (
    "Draw it in a reset_parameters() of its module, in the same way in all arms. "
    "If the arms are not meant to share it, rename it in one."
)


class BuiltArm(NamedTuple):
    """One arm of one group, at the study's first seed."""

    group: str
    label: str
    task: Task
    initial_weights: dict[str, str]  # their digests
    batches: list[str]
    costs: dict[str, Cost]  # by stage
    cost_names: list[str]  # of what its runs will record
    checks: list[Check]  # its task's


def checked(
    grid: Grid, plan: Plan, runs: list[GridRun], launcher: Launcher, time_jobs: bool
) -> tuple[Plan, list[GridRun], list[Check]]:
    """Resolve what takes built models, show the checks, and refuse the study if one has failed."""
    count = f"{'at most ' if plan.looks else ''}{len({each.name for each in runs})}"
    say(f"Study {grid.name}: {count} runs, against the baseline {plan.baseline}", "bold")
    for rung, words in (plan.ladder or {}).items():
        say(printable(f"Rung {rung}: {' '.join(words) or 'as configured'}"))
    if plan.tune:
        say(Tuner(plan, runs).describe())
    for note in dict.fromkeys(note for each in runs for note in each.run.task.notices):
        say(note)
    if failures(checks := most_severe(custom_code_checks(plan, runs))):  # the others need a valid operator
        show_checks(checks)
    else:
        plan, runs, budgets = match_budgets(plan, runs)
        runs = with_accumulation(plan, runs, launcher.trains_here)
        refuse_overwritten(runs)
        announce_stale([each.run for each in runs], plan.tune_seeds or ())
        runs = [each.with_values(revisions(each.run)) for each in with_progress("Verifying the runs", runs)]
        checks = run_checks(grid, plan, runs, checks + budgets, launcher, time_jobs)
    if failed := failures(checks):
        trouble = TROUBLES.get(failed[0], "The comparison would not be fair")
        raise InputError(f"{trouble}, so nothing was trained. Failed: {', '.join(failed)}.")
    return plan, runs, checks


def failures(checks: list[Check]) -> list[str]:
    return [check.name for check in checks if check.outcome == "failed"]


def most_severe(checks: Iterable[Check]) -> list[Check]:
    """One check of each name, with the details of all that share its most severe outcome."""
    details: dict[str, dict[Outcome, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for check in checks:
        details[check.name][check.outcome][check.detail] = None
    outcomes = {name: min(found, key=get_args(Outcome).index) for name, found in details.items()}
    return [Check(name, outcome, " ".join(details[name][outcome])) for name, outcome in outcomes.items()]


def custom_code_checks(plan: Plan, runs: list[GridRun]) -> Iterator[Check]:
    """The checks of users' operators and models."""
    arms = beside_baselines(plan, runs)
    found = [(each.planned.label, each.run.arm_checks(baseline and baseline.run)) for each, baseline in arms]
    for label, checks in found:
        for check in checks:
            common = all(check in its for _, its in found) and any(other != label for other, _ in found)
            yield replace(check, detail=f"{'Every arm' if common else label}: {check.detail}")


def with_accumulation(plan: Plan, runs: list[GridRun], trains_here: bool) -> list[GridRun]:
    """Resolve `trainer.accumulate=auto`, the number of micro-batches in gradient accumulation."""
    automatic = {each.arm for each in runs if each.settings.config.trainer.accumulate == "auto"}
    if not (arms := [each.run for each, _ in beside_baselines(plan, runs) if each.arm in automatic]):
        return runs
    say(f"trainer.accumulate=auto comes to {(count := min_accumulation(arms, trains_here))}, for every arm.")
    changes = {} if count == 1 else {"trainer.accumulate": count}
    return [each.with_values(changes) if each.arm in automatic else each for each in runs]


def refuse_overwritten(runs: list[GridRun]) -> None:
    """What is trained is what was asked for: each override must hold in a run that it was given to."""
    held, overwritten = set[tuple[str, str]](), {}
    for _, settings, run in runs:
        for key, text in settings.overrides.items() - held:
            asked, used = plain(OmegaConf.select(settings.config, key)), run.resolved_values.get(key)
            if used is None or asked in (used, "auto", None) or is_under(key, INCIDENTAL):
                held.add((key, text))
            else:
                overwritten[key, text] = as_typed(used)
    for key, text in sorted(overwritten.keys() - held):
        raise InputError(
            f"No run would train with {key}={text}: plan.match or the launcher makes it "
            f"{overwritten[key, text]}. Leave it out."
        )


def run_checks(
    grid: Grid, plan: Plan, runs: list[GridRun], earlier: list[Check], launcher: Launcher, time_jobs: bool
) -> list[Check]:
    arms, here = [each for each, _ in beside_baselines(plan, runs)], launcher.trains_here
    with threads_of([each.run for each in runs]) if here else nullcontext():
        built = [build_arm(each, plan, here) for each in with_progress("Checking the arms", arms)]
    known = dict.fromkeys(name for one in built for name in one.cost_names)
    if plan.choose == "cheapest" and (cost := plan.cost or "flops") not in known:
        raise InputError(f"plan.cost={cost} is no cost of these runs. Choose from {', '.join(known)}.")
    groups = [[one for one in built if one.group == question.group] for question in plan.questions]
    costs, differing = {(one.group, one.label): one.costs for one in built}, differing_keys(runs)
    schemas, untested = [one.task.schema for one in built], "No arm of this study has what it tests."
    weight_keys = [key for schema in schemas for key in schema.weight_keys]
    batch_keys = [key for one in built for key in one.task.batch_keys()]
    found = [
        settings_check(plan, differing, schemas),
        excused(initialisation_check(groups), differing, weight_keys, plan.tune),
        excused(batches_check(groups), differing, batch_keys, plan.tune),
        *effect_checks(arms, [one.initial_weights for one in built], here),
        *(Check(name, "not applicable", untested) for schema in schemas for name in schema.checks),
        *(check for one in built for check in one.checks),
        *(one for group in groups for one in group[0].task.group_checks({a.label: a.task for a in group})),
        *leakage_checks(runs, built),
        *(memory_checks(arms, costs) if not here and arms[0].run.hardware.accelerator == "gpu" else ()),
        *ladder_checks(plan, arms, costs),
    ]
    checks = most_severe(earlier + found)
    if time_jobs and not failures(checks):
        checks += most_severe(run_timing_jobs(plan, arms, launcher, plain(grid.hydra.job.env_set)))
    if time_jobs or not here:
        costs = with_stored_timings(arms, launcher, costs)
    checks.append(cost_check(plan, runs, costs, here))
    show_checks(checks)
    show_costs(costs)
    return checks


def build_arm(each: GridRun, plan: Plan, trains_here: bool) -> BuiltArm:
    task, device = each.run.task, device_of(each.run) if trains_here else CPU
    weights, batches, costs, checks = dict[str, str](), [], {}, []
    varied = {*plan.varies, *task.config.plan.by}
    if trains_here:
        task.backend(device)
    for stage in task.stages:
        module = task.module(stage)
        if not trains_here:
            module.batches.max_first_samples = LOGIN_NODE_SAMPLES
        task.initialise(module, None, device)
        weights = module.initial_weights | weights
        batches.append(module.batches.fingerprint())
        for check in task.checks(module) if stage == task.stages[0] else ():  # later stages get its weights
            is_planned = not varied.isdisjoint(task.schema.check_keys.get(check.name, ()))
            outcome = "varies by plan" if is_planned and check.outcome == "warning" else check.outcome
            whose = "" if check.name == "Leakage" else f"{each.planned.label}: "  # all arms share the data
            checks.append(Check(check.name, outcome, whose + check.detail))
        costs[stage] = measure_cost(each.run, module, timed=trains_here)
    return BuiltArm(*each.arm, task, weights, batches, costs, [*task.costs(module), *RUN_COSTS], checks)


def settings_check(plan: Plan, differing: list[str], schemas: list[Schema]) -> Check:
    # Varying the arm excuses its class, but not an option that the arms share, such as their dropout.
    sections = {schema.group_keys.get(key, key) for schema in schemas for key in plan.varies}
    sections -= {schema.arm_key for schema in schemas}
    differing = [key for key in differing if key != "seed"]  # a setting may follow it, as ${seed}
    if unplanned := [key for key in differing if key not in plan.varies and not is_under(key, sections)]:
        fix = "Give all arms one value, or add it to plan.varies or plan.by."
        return Check("Settings", "failed", f"The arms also differ in {', '.join(unplanned)}. {fix}")
    return Check("Settings", "passed", f"The arms differ only in {', '.join(differing) or 'the seed'}.")


def initialisation_check(groups: list[list[BuiltArm]]) -> Check:
    shared: set[str] = set()
    for group in groups:
        digests = grouped(item for one in group for item in one.initial_weights.items())
        shared |= (names := {name for name, found in digests.items() if len(found) > 1})
        if unequal := [name for name, found in digests.items() if len(set(found)) > 1]:
            detail = f"{len(unequal)} of {len(names)} shared parameters start unequal, such as {unequal[0]}."
            if not all(one.task.keeps_initialisation for one in group):
                return Check("Start", "failed", detail)
            cause = "Each arm draws in its own way, which adds noise to each pair and is compared too."
            return Check("Start", "warning", f"{detail} {cause}")
    if not shared:
        return Check("Start", "not applicable", "No two arms share a parameter.")
    return Check("Start", "passed", f"All {len(shared)} parameters that two or more arms share start equal.")


def batches_check(groups: list[list[BuiltArm]]) -> Check:
    for first, *others in groups:
        if unequal := [one.label for one in others if one.batches != first.batches]:
            return Check("Batches", "failed", f"{unequal[0]} gets other batches than {first.label}.")
    return Check("Batches", "passed", "All arms get the same first batches, in every tensor.")


def excused(check: Check, differing: list[str], upsetting: list[str], tuned: str | None) -> Check:
    """The check, or `varies by plan` where the plan varies or tunes a setting that upsets it."""
    causes = [key for key in differing if is_under(key, upsetting)]
    if check.outcome == "passed" and tuned and is_under(tuned, upsetting):
        return Check(check.name, "varies by plan", f"It will follow each arm's choice of {tuned}.")
    if check.outcome == "failed" and causes:
        return Check(check.name, "varies by plan", f"{check.detail} That follows from {', '.join(causes)}.")
    if check.outcome == "failed" and check.name == "Start":
        return replace(check, detail=f"{check.detail} {REDRAW}")
    return check


def leakage_checks(runs: list[GridRun], built: list[BuiltArm]) -> Iterator[Check]:
    """The Leakage check, unless the task lists no leaks and has its own check of that name."""
    tasks: dict[str, Task] = {}  # one for each data, and each source of weights that may have seen it
    for task in (each.run.task for each in runs):
        sources = [OmegaConf.select(task.config, key) for key in task.schema.weight_keys]
        tasks.setdefault(str([task.data_fingerprint(), task.stages, *sources]), task)
    found = [task.leaks() for task in tasks.values()]
    if leaks := [leak for some in found for leak in some or ()]:
        detail = f"Training inputs reach {len(leaks)} held-out places, such as {leaks[0]}."
        yield Check("Leakage", "failed", detail)
    elif None not in found:
        yield Check("Leakage", "passed", "No part of a validation or test input is in any training input.")
    elif not all(any(check.name == "Leakage" for check in one.checks) for one in built):
        yield Check("Leakage", "unverified", "The task does not look for held-out inputs in training.")
