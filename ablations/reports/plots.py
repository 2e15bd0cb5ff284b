"""The plots of one finding: its differences, scores, curves and searches, and what its task recorded."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from ablations.console import printable
from ablations.errors import InputError
from ablations.grouping import distinct, grouped
from ablations.reports import figures
from ablations.reports.figures import INK, Drawing, Entries, draw_band, finish, mean_and_std, wrap
from ablations.reports.findings import Arm, Finding
from ablations.reports.reading import CurveName
from ablations.store.curves import EFFECTIVE_RANK, GRADIENT_NORM
from ablations.store.records import read_record
from ablations.store.result import Confusion, Series

MAX_POINTS = 150  # of a curve
MAX_UNFINISHED = 5  # runs of one arm in a plot of curves
MAX_MATRICES, MAX_CLASSES = 4, 40


def differences(finding: Finding) -> Iterator[Drawing]:
    if any(comparison.differences for comparison in finding.comparisons.values()):
        rows, lines = len(finding.comparisons), max(wrap(one).count("\n") + 1 for one in finding.comparisons)
        height = 0.7 + rows * (0.55 if rows <= 6 else 0.1 + 0.15 * lines)
        yield Drawing("Paired differences", draw_differences, finding, size=(figures.SIZE[0], height))


def draw_differences(axes: Axes, finding: Finding) -> None:
    margin = axes.axvspan(-finding.question.margin, finding.question.margin, color=figures.MARGIN, zorder=0)
    axes.axvline(0, color=finding.arms[0].colour, linewidth=1)
    for row, one in enumerate(finding.comparisons.values()):
        colour, change, dots = one.arm.colour, one.difference, list(one.differences.values())
        axes.plot(dots, row + np.linspace(0.14, 0.32, len(dots)), "o", color=colour, ms=4, alpha=0.55, mew=0)
        if change.low is not None and change.high is not None:
            axes.plot([change.low, change.high], [row - 0.06] * 2, "|-", color=colour, lw=2, ms=7, mew=1.5)
        if change.mean is not None:
            axes.plot(change.mean, row - 0.06, "D", color=colour, ms=7, mec="white")
    axes.set_yticks(range(len(finding.comparisons)), map(wrap, finding.comparisons))
    axes.set_ylim(len(finding.comparisons) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.use_sticky_edges = False
    axes.xaxis.set_major_locator(MaxNLocator(5))
    better, late = "right" if finding.sign > 0 else "left", "; not prespecified" if finding.if_late else ""
    axes.set_xlabel(wrap(f"{finding.axis_title} minus {finding.baseline} ({better} is better{late})", 44))
    seed = Line2D([], [], ls="", marker="o", color=INK, ms=4, alpha=0.55, mew=0)
    mean = Line2D([], [], marker="D", color=INK, lw=2, mec="white")
    figures.add_legend(axes, [(seed, "seed"), (mean, f"mean, {finding.level} CI"), (margin, "margin")])


def scores(finding: Finding) -> Iterator[Drawing]:
    kind, subsets = finding.glossary.breakdown(finding.metric, finding.metrics)
    if subsets:
        yield Drawing(f"Scores by {kind}", draw_scores, finding, kind, subsets)


def draw_scores(axes: Axes, finding: Finding, kind: str, subsets: dict[str, str]) -> None:
    """Every seed and each arm's mean, on each of `subsets`: {title: metric}."""
    entries, metrics = Entries(), list(enumerate(subsets.values()))
    for arm, offset in zip(finding.arms, np.linspace(-0.4, 0.4, len(finding.arms) + 2)[1:-1], strict=True):
        if points := [(x + offset, y) for x, metric in metrics for y in arm.scores(metric)]:
            axes.plot(*np.transpose(points), "o", color=arm.colour, ms=3.5, alpha=0.4, mew=0)
            (mark,) = axes.plot(*mean_and_std(points)[:2], "D", color=arm.colour, ms=6.5, mec="white")
            entries.append((mark, arm.label))
    for name, x, y, dashes in reference_lines(finding, metrics):
        entries.append((axes.hlines(y, x - 0.4, x + 0.4, INK, dashes, linewidth=1), name))
    axes.set_xticks(range(len(subsets)), list(subsets))
    finish(axes, entries, xlim=(-0.5, len(subsets) - 0.5), xlabel=kind, ylabel=finding.axis_title)


def reference_lines(finding: Finding, metrics: Iterable[tuple[float, str]]) -> Iterator[tuple[Any, ...]]:
    """Each simple reference's name, x, mean scores and dashes, given the metric at each x."""
    points = ((name, (x, y)) for x, metric in metrics for name, y in finding.references(metric).items())
    for index, (name, line) in enumerate(grouped(points).items()):
        yield name, *np.transpose(line), (0, (1 + 3 * index, 2))


