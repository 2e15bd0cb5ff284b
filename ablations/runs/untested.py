"""Train a run's stages without testing it: a pilot, or a stage that several runs share."""

import copy
from dataclasses import replace
from pathlib import Path

from ablations.config.keys import with_values
from ablations.runs.damage import surviving_curves
from ablations.runs.run import Run
from ablations.runs.runner import attempt, training_flops
from ablations.runs.stages import Chain
from ablations.runs.wandb_run import Tags
from ablations.store.curves import write_curves
from ablations.store.result import Result
from ablations.training.loop import Diverged


def execute_untested(run: Run, folder: Path, tags: Tags, until: tuple[str, float] | None = None) -> Result:
    """The stages go where the run would put them. `folder` gets the state, progress and tracebacks.

    `until` is the last stage to train and its one learning rate. A pilot has none, and trains all.
    """
    narrowed, names = copy.copy(run), run.task.stages
    narrowed.folder = folder
    if until:
        narrowed.config = with_values(run.config, {f"{until[0]}.lr": until[1]})
        names = names[: names.index(until[0]) + 1]

    def train(chain: Chain, begun: Result) -> Result:
        try:
            stages = [replace(stage, initial_weights={}) for stage in chain.train(names)]
        except Diverged as error:  # no failure: the search or the runs go on with other values
            ended = replace(begun, status="diverged", cause=str(error))
        else:
            ended = replace(begun, status="finished", stages=stages[-1:] if until else stages)
        if ended.status == "finished" and chain.evaluator.ranks.leads:
            write_curves(
                folder, [point for one in ended.stages for point in surviving_curves(run.out / one.folder)]
            )
            if not until:
                costs = training_flops(run, run.task.module(names[-1]), stages)
                costs["train_seconds"] = sum(stage.seconds for stage in stages)
                ended = replace(ended, costs=costs, baselines=run.task.validation_baselines(chain.evaluator))
        chain.trackers.result = ended
        return chain.evaluator.ranks.from_leader(ended.save)

    return attempt(narrowed, tags, train)
