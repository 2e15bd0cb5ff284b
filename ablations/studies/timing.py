"""Time the steps of all arms in turns, so that no arm's time is of another day, load or back end."""

import torch

from ablations.console import say, with_progress
from ablations.launchers.slots import make_slots, thread_count
from ablations.runs.run import Run
from ablations.runs.unfinished import cause_of
from ablations.store.study import Plan, StepTimes
from ablations.studies.costs import time_steps
from ablations.studies.planning import GridRun
from ablations.training.hardware import determinism

ROUNDS = 5  # where a choice or a multiplier rests on the times
PLOTTED_ROUNDS = 2  # where only a front does


def time_arms(plan: Plan, runs: list[GridRun]) -> list[StepTimes]:
    """The times of each arm as it was tuned; none if this process cannot take a step as a run does."""
    arms = list({(each.planned.group, each.planned.label): each for each in runs}.values())
    if len(arms) < 2 or any(each.run.hardware.ranks > 1 or each.run.config.trainer.compile for each in arms):
        return []
    is_decisive = plan.ladder or (plan.cost or "").endswith("_seconds")
    found = [StepTimes(p.group, p.label, {stage: [] for stage in run.task.stages}) for p, _, run in arms]
    slot, *_ = make_slots(runs[0].run.config.parallel, [each.run for each in runs])
    try:
        with thread_count(slot.threads):
            for _ in with_progress("Timing the arms", range(ROUNDS if is_decisive else PLOTTED_ROUNDS)):
                for times, each in zip(found, arms, strict=True):
                    for stage, rounds in times.stages.items():
                        rounds.append(step_seconds(each.run, stage))
    except Exception as error:  # a measurement of cost never fails a study that has trained
        say(f"The arms could not be timed together. {cause_of(error)}", "yellow")
        return []
    return found


def step_seconds(run: Run, stage: str) -> float:
    """The model is built for each turn, since all arms together may not fit the GPU."""
    module = run.task.module(stage)
    run.task.initialise(module, None, torch.device("cuda:0" if run.hardware.accelerator == "gpu" else "cpu"))
    with determinism(run.config.trainer):
        return time_steps(run, module)[0]
