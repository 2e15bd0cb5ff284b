"""Stored files that were damaged or deleted. None of them costs more than the work that made it."""

import shutil
from pathlib import Path

from ablations.console import say
from ablations.errors import InputError
from ablations.store.curves import Point, read_curves, write_curves
from ablations.store.files import atomically
from ablations.store.result import WEIGHTS, Result
from ablations.task import load_weights


def surviving_curves(folder: Path) -> list[Point]:
    """No score depends on curves, so nothing is trained again for them."""
    try:
        return read_curves(folder)
    except InputError as error:
        say(f"{error} Going on without those curves.", "yellow")
        return []


def mend(result: Result, out: Path) -> None:
    """Restore a finished run's files from its stages, or say how to make them again. Its scores stand."""
    run, stages = result.folder, [out / stage.folder for stage in result.stages]
    parts = [stage / "curves.csv" for stage in stages]
    try:
        whole = sum(path.read_bytes().count(b"\n") - 1 for path in parts if path.exists())
        if len(read_curves(run)) < whole:
            raise InputError(f"{run / 'curves.csv'} is cut short.")
    except InputError as error:
        if all(map(Path.exists, parts)):
            write_curves(run, [point for stage in stages for point in surviving_curves(stage)])
            say(f"{error} Restored it from the run's stages.", "yellow")
    # Weights that are absent were deleted to save space.
    for path in filter(Path.exists, [run / WEIGHTS, run / "encoder" / WEIGHTS]):
        if not (fault := fault_of(path, run)):
            continue
        if path.parent == run and not fault_of(stages[-1] / WEIGHTS, stages[-1]):
            with atomically(path) as draft:
                shutil.copyfile(stages[-1] / WEIGHTS, draft)
            fault = f"{path} was damaged. Restored it from the run's last stage."
        say(fault, "yellow")


def fault_of(weights: Path, owner: Path) -> str | None:
    try:
        load_weights(weights, owner)
    except InputError as error:
        return str(error)
    return None
