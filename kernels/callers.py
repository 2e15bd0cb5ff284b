"""What the Python stack says of an attention call: its module, and the checkpoints that will repeat it.

Activation checkpointing runs a function again in the backward pass, with autocast as it was but with no
mode of ours. Left alone, it would give dense attention's gradients for sparse attention's output.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def calling_module() -> nn.Module | None:
    calls = (frame for frame in _frames() if frame.f_code is nn.Module._call_impl.__code__)
    return next((frame.f_locals["self"] for frame in calls), None)


def open_checkpoints() -> Iterator[Any]:
    """The record that each enclosing checkpoint keeps for its backward pass."""
    for frame in _frames():
        code = frame.f_code
        if frame.f_globals is vars(checkpoint) and "gen" in code.co_varnames:  # use_reentrant=False
            if generator := frame.f_locals.get("gen"):
                yield generator.gi_frame.f_locals["new_frame"]
        elif code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            # use_reentrant=True is an autograd function, as other libraries' checkpoints are.
            node = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, BackwardCFunction):
                yield node


def recompute_inside(record: Any, context: Callable[[], AbstractContextManager]) -> None:
    """Make a checkpoint of `open_checkpoints` run its function again inside a new `context()`."""
    if isinstance(record, BackwardCFunction):
        _backward_inside(record, context)
        return
    recompute = record.recompute_fn

    def recompute_in_context(*args: Any, **kwargs: Any) -> Any:
        with context():
            return recompute(*args, **kwargs)

    record.recompute_fn = recompute_in_context


def _backward_inside(node: Any, context: Callable[[], AbstractContextManager]) -> None:
    # If the node raises, the second hook is not run, but autograd restores the thread's modes itself.
    entered: list[AbstractContextManager] = []

    def enter(*gradients: object) -> None:
        entered.append(context())
        entered[-1].__enter__()

    node.register_prehook(enter)
    node.register_hook(lambda *gradients: entered.pop().__exit__(None, None, None))
