"""One run, and the checks of its operator alone."""

import math
from pathlib import Path
from typing import NamedTuple

from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import DictConfig

from ablations.config.command_line import by_key, for_hydra
from ablations.config.composing import new_hydra
from ablations.config.mistakes import explained, refuse_additions
from ablations.config.settings import Composed, Settings, refuse_unused, resolve
from ablations.console import say
from ablations.errors import InputError
from ablations.identity.snapshot import code_snapshot
from ablations.identity.user_code import find_custom_arm
from ablations.launchers.worker import import_training
from ablations.store.folders import check_writable
from ablations.store.result import Result
from ablations.store.study import Check
from ablations.training.signals import process_rank

PLAN_KEYS_OF_STUDIES = ("name", "arms", "match", "looks", "tune", "tune_seeds", "ladder", "choose", "cost")


class Trained(NamedTuple):
    result: Result
    validation_score: float  # by the plan's measure; if the run diverged, the worst there is

    def finished(self) -> Result:
        if self.result.status == "diverged":
            raise InputError(f"The run diverged. {self.result.cause}\nIts folder: {self.result.folder}")
        return self.result


def train(*overrides: str, config_dir: str | Path | None = None) -> Result:
    """Train and test one arm, or resume or reuse that run. `config_dir` is the `-cd` of `train.py`."""
    with code_snapshot():
        return train_run(compose_run(*overrides, config_dir=config_dir)).finished()


def compose_run(*overrides: str, config_dir: str | Path | None = None) -> Settings:
    words = list(map(for_hydra, overrides))
    with new_hydra(words, config_dir) as hydra, explained(hydra.config_loader, words):
        composed = hydra.config_loader.load_configuration("train", words, RunMode.RUN)
        if composed.hydra.mode == RunMode.MULTIRUN:
            raise InputError("These overrides describe a study. Give them to ablations.study.")
        return check_run(composed, composed.hydra, hydra.config_loader)


def check_run(composed: DictConfig, hydra: DictConfig, loader: ConfigLoader) -> Settings:
    """Resolve a single run's settings, and refuse any override that does nothing.

    `hydra` is Hydra's own section of the config.
    """
    overrides = list(hydra.overrides.task)
    settings = resolve(Composed.of(composed, hydra))
    refuse_additions(overrides, {*settings.rules, *settings.choices}, loader)
    refuse_unused(by_key(overrides), [settings])
    stated = [f"plan.{key}" for key in PLAN_KEYS_OF_STUDIES if settings.config.plan.get(key)]
    stated += ["detach"] * settings.config.detach
    if stated or settings.overrides.get("parallel", "1") not in ("1", "auto"):
        raise InputError(f"{(stated or ['parallel'])[0]} describes a study. Add -m, or call ablations.study.")
    launcher = hydra.runtime.choices["hydra/launcher"]
    if hydra.mode != RunMode.MULTIRUN and launcher != "basic":
        raise InputError("hydra/launcher is used only by a multirun, so this would train here. Add -m.")
    if hydra.mode == RunMode.MULTIRUN and launcher == "basic" and settings.config.trainer.devices > 1:
        raise InputError("A local multirun cannot use several devices: each rank would run the whole sweep.")
    return settings


def train_run(settings: Settings, sweeper_direction: str | None = None) -> Trained:
    """Check, train and test one run, and print its scores.

    `sweeper_direction` is max or min, if a sweeper will optimise the validation score.
    """
    config = settings.config
    check_writable(Path(config.out))
    import_training()
    from ablations.runs.accumulation import min_accumulation
    from ablations.runs.display import require_valid, show_scores
    from ablations.runs.revisions import announce_stale, enter, revisions
    from ablations.runs.run import Run
    from ablations.runs.runner import execute
    from ablations.task import forget_files
    from ablations.training.hardware import local_hardware
    from ablations.training.randomness import CPU

    forget_files()
    run = Run.checked(settings, hardware := local_hardware(config.trainer))
    metric, direction = run.chosen_by(run.task.stages[-1])
    if sweeper_direction not in (None, direction):
        raise InputError(
            f"The sweeper would look for the worst {metric}. Set hydra.sweeper.direction={direction}imize."
        )
    if leads := process_rank(config.trainer) == 0:
        say(f"{config.arm}, seed {config.seed} ({hardware.accelerator}, {hardware.precision})", "bold")
        for note in run.task.notices:
            say(note)
        require_valid(config.arm, run.arm_checks() + run.task.split_checks())
    if config.trainer.accumulate == "auto":
        run = run.with_values({"trainer.accumulate": min_accumulation([run], trains_here=True)})
    if hardware.accelerator == "cpu":  # so that a refused back end leaves nothing in `out`
        run.task.backend(CPU)
    announce_stale([run])
    enter(run := run.with_values(revisions(run)))
    result = execute(run, tags={})
    if result.status == "diverged":
        return Trained(result, -math.inf if direction == "max" else math.inf)
    if leads:
        show_scores(run.task, {result.arm: result.metrics} | result.baselines)
        say(f"Run folder:    {result.folder}")
    return Trained(result, result.stages[-1].scores[metric])


def check_arm(*overrides: str, config_dir: str | Path | None = None) -> list[Check]:
    """Test the arm that these overrides of `train.py` choose, without data. A failed check raises."""
    with code_snapshot():
        config = compose_run(*overrides, config_dir=config_dir).config
        from ablations.runs.display import require_valid
        from ablations.task import forget_files, task_class
        from ablations.training.hardware import local_hardware

        forget_files()
        find_custom_arm(config)
        checks = task_class(config).check_arm(config, local_hardware(config.trainer), None)
        return require_valid(config.arm, checks)
