"""Try each setting on each batch, against the model's dense output."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import inf, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ablations.console import with_progress
from ablations.errors import InputError
from ablations.kernels.block_sparse import compute_dtype, resolve_backend
from ablations.kernels.interception import AttentionCall, Interception
from ablations.kernels.switch import as_ltm_inputs, sparse_call, use_ltm
from ablations.probing.cross_attention import refuse_cross_attention
from ablations.probing.passes import (
    Measure,
    count_inputs,
    custom_errors,
    relative_errors,
    run_pass,
    tensors_in,
)
from ablations.probing.result import Measurement
from ablations.probing.settings import Layout, Setting

MIN_ROUNDS, MAX_ROUNDS = 4, 24
SECONDS_EACH = 0.5  # after the fewest rounds, a work gets about this long


class Survey(Interception):
    """Counts the attention calls on the grid by their shapes, and keeps one of each. They stay dense."""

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


@dataclass
class Subject:
    """A model under a probe."""

    model: Callable[..., Any]
    layout: Layout
    measure: Measure | None
    backend: str

    def switch(self, **options: Any) -> Interception:
        return use_ltm(**self.layout._asdict(), backend=self.backend, **options)

    def errors(self, reference: Reference, attention: Interception) -> list[float]:
        """The error of each input of that batch, with this in place of the model's attention."""
        output = run_pass(self.model, reference.batch, attention)
        if self.measure:
            device = next(tensors_in(output), torch.empty(0)).device
            return custom_errors(self.measure, output, moved(reference.output, device))
        inputs = count_inputs(reference.batch, reference.output, reference.attention_batch)
        return relative_errors(output, reference.output, inputs)

    def backend_for(self, queries: Tensor, setting: Setting) -> str:
        return resolve_backend(
            self.backend,
            device=queries.device,
            dtype=queries.dtype,
            head_dim=queries.shape[3],
            tile_slots=prod(setting.tile),
            batch=len(queries),
            same_length=not self.layout.prefix,
        )


def moved(output: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), output)


def run_trials(
    subject: Subject, batches: list[Any], settings: list[Setting]
) -> tuple[list[Measurement], list[Reference], Survey]:
    """Try each setting on each batch, keeping no sparse output.

    Also returns the dense outputs, and the first batch's survey.
    """
    first = Survey(subject.layout)
    references = [dense_pass(subject, batches[0], first)]
    try:
        backends = [subject.backend_for(first.queries, setting) for setting in settings]
    except ValueError as refusal:
        raise InputError(str(refusal).replace("ltm.", "")) from refusal
    refuse_cross_attention(subject.model, batches[0], subject.layout, first.rerouted)
    errors: list[list[float]] = [[] for _ in settings]
    recalls = np.zeros((len(settings), first.rerouted))  # summed over inputs
    for number, row in with_progress("Passes", list(product(range(len(batches)), range(len(settings))))):
        if number == len(references):
            references.append(dense_pass(subject, batches[number], survey := Survey(subject.layout)))
            check_same_calls(survey.rerouted, first)
        by_layer: list[Tensor] = []
        switch = subject.switch(**settings[row].options, on_recall=by_layer.append)
        found = subject.errors(references[number], switch)
        check_same_calls(len(by_layer), first)
        references[number].inputs = len(found)
        errors[row] += found
        recalls[row] += [len(found) * recall.mean().item() for recall in by_layer]
    speedups = measure_speedups(subject, first, settings)
    trials = [
        Measurement(
            setting=setting,
            density=subject.layout.density(setting.tile, setting.topk),
            errors=errors[row],
            recalls=(recalls[row] / len(errors[row])).tolist(),
            speedup=speedups[row],
            backend=backends[row],
        )
        for row, setting in enumerate(settings)
    ]
    return trials, references, first


def dense_pass(subject: Subject, batch: Any, survey: Survey) -> Reference:
    output = run_pass(subject.model, batch, survey)
    # A copy, off the GPU: a model may write its next output into the same tensor.
    kept = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), output)
    return Reference(batch, kept, len(survey.queries))


def check_same_calls(calls: int, first: Survey) -> None:
    if calls != first.rerouted:
        raise InputError(
            f"The model made {first.rerouted} calls on the grid in one pass, and {calls} in another.\n"
            "Probe a function that runs each layer in every pass, without a cache of earlier results."
        )


def measure_speedups(subject: Subject, survey: Survey, settings: list[Setting]) -> list[float]:
    """Dense time over sparse time of the surveyed calls, with tiling, selection and the prefix."""
    grid, prefix = subject.layout
    seconds = np.zeros(1 + len(settings))
    for shapes, call in survey.examples.items():
        sparse = partial(sparse_call, call, prefix, grid=grid, backend=subject.backend)
        works = [partial(sparse, **setting.options) for setting in settings]
        least = np.array(best_seconds([call.dense, *works], call.query.device))
        seconds += survey.counts[shapes] * least
    return (seconds[0] / seconds[1:]).tolist()


def clock_for(device: torch.device) -> Callable[[], float]:
    """The clock to time with.

    On one CPU thread it is the thread's own, which other processes do not advance.
    """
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
