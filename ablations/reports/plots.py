"""The plots of one finding: its differences, scores and curves, and what its task recorded."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from math import isfinite
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ablations.console import printable
from ablations.errors import InputError
from ablations.reports.figures import (
    INK,
    MARGIN,
    MAX_BANDS,
    Entries,
    add_legend,
    draw_band,
    finish,
    mean_and_std,
    tick_at,
    wrap,
)
from ablations.reports.findings import Arm, Finding, grouped
from ablations.reports.reading import CurveName
from ablations.reports.wording import interval_level
from ablations.store.confusion import read_confusion
from ablations.store.result import Series

MAX_POINTS = 150  # of a curve
MAX_UNFINISHED = 5  # runs of one arm in a plot of curves
MAX_MATRICES, MAX_CLASSES = 4, 40


def draw_differences(axes: Axes, finding: Finding) -> None:
    question = finding.question
    margin = axes.axvspan(-question.margin, question.margin, color=MARGIN, zorder=0)
    axes.axvline(0, color=finding.arms[0].colour, linewidth=1)
    for row, comparison in enumerate(finding.comparisons.values()):
        colour, difference = comparison.arm.colour, comparison.difference
        dots = comparison.differences(question.metric)
        axes.plot(dots, row + np.linspace(0.14, 0.32, len(dots)), "o", color=colour, ms=4, alpha=0.55, mew=0)
        if difference.low is not None and difference.high is not None:
            axes.plot(
                [difference.low, difference.high], [row - 0.06] * 2, "|-", color=colour, lw=2, ms=7, mew=1.5
            )
        if difference.mean is not None:
            axes.plot(difference.mean, row - 0.06, "D", color=colour, ms=7, mec="white")
    rows = len(finding.comparisons)
    axes.set_yticks(range(rows), [wrap(label) for label in finding.comparisons])
    axes.set_ylim(rows - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.use_sticky_edges = False
    axes.xaxis.set_major_locator(MaxNLocator(5))
    better = "right" if question.direction == "max" else "left"
    late = "; not prespecified" if finding.prespecified is False else ""
    axes.set_xlabel(wrap(f"{finding.axis_title} minus {finding.baseline} ({better} is better{late})", 44))
    seed = Line2D([], [], ls="", marker="o", color=INK, ms=4, alpha=0.55, mew=0)
    mean = Line2D([], [], marker="D", color=INK, lw=2, mec="white")
    add_legend(axes, [(seed, "seed"), (mean, f"mean, {interval_level(finding)} CI"), (margin, "margin")])


def draw_scores(axes: Axes, finding: Finding, kind: str, subsets: dict[str, str]) -> None:
    """Every seed and each arm's mean, on each of `subsets`: {title: metric}."""
    entries: Entries = []
    offsets = np.linspace(-0.4, 0.4, len(finding.arms) + 2)[1:-1]
    for arm, offset in zip(finding.arms, offsets, strict=True):
        if points := [
            (x + offset, y) for x, metric in enumerate(subsets.values()) for y in arm.scores(metric)
        ]:
            axes.plot(*np.transpose(points), "o", color=arm.colour, ms=3.5, alpha=0.4, mew=0)
            (mark,) = axes.plot(*mean_and_std(points)[:2], "D", color=arm.colour, ms=6.5, mec="white")
            entries.append((mark, arm.label))
    for name, x, y, dashes in reference_lines(finding, enumerate(subsets.values())):
        entries.append((axes.hlines(y, x - 0.4, x + 0.4, INK, dashes, linewidth=1), name))
    axes.set_xticks(range(len(subsets)), list(subsets))
    finish(axes, entries, xlim=(-0.5, len(subsets) - 0.5), xlabel=kind, ylabel=finding.axis_title)


def reference_lines(finding: Finding, metrics: Iterable[tuple[float, str]]) -> Iterator[tuple[Any, ...]]:
    """Each simple reference's name, x, mean scores and dashes, given the metric at each x."""
    points = ((name, (x, y)) for x, metric in metrics for name, y in finding.reference_means(metric).items())
    for index, (name, line) in enumerate(grouped(points).items()):
        yield name, *np.transpose(line), (0, (1 + 3 * index, 2))


def thinned(curve: np.ndarray) -> np.ndarray:
    """The curve with neighbouring points averaged, if it has too many."""
    if curve.shape[1] <= MAX_POINTS:
        return curve
    starts = np.linspace(0, curve.shape[1], MAX_POINTS + 1).astype(int)
    return np.add.reduceat(curve, starts[:-1], axis=1) / np.diff(starts)


def curve_title(finding: Finding, name: CurveName) -> str:
    stage, metric = name
    split = "training" if metric.startswith("train/") else "validation"
    return f"{finding.glossary.stages.get(stage, stage)}: {split} {finding.glossary.measure_title(metric)}"


