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
from ablations.console import say
from ablations.errors import InputError
from ablations.studies.grid import expand
from ablations.training.signals import process_rank


def main(check_only: bool = False, pilot: bool = False) -> None:
    with command_line("train") as line:
        if line.multirun and is_study(line.multirun):
            study.run_study(expand(line.overrides, line.loader, line.multirun), check_only, pilot)
        elif line.multirun and check_only:
            raise InputError(
                "Only a study has checks, and another sweeper would train. Leave out hydra/sweeper."
            )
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
        kept = [word for word in hydra.overrides.task if is_under(key_of(word), ["data", "out", "debug"])]
        schema, other_data = settings.schema, any(is_under(key_of(word), ["data"]) for word in kept)
        if sweep := schema.sweep if other_data else schema.first_sweep or schema.sweep:
            if (
                schema.baseline
                and schema.arm_key in settings.choices
                and settings.config.arm not in schema.shipped_arms
            ):
                options = [
                    word for word in hydra.overrides.task if key_of(word).startswith(f"{schema.arm_key}.")
                ]
                kept += [f"{schema.arm_key}={schema.baseline},{settings.choices[schema.arm_key]}", *options]
            say(f"Compare arms:  {command('arms-train', '-m', f'sweep={sweep}', *kept)}")
    return trained.validation_score