def curves(finding: Finding) -> Iterator[Drawing]:
    """For each stage, the training loss and the validation score that is nearest to the primary metric."""
    held = grouped(distinct(name for arm in finding.arms for run in arm.runs.values() for name in run.curves))
    glossary, twin = finding.glossary, finding.metric.replace("test/", "val/", 1)
    for stage in (stage for stage in distinct([*glossary.stages, *held]) if stage in held):
        validation = [one for one in held[stage] if one.startswith("val/") and EFFECTIVE_RANK not in one]
        validation.sort(key=lambda metric: (metric != twin, metric.endswith("loss")))
        for split, metric in zip(["training", "validation"], ["train/loss", *validation], strict=False):
            title = f"{glossary.stages.get(stage, stage)}: {split} {glossary.measure_title(metric)}"
            settings = {"title": title, "ylabel": glossary.axis_title(metric).partition(" ")[2]}
            if metric in held[stage]:
                yield Drawing(title, draw_curves, finding, (stage, metric), settings)


def draw_curves(axes: Axes, finding: Finding, name: CurveName, settings: dict[str, Any]) -> None:
    entries, banded = Entries(), len(finding.arms) <= figures.MAX_BANDS
    for arm in finding.arms:
        # A mean over runs that end at different steps would jump where one ends.
        begun = [run.curves[name].T for run in arm.runs.values() if not run.finished and name in run.curves]
        lines = [axes.plot(*curve, "--", color=arm.colour, lw=1)[0] for curve in begun[:MAX_UNFINISHED]]
        entries += [(line, f"{arm.label}, unfinished") for line in lines[:1]]
        if seeds := [run.curves[name] for run in arm.finished.values() if name in run.curves]:
            curve = mean_and_std(np.concatenate(seeds))
            if (points := curve.shape[1]) > MAX_POINTS:  # average neighbouring ones
                edges = np.linspace(0, points, MAX_POINTS + 1).astype(int)
                curve = np.add.reduceat(curve, edges[:-1], axis=1) / np.diff(edges)
            line = draw_band(axes, curve, arm.colour, banded, marker="o" if points < 12 else "", ms=3)
            entries.append((line, arm.label))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    finish(axes, entries, xlabel="step", **settings)


def inside(finding: Finding) -> Iterator[Drawing]:
    for stage, metrics in grouped(distinct(name for run in finding.finished for name in run.curves)).items():
        prefix = finding.glossary.stages.get(stage, stage)
        if GRADIENT_NORM in metrics:
            title = f"{prefix}: gradient norm"
            settings = {"title": title, "ylabel": "norm, before clipping", "ylim": (0, None)}
            yield Drawing(title, draw_curves, finding, (stage, GRADIENT_NORM), settings)
        if blocks := [(stage, metric) for metric in metrics if metric.startswith(EFFECTIVE_RANK)]:
            yield Drawing(title := f"{prefix}: effective rank", draw_ranks, finding, blocks, title)


def draw_ranks(axes: Axes, finding: Finding, blocks: list[CurveName], title: str) -> None:
    """Each block's effective rank at the last validation."""
    entries = Entries()
    for arm in finding.arms:
        seeds = [run.curves for run in arm.finished.values()]
        if points := [(x, one[name][-1, 1]) for x, name in enumerate(blocks) for one in seeds if name in one]:
            x, mean, std = ranks = mean_and_std(points)
            axes.vlines(x, mean - std, mean + std, arm.colour, alpha=0.4)
            entries.append((draw_band(axes, ranks, arm.colour, banded=False), arm.label))
    names = [metric.rpartition("/")[2].replace("blocks.", "").split(".") for _, metric in blocks]
    # The name of a stack stands under its first block.
    labels = [f"{index}\n{'.'.join(stack)}" if index == "0" else index for *stack, index in names]
    axes.set_xticks(range(len(blocks)), labels)
    axes.set(xlim=(-0.5, len(blocks) - 0.5), ylim=(0, 1.1 * axes.get_ylim()[1]))
    finish(axes, entries, title=title, xlabel="block", ylabel="rank")


def series_of(*arms: Arm) -> dict[str, list[Series]]:
    """The plots that a task offers through `Result.series`: each run's, by title."""
    return grouped((one.title, one) for arm in arms for run in arm.results.values() for one in run.series)


def series(finding: Finding) -> Iterator[Drawing]:
    for title, seeds in series_of(*finding.arms).items():
        drawing = Drawing(printable(title), draw_series, finding, seeds[-1])
        drawing.caption = printable(seeds[-1].caption)
        yield drawing


