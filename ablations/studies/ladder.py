"""`plan.ladder`: its rungs as bundles of overrides. Nothing here imports torch."""

from typing import Any

from hydra.core.config_loader import ConfigLoader

from ablations.config.keys import is_under
from ablations.config.schema import Values
from ablations.console import say
from ablations.errors import InputError
from ablations.studies.axes import Axis, settings_of
from ablations.studies.bundles import Bundles, blaming, parse_bundles

MIN_RUNGS, MAX_RUNGS = 2, 6


def parse_ladder(values: Values, others: dict[str, list[Axis]], loader: ConfigLoader) -> Bundles:
    """Parse `plan.ladder` of the study's `values`.

    `others` has the overrides that no rung may touch, by their owner.
    """
    stated = values["plan"].get("ladder")
    if isinstance(stated, dict) and not MIN_RUNGS <= len(stated) <= MAX_RUNGS:
        raise InputError(f"plan.ladder takes {MIN_RUNGS} to {MAX_RUNGS} rungs, but has {len(stated)}.")
    rungs = parse_bundles("plan.ladder", stated, others, loader)
    if not isinstance(stated, dict):
        return rungs
    if values["plan"].get("looks"):
        raise InputError(
            "plan.ladder cannot be combined with plan.looks: a trend needs the same seeds on every rung. "
            "Set plan.looks=null, and list the seeds."
        )
    for name, rung in rungs.items():
        with blaming("plan.ladder", name):
            if any(is_under(key, ["evaluation", "task"]) for key in settings_of(rung)):
                raise InputError("all rungs must be scored alike. Set the task and evaluation for the study.")
    preset = values["presets"]["other_stages"]
    if preset and "plan.ladder" not in {axis.key for axis in others["the command"]}:
        say("The debug preset shortens the rungs too.")
        return {
            name: [shortened(axis, preset, place) for axis in rung]
            for place, (name, rung) in enumerate(rungs.items(), 1)
        }
    return rungs


def shortened(axis: Axis, preset: dict[str, Any], place: int) -> Axis:
    """Cap the steps of a file's rung under `debug=smoke`, at the preset's steps times the rung's place."""
    stage, _, name = axis.key.rpartition(".")
    if name not in ("steps", "epochs") or "steps" not in preset:
        return axis
    most, (text,) = place * preset["steps"], axis.values
    return (
        axis
        if name == "steps" and text.isdecimal() and int(text) <= most
        else Axis(f"{stage}.steps", (str(most),))
    )
