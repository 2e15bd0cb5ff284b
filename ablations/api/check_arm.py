"""An operator's checks alone."""

from pathlib import Path

from ablations.api.train import compose_run
from ablations.identity.own_code import find_own_arm
from ablations.identity.pinning import pinning
from ablations.store.study import Check


def check_arm(*overrides: str, config_dir: str | Path | None = None) -> list[Check]:
    """Test the arm that these overrides of `train.py` choose, without data. A failed check raises."""
    with pinning():
        config = compose_run(*overrides, config_dir=config_dir).config
        from ablations.runs.display import require_sound
        from ablations.task import forget_files, task_class
        from ablations.training.hardware import local_hardware

        forget_files()
        find_own_arm(config)
        checks = task_class(config).check_arm(config, local_hardware(config.trainer), None)
        return require_sound(config.arm, checks)
