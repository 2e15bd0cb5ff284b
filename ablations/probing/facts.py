"""What a reader must know to trust a probe's figures, or to repeat it."""

from collections.abc import Sequence
from math import isfinite

import torch

from ablations.probing.measuring import Reference, Survey, clock_for
from ablations.probing.result import Measurement
from ablations.probing.settings import spelled
from ablations.reports.wording import counted

FEW_INPUTS = 8


def facts_of(survey: Survey, trials: Sequence[Measurement]) -> dict[str, str]:
    device, precision = survey.queries.device, str(survey.queries.dtype).removeprefix("torch.")
    hardware = device.type.upper()
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        hardware += f", {counted(torch.get_num_threads(), 'thread')}"
    clock = "the thread's CPU time" if clock_for(device).__name__ == "thread_time" else "wall time"
    calls = "; ".join(f"{count} with {shapes}" for shapes, count in survey.counts.items())
    return {
        "Inputs": counted(len(trials[0].errors), "input"),
        "Tokens": f"{survey.tokens:,}: {survey.prefix} before a grid of {spelled(survey.grid)}",
        "Rerouted calls": calls,
        "Device": f"{hardware}; {precision}; torch {torch.__version__}",
        "Back end": ", ".join(dict.fromkeys(trial.backend for trial in trials)),
        "Timing": f"The best of interleaved repeats on the first batch, in {clock}",
    }


def cautions_of(survey: Survey, trials: Sequence[Measurement], first: Reference | None = None) -> list[str]:
    cautions, inputs = [], len(trials[0].errors)
    if inputs < 2:
        cautions.append(f"An interval, and so a choice, needs at least 2 inputs. Give {FEW_INPUTS} or more.")
    elif inputs < FEW_INPUTS:
        cautions.append(f"With only {inputs} inputs the intervals are rough. Give {FEW_INPUTS} or more.")
    if inputs > 1 and any(len(set(trial.errors)) == 1 for trial in trials if trial.setting.keep < 1):
        cautions.append(
            "A setting has the same error on every input, so its interval has no width and bounds nothing. "
            "Give more varied inputs, or a measure that does not count rare events."
        )
    if survey.left:
        cautions.append(
            f"{counted(survey.left, 'attention call')} in each pass stayed dense, and density and speed-up "
            f"leave {'them' if survey.left > 1 else 'it'} out: {survey.describe_left()}."
        )
    if first and first.attention_batch > first.inputs:
        cautions.append(
            f"The first batch counts as {counted(first.inputs, 'input')}, but its attention has a batch of "
            f"{first.attention_batch}. If those are windows or frames, each was tiled on its own."
        )
    if broken := sum(not isfinite(trial.error) for trial in trials):
        cautions.append(f"The error is not finite for {counted(broken, 'setting')}, which cannot be chosen.")
    return cautions
