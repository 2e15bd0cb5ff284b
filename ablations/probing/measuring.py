"""Try each setting on each batch, against the model's dense output."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import inf, isfinite, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ablations.console import counted, with_progress
from ablations.errors import InputError
from ablations.kernels.block_sparse import compute_dtype, resolve_backend
from ablations.kernels.interception import AttentionCall, Interception
from ablations.kernels.switch import as_ltm_inputs, sparse_call, use_ltm
from ablations.probing.cross_attention import refuse_cross_attention
from ablations.probing.passes import Measure, copied, custom_errors, relative_errors, run_pass
from ablations.probing.result import Measurement
from ablations.probing.settings import Layout, Setting, as_input_errors, spelled

MIN_ROUNDS, MAX_ROUNDS = 4, 24
SECONDS_EACH = 0.5  # after MIN_ROUNDS, a work gets about this long
FEW_INPUTS = 8


class Survey(Interception):
    """Counts the calls that could be rerouted by their shapes, and keeps one of each. They stay dense."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(*layout)
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, AttentionCall] = {}

    def reroute(self, call: AttentionCall) -> Tensor:
        if call.shapes() not in self.examples:
            q, k, v = (x.to(compute_dtype(*call[:3])) for x in call[:3])  # as autocast would
            self.examples[call.shapes()] = call._replace(query=q, key=k, value=v)
        self.counts[call.shapes()] += 1
        return call.dense()

    @property
    def queries(self) -> Tensor:
        """The queries of the first call, [B,H,L,D]."""
        return as_ltm_inputs(next(iter(self.examples.values())))[0]


@dataclass
class Reference:
    """What the dense pass on one batch gave."""

    batch: Any
    output: Any
    attention_batch: int
    inputs: int = 0  # how many errors it gives