def draw_curves(axes: Axes, finding: Finding, name: CurveName) -> None:
    entries: Entries = []
    for arm in finding.arms:
        # A mean over runs that end at different steps would jump where one ends.
        begun = [run.curves[name].T for run in arm.runs.values() if not run.finished and name in run.curves]
        lines = [axes.plot(*curve, "--", color=arm.colour, lw=1)[0] for curve in begun[:MAX_UNFINISHED]]
        entries += [(line, f"{arm.label}, unfinished") for line in lines[:1]]
        if curves := [run.curves[name] for run in arm.finished.values() if name in run.curves]:
            curve = thinned(mean_and_std(np.concatenate(curves)))
            banded, marker = len(finding.arms) <= MAX_BANDS, "o" if curve.shape[1] < 12 else ""
            entries.append((draw_band(axes, curve, arm.colour, banded, marker=marker, ms=3), arm.label))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    measure = finding.glossary.axis_title(name[1]).partition(" ")[2]
    finish(axes, entries, title=curve_title(finding, name), xlabel="step", ylabel=measure)


def draw_gradient_norm(axes: Axes, finding: Finding, name: CurveName, stage: str) -> None:
    draw_curves(axes, finding, name)
    axes.set(title=f"{stage}: gradient norm", ylabel="norm, before clipping")
    axes.set_ylim(bottom=0)


def draw_ranks(axes: Axes, finding: Finding, blocks: list[CurveName], stage: str) -> None:
    """Each block's effective rank at the last validation."""
    entries: Entries = []
    for arm in finding.arms:
        curves = (
            (x, run.curves.get(block)) for x, block in enumerate(blocks) for run in arm.finished.values()
        )
        if points := [(x, curve[-1, 1]) for x, curve in curves if curve is not None]:
            x, mean, std = ranks = mean_and_std(points)
            axes.vlines(x, mean - std, mean + std, arm.colour, alpha=0.4)
            entries.append((draw_band(axes, ranks, arm.colour, banded=False), arm.label))
    names = [metric.rpartition("/")[2].replace("blocks.", "").split(".") for _, metric in blocks]
    # The name of a stack stands under its first block.
    labels = [f"{index}\n{'.'.join(stack)}" if index == "0" else index for *stack, index in names]
    axes.set_xticks(range(len(blocks)), labels)
    axes.set(xlim=(-0.5, len(blocks) - 0.5), ylim=(0, 1.1 * axes.get_ylim()[1]))
    finish(axes, entries, title=f"{stage}: effective rank", xlabel="block", ylabel="rank")


def series_of(arms: Iterable[Arm]) -> dict[str, list[Series]]:
    """The plots that a task offers through `Result.series`: each run's, by title."""
    runs = (run for arm in arms for run in arm.finished.values())
    return grouped((series.title, series) for run in runs for series in run.result.series)


def draw_series(axes: Axes, finding: Finding, series: Series) -> None:
    entries: Entries = []
    for arm in finding.arms:
        seeds = (zip(one.x, one.y, strict=False) for one in series_of([arm]).get(series.title, []))
        if points := [point for seed in seeds for point in seed if all(map(isfinite, point))]:
            entries.append((draw_band(axes, mean_and_std(points), arm.colour, ms=3), arm.label))
    for name, x, y, dashes in reference_lines(finding, zip(series.x, series.metrics, strict=False)):
        entries.append((axes.plot(x, y, color=INK, lw=1, ls=dashes)[0], name))
    if series.log_x:
        axes.set_xscale("log")
        tick_at(axes, series.x)
    if series.from_zero:
        axes.set_ylim(bottom=0)
    title, x_title, y_title = map(printable, [series.title, series.x_title, series.y_title])
    finish(axes, entries, title=title, xlabel=wrap(x_title, 60), ylabel=y_title)


def pooled_confusions(finding: Finding) -> tuple[list[str], dict[str, np.ndarray]]:
    """The classes, and the summed counts of the first arms that have any."""
    classes: list[str] = []
    pooled: dict[str, np.ndarray] = {}
    for arm in finding.arms[:MAX_MATRICES]:
        for run in arm.finished.values():
            with suppress(InputError):  # not every run has one
                confusion = read_confusion(run.folder)
                classes = classes or confusion.classes
                if confusion.classes == classes and len(classes) <= MAX_CLASSES:
                    pooled[arm.label] = pooled.get(arm.label, 0) + np.array(confusion.counts)
    return list(map(printable, classes)), pooled


def draw_confusions(panels: Axes | Sequence[Axes], classes: list[str], pooled: dict[str, np.ndarray]) -> None:
    row = [panels] if isinstance(panels, Axes) else list(panels)
    for axes, (label, counts) in zip(row, pooled.items(), strict=True):
        fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        axes.set(title=wrap(label), xticks=[], yticks=[], xlabel="predicted, in the same order")
        axes.spines[:].set_visible(True)
    row[0].set_yticks(range(len(classes)), [name[:30] for name in classes], fontsize=7)
    row[0].tick_params(length=0)