def draw_series(axes: Axes, finding: Finding, series: Series) -> None:
    entries = Entries()
    for arm in finding.arms:
        seeds = (zip(one.x, one.y, strict=False) for one in series_of(arm).get(series.title, []))
        if points := [point for seed in seeds for point in seed if all(map(math.isfinite, point))]:
            entries.append((draw_band(axes, mean_and_std(points), arm.colour, ms=3), arm.label))
    for name, x, y, dashes in reference_lines(finding, zip(series.x, series.metrics, strict=False)):
        entries.append((axes.plot(x, y, color=INK, lw=1, ls=dashes)[0], name))
    if series.log_x:
        axes.set_xscale("log")
        figures.tick_at(axes, series.x)
    if series.from_zero:
        axes.set_ylim(bottom=0)
    title, x_title, y_title = map(printable, [series.title, series.x_title, series.y_title])
    finish(axes, entries, title=title, xlabel=wrap(x_title, 60), ylabel=y_title)


def confusion(finding: Finding) -> Iterator[Drawing]:
    """The first arms' confusion matrices, each summed over its seeds."""
    classes: list[str] = []
    pooled: dict[str, np.ndarray] = {}
    for arm in finding.arms[:MAX_MATRICES]:
        for run in arm.finished.values():
            with suppress(InputError):  # not every run has one
                matrix = read_record(run.folder / "confusion.json", Confusion)
                classes = classes or matrix.classes
                if matrix.classes == classes and len(classes) <= MAX_CLASSES:
                    pooled[arm.label] = pooled.get(arm.label, 0) + np.array(matrix.counts)
    if pooled:
        size = 1.6 + 2.1 * len(pooled), max(2.5, 0.6 + 0.12 * len(classes))
        yield Drawing("Confusion matrices", draw_confusion, classes, pooled, size=size, panels=len(pooled))


def draw_confusion(panels: Axes | Sequence[Axes], classes: list[str], pooled: dict[str, np.ndarray]) -> None:
    row = [panels] if isinstance(panels, Axes) else panels
    for axes, (label, counts) in zip(row, pooled.items(), strict=True):
        fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        axes.set(title=wrap(label), xticks=[], yticks=[], xlabel="predicted, in the same order")
        axes.spines[:].set_visible(True)
    row[0].set_yticks(range(len(classes)), [printable(name)[:30] for name in classes], fontsize=7)
    row[0].tick_params(length=0)


def draw_search(axes: Axes, finding: Finding) -> None:
    """Each arm's tuning trials, of which some must have a score."""
    tunings = [(arm, arm.tuning) for arm in finding.arms if arm.tuning]
    fullest = max(finding.tunings.values(), key=lambda one: len(one.results))
    entries, marks, sign = Entries(), {"chosen": "*"}, fullest.sign
    # One wild trial would flatten the others, so the axis ends at Tukey's outer fence or at any arm's best.
    signed = [[sign * score for score in tuning.scores.values()] for _, tuning in tunings if tuning.scores]
    low, high = np.quantile(np.concatenate(signed), [0.25, 0.75])
    worst = min(low - 3 * (high - low), *map(max, signed))
    on_edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False, "zorder": 3}
    for index, (arm, tuning) in enumerate(tunings):
        scores, chosen = tuning.scores, tuning.search.chosen
        shown = {value: score for value, score in scores.items() if sign * score >= worst}
        line = Line2D(list(scores), list(scores.values()), color=arm.colour, marker="o", lw=1.3, ms=3.5)
        entries.append((axes.add_artist(line), arm.label))  # which leaves the axis as it is
        axes.update_datalim(list(shown.items()))
        if chosen in scores:
            axes.plot(chosen, scores[chosen], "*", color=arm.colour, ms=12, mec="white", mew=0.5, zorder=3)
        aside = 1.4 ** ((index + 0.5) / len(tunings) - 0.5)  # so that no arm's mark hides another's
        for name, marker, values in (
            ("off the axis", "v" if sign > 0 else "^", [value for value in scores if value not in shown]),
            ("diverged", "x", [trial.value for trial in tuning.trials if trial.score is None]),
        ):
            if values:
                marks[name], x = marker, aside * np.array(values)
                axes.plot(x, [int(sign < 0)] * len(x), marker, color=arm.colour, **on_edge)
    axes.autoscale_view()
    entries += figures.draw_levels(axes, fullest.references, sign)
    entries += [(Line2D([], [], ls="", marker=marker, color=INK), name) for name, marker in marks.items()]
    axes.set(xscale="log", title=wrap(finding.heading, 44), xlabel=fullest.key)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    finish(axes, entries, ylabel=finding.glossary.axis_title(fullest.search.metric))
