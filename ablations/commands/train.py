"""`arms-train`: one run, or with `-m` a study."""

from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import DictConfig

from ablations.api import study
from ablations.api.train import check_run, train_run
from ablations.commands.entry import command_line
from ablations.config.command_line import command, key_of
from ablations.config.composing import is_study
from ablations.config.keys import is_under
from ablations.config.settings import Settings
from ablations.console import say
from ablations.errors import InputError
from ablations.studies.grid import Grid
from ablations.training.signals import process_rank


def main(check_only: bool = False, time_jobs: bool = False) -> None:
    with command_line("train") as line:
        if line.multirun and is_study(line.multirun):
            study.run_study(Grid(line.overrides, line.loader, line.multirun), check_only, time_jobs)
        elif line.multirun and check_only:
            raise InputError("Only a study has checks. Leave out hydra/sweeper, which would train.")
        else:
            line.hand_to_hydra(single_run)


def single_run(composed: DictConfig, hydra: DictConfig, loader: ConfigLoader) -> float:
    """Train one run, and return its validation score for a sweeper to optimise."""
    settings = check_run(composed, hydra, loader)
    if hydra.mode == RunMode.MULTIRUN:
        direction = hydra.sweeper.get("direction")  # Optuna's: minimize or maximize, perhaps as an enum
        return train_run(settings, direction and getattr(direction, "name", direction)[:3]).validation_score
    trained = train_run(settings)
    folder = trained.finished().folder
    if process_rank(settings.config.trainer) == 0:
        say(f"Score again:   {command('arms-eval', f'run={folder}')}")
        if words := comparison_with(settings, list(hydra.overrides.task)):
            say(f"Compare arms:  {command('arms-train', '-m', *words)}")
    return trained.validation_score


def comparison_with(settings: Settings, overrides: list[str]) -> list[str]:
    """The overrides of the study to suggest after a run, if its task has one."""
    schema, arm = settings.schema, settings.choices.get(settings.schema.arm_key)
    kept = [word for word in overrides if is_under(key_of(word), ["data", "out", "debug"])]
    other_data = any(is_under(key_of(word), ["data"]) for word in kept)
    if arm and schema.baseline and settings.config.arm not in schema.shipped_arms:
        options = [word for word in overrides if key_of(word).startswith(f"{schema.arm_key}.")]
        kept += [f"{schema.arm_key}={schema.baseline},{arm}", *options]
    sweep = schema.sweep if other_data else schema.first_sweep or schema.sweep
    return [f"sweep={sweep}", *kept] if sweep else []
