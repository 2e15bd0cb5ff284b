"""Train a run's stages without testing it: a tuning trial, or a stage that several runs share."""

import copy
from pathlib import Path

from ablations.config.keys import with_values
from ablations.runs.run import Run
from ablations.runs.runner import execute
from ablations.runs.wandb_run import Tags
from ablations.store.result import Result


def execute_untested(run: Run, folder: Path, tags: Tags, until: tuple[str, float] | None = None) -> Result:
    """The stages go where the run would put them, and `folder` gets the state, progress and tracebacks.

    `until` is the last stage to train and its one learning rate. A tuning trial has none, and trains all.
    """
    narrowed = copy.copy(run)
    narrowed.folder = folder
    if until:
        narrowed.config = with_values(run.config, {f"{until[0]}.lr": until[1]})
    return execute(narrowed, tags, tested=False, until=until[0] if until else None)
