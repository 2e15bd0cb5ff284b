"""A run's objects, from the same overrides as the command line."""

import re
from functools import cache

import pytest
from omegaconf import OmegaConf

from ablations.api.train import compose_run
from ablations.config.keys import flatten, plain, with_values
from ablations.errors import InputError
from ablations.runs.run import Run
from ablations.task import task_class
from ablations.training.hardware import hardware_for
from tests.commands import QUICK

# Settings that no other follows, so that they can be set after composing.
INDEPENDENT = re.compile(r"(seed|data\.window|attn\.\w+_drop|(model|decoder|finetune|infill)\.(?!bare)\w+)=")


def run_of(*overrides, config_dir=None):
    settings = compose_run(*overrides, config_dir=config_dir)
    trainer = settings.config.trainer
    return Run.checked(settings, hardware_for(trainer, False, trainer.nodes, trainer.devices))


@cache
def config_of(*overrides):
    return compose_run(*overrides).config


def task_of(*overrides):
    """A built-in task with valid settings. Composing takes far longer than building, so tests share it."""
    late = [word for word in overrides if INDEPENDENT.match(word)]
    config = config_of(*(word for word in overrides if word not in late))
    config = with_values(config, flatten(plain(OmegaConf.from_dotlist(late))))
    return task_class(config)(config, hardware_for(config.trainer, False, 1, 1))


def started(*overrides, stage="pretrain"):
    """A stage's module, built as a run builds it, which a user's code needs."""
    return initialised(*overrides, stage=stage, build=lambda *words: run_of(*words).task)


def initialised(*overrides, stage="pretrain", build=task_of):
    task = build(*overrides)
    module = task.module(stage)
    task.initialise(module, None, "cpu")
    return module


def mistake(*overrides):
    """Why a run is refused before it trains. The command line would compose its config three times."""
    with pytest.raises(InputError) as refused:
        run_of(*QUICK, *overrides)
    assert len(str(refused.value).splitlines()) <= 2
    return str(refused.value)
