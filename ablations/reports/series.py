"""The plots that a task offers through `Result.series`: one quantity against another, for each arm."""

from collections import defaultdict
from collections.abc import Iterable
from math import isfinite

import numpy as np
from matplotlib.axes import Axes

from ablations.console import printable
from ablations.reports.figures import INK, Entries, add_legend, wrap
from ablations.reports.findings import Arm, Finding
from ablations.store.result import Series
from ablations.studies.statistics import estimate


def of_runs(arms: Iterable[Arm], title: str | None = None) -> list[Series]:
    held = (series for arm in arms for run in arm.finished.values() for series in run.result.series)
    return [series for series in held if title in (None, series.title)]


def offered(finding: Finding) -> list[Series]:
    """The plots that these runs offer, one for each title."""
    return list({series.title: series for series in of_runs(finding.arms)}.values())


def over_seeds(arm: Arm, title: str) -> np.ndarray:
    """Each x, and the mean and deviation of y over the seeds that have it: [3, points]."""
    values = defaultdict(list)
    for series in of_runs([arm], title):
        for x, y in zip(series.x, series.y, strict=False):
            if isfinite(x) and isfinite(y):
                values[x].append(y)
    found = {x: estimate(values[x]) for x in sorted(values)}
    return np.array([(x, y.mean, y.deviation or 0) for x, y in found.items()]).reshape(-1, 3).T


def draw_series(axes: Axes, finding: Finding, series: Series) -> None:
    entries: Entries = []
    for arm in finding.arms:
        x, mean, deviation = over_seeds(arm, series.title)
        if len(x):
            axes.fill_between(x, mean - deviation, mean + deviation, color=arm.colour, alpha=0.15, lw=0)
            (line,) = axes.plot(x, mean, "o-", color=arm.colour, lw=1.5, ms=3)
            entries.append((line, arm.label))
    levels: dict[str, dict[float, float]] = defaultdict(dict)
    for place, metric in zip(series.x, series.metrics, strict=False):
        for name, values in finding.references(metric).items():
            levels[name][place] = float(np.mean(values))
    for index, (name, level) in enumerate(levels.items()):
        (line,) = axes.plot(list(level), list(level.values()), color=INK, lw=1, ls=(0, (1 + 3 * index, 2)))
        entries.append((line, name))
    if series.log_x:
        axes.set_xscale("log")
        axes.set_xticks(series.x, [f"{place:g}" for place in series.x])
        axes.minorticks_off()
    if series.from_zero:
        axes.set_ylim(bottom=0)
    axes.set(
        title=printable(series.title),
        xlabel=wrap(printable(series.x_title), 60),
        ylabel=printable(series.y_title),
    )
    axes.grid(axis="y")
    add_legend(axes, entries)
