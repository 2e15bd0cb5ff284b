"""Load a model, run it on a batch the same way each time, and compare two of its outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ablations.errors import InputError
from ablations.kernels.interception import NothingRerouted
from ablations.kernels.selectors import SelectorError
from ablations.probing.settings import as_input_errors

# (sparse output, dense output) -> an error for each input, or one for all
Measure = Callable[[Any, Any], Any]

MAX_BATCHES = 1024


def list_batches(batches: Any) -> list[Any]:
    several = isinstance(batches, Iterable) and not isinstance(batches, Tensor | Mapping)
    found = list(islice(batches, MAX_BATCHES + 1)) if several else [batches]
    for batch in found:
        if not isinstance(batch, Tensor | tuple | list | Mapping):
            raise InputError(
                f"A batch is of type {type(batch).__name__}.\n"
                "Give a list of batches, each a tensor, a tuple of arguments or a dict of keyword arguments."
            )
    if not 0 < len(found) <= MAX_BATCHES:
        raise InputError(
            f"There are {'too many' if found else 'no'} batches.\n"
            f"Give 1 to {MAX_BATCHES:,}. A few dozen inputs are plenty."
        )
    return [dict(batch) if isinstance(batch, Mapping) else batch for batch in found]


@contextmanager
def loading(name: str, from_folder: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, HTTP and each library have their own kinds
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(
            f"Cannot load or download {name}: {cause}.\n"
            f"Check the name and the connection to the Hugging Face Hub, or use {from_folder}."
        ) from error


def module_of(model: Callable[..., Any]) -> nn.Module:
    """The module behind a model, which is an empty one for a plain function."""
    owner = getattr(model, "__self__", model)  # of a method, such as `clip.encode_image`
    return owner if isinstance(owner, nn.Module) else nn.Module()


@contextmanager
def evaluating(model: Callable[..., Any]) -> Iterator[None]:
    """Turn off dropout and gradients for a block. Each module then gets its own mode back."""
    modes = {part: part.training for part in module_of(model).modules()}
    try:
        module_of(model).eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def copied(tensors: Any, device: torch.device | str | None) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), tensors)


def run_pass(model: Callable[..., Any], batch: Any, attention: AbstractContextManager) -> Any:
    """Run the model on a fresh copy of the batch with fixed random numbers, so only attention differs."""
    weights = next(module_of(model).parameters(), None)
    batch = copied(batch, None if weights is None or weights.is_meta else weights.device)
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with as_input_errors(NothingRerouted, SelectorError), torch.random.fork_rng(gpus), attention:
        if isinstance(batch, dict):
            return model(**batch)
        return model(batch) if isinstance(batch, Tensor) else model(*batch)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])


def float_outputs(output: Any) -> list[Tensor]:
    if found := [tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.ndim]:
        return found
    raise InputError(
        f"The model returned a {type(output).__name__} without floating-point features.\n"
        "Return those, or give a measure of your own."
    )


def relative_errors(sparse: Any, dense: Any, batch: Any, attention_batch: int) -> list[float]:
    """Each input's |sparse - dense| / |dense|, over all floating-point tensors of the output.

    The first axis counts inputs if batch, attention and output agree on that. Otherwise there is one input.
    """
    count = len(float_outputs(dense)[0])
    agreed = any(tensor.shape[:1] == (count,) for tensor in tensors_in(batch))
    inputs = count if agreed and count and attention_batch % count == 0 else 1
    squares = torch.zeros(2, inputs, dtype=torch.float64)
    for ours, theirs in zip(float_outputs(sparse), float_outputs(dense), strict=True):
        if inputs == 1 or len(theirs) == inputs:
            precise = torch.promote_types(theirs.dtype, torch.float32)
            both = ours.to(precise) - theirs.to(ours.device, precise), theirs.to(precise)
            squares += torch.stack([x.reshape(inputs, -1).square().sum(1).cpu() for x in both])
    if not (squares[1].isfinite() & (squares[1] > 0)).all():
        raise InputError(
            "The model's dense output for an input is zero or not finite, so it has no relative error.\n"
            "Check that its weights are loaded, and that the inputs are of the kind it was trained on."
        )
    return (squares[0] / squares[1]).sqrt().tolist()


def custom_errors(measure: Measure, sparse: Any, dense: Any) -> list[float]:
    """The measure gets a copy of the dense output, which the other settings still need."""
    found = measure(sparse, copied(dense, next(tensors_in(sparse), torch.empty(0)).device))
    try:
        errors = torch.as_tensor(found, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        errors = None
    if errors is None or errors.ndim > 1 or not errors.numel():
        shown = list(found.shape) if isinstance(found, Tensor) else type(found).__name__
        raise InputError(
            f"The measure returned {shown}.\nReturn one number for each input of the batch, or one for all."
        )
    return errors.flatten().tolist()
