"""A run's objects, from the same overrides as the command line."""

import pytest

from ablations.api.train import compose_run
from ablations.errors import InputError
from ablations.runs.run import Run
from ablations.training.hardware import hardware_for
from tests.commands import QUICK


def run_of(*overrides, config_dir=None):
    settings = compose_run(*overrides, config_dir=config_dir)
    trainer = settings.config.trainer
    return Run.checked(settings, hardware_for(trainer, False, trainer.nodes, trainer.devices))


def started(*overrides, stage="pretrain"):
    task = run_of(*overrides).task
    module = task.module(stage)
    task.initialise(module, None, "cpu")
    return module


def mistake(*overrides):
    """Why a run is refused before it trains. The command line would compose its config three times."""
    with pytest.raises(InputError) as refused:
        run_of(*QUICK, *overrides)
    assert len(str(refused.value).splitlines()) <= 2
    return str(refused.value)
