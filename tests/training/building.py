"""A stage's module, ready to train, and a run that dies."""

from contextlib import contextmanager
from unittest import mock

import pytest
from safetensors.torch import load_file

from ablations.training.loop import Loop
from tests.commands import only_run
from tests.spectral.building import run_of


def prepared(*overrides, stage="finetune", mode=True, device="cpu"):
    task = run_of(*overrides).task
    module = task.module(stage)
    task.initialise(module, None, device)
    module.prepare(task.recipe(stage, 1e-3), activation_checkpointing=False, compile=mode)
    return module


@contextmanager
def killed_at(step):
    """The run inside must die, without saving, in the step after this one."""
    real = Loop.end_step

    def end_step(loop, trainer):
        assert loop.module.step < step, "killed"
        real(loop, trainer)

    with mock.patch.object(Loop, "end_step", end_step), pytest.raises(AssertionError, match="killed"):
        yield


def weights(out):
    return load_file(only_run(out) / "model.safetensors")
