"""Tell divergence from a failure, where a model raises before its loss can be NaN."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ablations.runs.unfinished import cause_of
from ablations.task import Task
from ablations.training.loop import Diverged
from ablations.training.module import StageModule

OF_NUMBERS = (ValueError, ArithmeticError, AssertionError, RuntimeError)


@contextmanager
def noticing_divergence(task: Task, module: StageModule) -> Iterator[None]:
    try:
        yield
    except OF_NUMBERS as error:
        has_diverged = False
        with suppress(RuntimeError):  # a GPU that has failed cannot tell
            # One rank of several cannot end the stage for the others.
            has_diverged = task.hardware.ranks == 1 and module.step > 0 and weights_are_to_blame(task, module)
        if has_diverged:
            raise Diverged(f"its weights had blown up by step {module.step} ({cause_of(error)})") from error
        raise


@torch.no_grad()
def weights_are_to_blame(task: Task, module: StageModule) -> bool:
    """Whether they are not finite, or the step raises again with them and not with untrained ones."""
    if not all(parameter.to_dense().isfinite().all() for parameter in module.parameters()):
        return True
    batches = module.batches

    def step_raises() -> bool:
        with suppress(*OF_NUMBERS), torch.compiler.set_stance("force_eager"):
            module.loss(module.on_device(batches.training(module.step, range(batches.batch_size))))
            return False
        return True

    if not step_raises():
        return False
    for parameter, new in zip(module.parameters(), task.module(batches.stage).parameters(), strict=True):
        parameter.copy_(new)
    return not step_raises()