class Probe:
    """A model and its batches. It keeps each dense output and the first batch's survey, but no sparse one."""

    def __init__(
        self, model: Any, batches: list[Any], layout: Layout, measure: Measure | None, backend: str
    ) -> None:
        self.model, self.batches, self.layout = model, batches, layout
        self.measure, self.backend = measure, backend
        self.started = time.perf_counter(), time.process_time()
        self.survey = Survey(layout)
        self.references = [self.dense_pass(batches[0], self.survey)]

    def dense_pass(self, batch: Any, survey: Survey) -> Reference:
        # A copy, off the GPU: a model may write its next output into the same tensor.
        output = copied(run_pass(self.model, batch, survey), "cpu")
        self.check_same_calls(survey)
        return Reference(batch, output, len(survey.queries))

    def check_same_calls(self, other: Interception) -> None:
        if other.rerouted != self.survey.rerouted:
            raise InputError(
                f"One pass made {self.survey.rerouted} calls to reroute, and another {other.rerouted}.\n"
                "Probe a function that runs each layer in every pass, without a cache of earlier results."
            )

    def switch(self, **options: Any) -> Interception:
        grid, prefix = self.layout
        return use_ltm(grid=grid or None, prefix=prefix, backend=self.backend, **options)

    def errors(self, reference: Reference, attention: Interception) -> list[float]:
        """The error of each input of that batch, with this in place of the model's attention."""
        output = run_pass(self.model, reference.batch, attention)
        self.check_same_calls(attention)
        if self.measure:
            return custom_errors(self.measure, output, reference.output)
        return relative_errors(output, reference.output, reference.batch, reference.attention_batch)

    def run(self, settings: list[Setting]) -> list[Measurement]:
        """Try each setting on each batch. Mass recall is measured only on a grid."""
        q, (grid, prefix), layers = self.survey.queries, self.layout, self.survey.rerouted
        resolve = partial(resolve_backend, self.backend, device=q.device, dtype=q.dtype, head_dim=q.shape[3])
        with as_input_errors(ValueError):
            backends = [resolve(tile_slots=prod(one.tile), same_length=not prefix) for one in settings]
        if grid:
            refuse_cross_attention(self.model, self.batches[0], self.layout, layers)
        errors: list[list[float]] = [[] for _ in settings]
        recalls = np.zeros((len(settings), layers if grid else 0))  # summed over inputs
        passes = list(product(enumerate(self.batches), enumerate(settings)))
        for (number, batch), (row, setting) in with_progress("Passes", passes):
            if number == len(self.references):
                self.references.append(self.dense_pass(batch, Survey(self.layout)))
            reference, by_layer = self.references[number], list[Tensor]()
            switch = self.switch(**setting.options, on_recall=by_layer.append if grid else None)
            errors[row] += (found := self.errors(reference, switch))
            recalls[row] += [len(found) * recall.mean().item() for recall in by_layer]
            reference.inputs = len(found)
        means = (recalls / len(errors[0])).tolist()
        return list(map(Measurement, errors, settings, means, self.speedups(settings), backends))

    def speedups(self, settings: list[Setting]) -> list[float]:
        """Dense time over sparse time of the surveyed calls, with tiling, selection and the prefix."""
        seconds = np.zeros(1 + len(settings))
        for shapes, call in self.survey.examples.items():
            sparse = partial(sparse_call, call, **self.layout._asdict(), backend=self.backend)
            works = [partial(sparse, **setting.options) for setting in settings]
            best = np.array(best_seconds([call.dense, *works], call.query.device))
            seconds += self.survey.counts[shapes] * best
        return (seconds[0] / seconds[1:]).tolist()

    def facts(self, trials: Sequence[Measurement]) -> dict[str, str]:
        """What a reader must know to repeat the probe."""
        survey, device = self.survey, self.survey.queries.device
        hardware, precision = device.type.upper(), str(survey.queries.dtype).removeprefix("torch.")
        if device.type == "cuda":
            hardware = torch.cuda.get_device_name(device)
        elif device.type == "cpu":
            hardware += f", {counted(torch.get_num_threads(), 'thread')}"
        clock = "the thread's CPU time" if clock_for(device) is time.thread_time else "wall time"
        return {
            "Inputs": counted(len(trials[0].errors), "input"),
            "Tokens": f"{survey.tokens:,}: {survey.prefix} before a grid of {spelled(survey.grid)}",
            "Rerouted calls": "; ".join(f"{count} with {shapes}" for shapes, count in survey.counts.items()),
            "Device": f"{hardware}; {precision}; torch {torch.__version__}",
            "Back end": ", ".join(dict.fromkeys(trial.backend for trial in trials)),
            "Timing": f"The best of interleaved repeats on the first batch, in {clock}",
        }

    def warnings(self, trials: Sequence[Measurement]) -> list[str]:
        """What a reader must know to trust the figures."""
        inputs, first, left = len(trials[0].errors), self.references[0], self.survey.left
        warnings, advice = [], f"Give {FEW_INPUTS} or more."
        if inputs < 2:
            warnings.append(f"An interval, and so a choice, needs at least 2 inputs. {advice}")
        elif inputs < FEW_INPUTS:
            warnings.append(f"With only {inputs} inputs the intervals are rough. {advice}")
        if inputs > 1 and any(len(set(trial.errors)) == 1 for trial in trials if trial.setting.keep < 1):
            warnings.append(
                "A setting has the same error on every input, so its interval has no width and bounds "
                "nothing. Give more varied inputs, or a measure that does not count rare events."
            )
        if left:
            warnings.append(
                f"{counted(left, 'attention call')} in each pass stayed dense, and density and speed-up "
                f"leave {'them' if left > 1 else 'it'} out: {self.survey.describe_left()}."
            )
        if self.layout.grid and first.attention_batch > first.inputs:
            warnings.append(
                f"The first batch counts as {counted(first.inputs, 'input')}, but its attention has a batch "
                f"of {first.attention_batch}. If those are windows or frames, each was tiled on its own."
            )
        if count := sum(not isfinite(trial.error) for trial in trials):
            warnings.append(f"{counted(count, 'setting')} cannot be chosen, since the error is not finite.")
        return warnings


def clock_for(device: torch.device) -> Callable[[], float]:
    """The clock to time with: for one CPU thread its CPU time, which other processes do not advance."""
    return time.thread_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter


def best_seconds(works: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Each work's best time. They take turns, so that a change in the machine's load hits all alike."""
    clock = clock_for(device)
    synchronise = torch.cpu.synchronize if device.type == "cpu" else torch.accelerator.synchronize
    best, deadline = [inf] * len(works), clock() + SECONDS_EACH * len(works)
    for done in range(MAX_ROUNDS):
        if done >= MIN_ROUNDS and clock() > deadline:
            break
        for index, work in enumerate(works):
            synchronise(device)
            start = clock()
            work()
            synchronise(device)
            best[index] = min(best[index], clock() - start)
    return [max(seconds, 1e-9) for seconds in best]
