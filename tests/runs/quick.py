"""Smoke runs for tests that repeat one command. Hydra takes longer to compose it than it takes to train."""

from functools import cache

import pytest

from ablations.api.train import compose_run, train_run
from ablations.config.settings import resolve
from ablations.errors import InputError
from ablations.identity.snapshot import code_snapshot
from tests.commands import QUICK

SYNTHETIC = "task=synthetic", "attn=full", "model.depth=1"


@cache
def composed(*overrides):
    return compose_run(*overrides).composed


def run_in(out, *overrides):
    """`ablations.train` with exactly these overrides."""
    with code_snapshot():
        settings = resolve(composed(*overrides).with_overrides({"out": (str(out), str(out))}))
        return train_run(settings).finished()


def train(out, *overrides):
    return run_in(out, *QUICK, *overrides)


def failure(out, *overrides):
    """The message with which a run ends, which must be short."""
    with pytest.raises(InputError) as error:
        train(out, *overrides)
    assert len(str(error.value).splitlines()) <= 2
    return str(error.value)
