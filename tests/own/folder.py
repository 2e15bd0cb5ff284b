"""A researcher's folder with `toy.py` in it, and the commands that they would run there."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import ablations
from ablations.api.train import compose_run
from ablations.config.keys import with_values
from ablations.identity.snapshot import code_snapshot
from ablations.runs.run import Run
from ablations.task import forget_files
from ablations.training.hardware import local_hardware
from tests.commands import QUICK, arms

TOY = (Path(__file__).parent / "toy.py").read_text()
OWN = ("task=own", "own.module=toy", *QUICK)


@cache
def first_composed(overrides):
    return compose_run(*overrides), Path.cwd()


def composed(*overrides, config_dir=None):
    """`compose_run`, which takes longer than the toy's checks. Only `out` depends on the current folder."""
    settings, folder = first_composed(overrides)
    out = Path(settings.config.out).relative_to(folder).absolute()
    return replace(settings, config=with_values(settings.config, {"out": str(out)}))


def options(**values):
    return [f"+own.options.{name}={value}" for name, value in values.items()]


def write(added=""):
    """Functions that are added take the place of the toy's own."""
    Path("toy.py").write_text(f"{TOY}\n{added}\n")


def train(*overrides, **values):
    return ablations.train(*OWN, *overrides, *options(**values))


def study(*overrides, **values):
    return ablations.study(*OWN, *overrides, *options(**values))


def check(*overrides, **values):
    arms("check", *OWN, *overrides, *options(**values))


def task_of(*overrides, **values):
    with code_snapshot():
        config = composed(*OWN, *overrides).config
        config = with_values(config, {f"own.options.{name}": value for name, value in values.items()})
        forget_files()
        return Run(config, local_hardware(config.trainer)).task


def said(capsys):
    return " ".join(capsys.readouterr().out.split())
