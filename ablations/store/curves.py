"""`curves.csv`."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ablations.console import say
from ablations.errors import InputError
from ablations.store.files import atomically

GRADIENT_NORM = "train/gradient_norm"
EFFECTIVE_RANK = "val/effective_rank"  # followed by /<block>


class Point(NamedTuple):
    stage: str
    step: int
    metric: str
    value: float


def write_curves(folder: Path, points: Iterable[Point]) -> None:
    with atomically(folder / "curves.csv") as path, path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([Point._fields, *points])


@contextmanager
def rows_of(folder: Path) -> Iterator[Iterator[list[str]]]:
    path = folder / "curves.csv"
    try:
        with path.open(newline="", encoding="utf-8") as file:
            if not (text := file.read()).endswith("\n"):
                raise ValueError("it is cut short" if text else "it is empty")
            rows = csv.reader(io.StringIO(text, newline=""))
            next(rows)
            yield rows
    except (OSError, ValueError, csv.Error) as error:
        cause = getattr(error, "strerror", str(error))
        raise InputError(f"{path} is missing or damaged ({cause}).") from error


def read_curves(folder: Path) -> list[Point]:
    with rows_of(folder) as rows:
        return [Point(stage, int(step), metric, float(value)) for stage, step, metric, value in rows]


def surviving_curves(*folders: Path) -> list[Point]:
    """The points of those folders whose file can be read. No score depends on them."""
    points = []
    for folder in folders:
        try:
            points += read_curves(folder)
        except InputError as error:
            say(f"{error} Going on without those curves.", "yellow")
    return points
