"""The report's plots. Each stands alone, so a narrow page can stack them and a paper can take one."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ablations.reports.findings import Arm, Finding
from ablations.reports.reading import CurveName
from ablations.reports.wording import interval_level
from ablations.studies.statistics import estimate

INK, FAINT, MARGIN = "#30363f", "#e6e9ed", "#edf1f6"
STYLE: Any = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#aab1bb",
    "axes.labelcolor": INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,  # and not bold: embedding a second font in the PDF takes a fifth of a plot's time
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "grid.color": FAINT,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",  # real text, in any script that the reader's fonts have
    "svg.hashsalt": "attn-arms",  # the same runs give the same page
    "text.color": INK,
    "text.parse_math": False,
    "text.usetex": False,
    "xtick.color": INK,
    "ytick.color": INK,
}
SAVING: dict[str, Any] = {  # without dates, so that the same runs give the same files
    "svg": {"metadata": {"Date": None, "Creator": None}},
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {"dpi": 200, "pil_kwargs": {"compress_level": 3}},
}
WIDTH, HEIGHT = 4.6, 2.6  # inches, before the legend
MOST_POINTS = 150
MOST_IN_LEGEND, MOST_BANDS = 16, 8
MOST_UNFINISHED = 5  # runs of one arm in a plot of curves

Entries = list[tuple[Any, str]]  # of a legend


class Plot(NamedTuple):
    svg: bytes
    pdf: bytes
    png: bytes


@contextmanager
def our_style() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # on the page, the browser draws the text
        yield


def build(
    draw: Callable[..., None],
    *arguments: object,
    size: tuple[float, float] = (WIDTH, HEIGHT),
    panels: int = 1,
) -> Figure:
    """Make a figure in our style. `draw` gets the axes, or an array of them if there are several panels."""
    with our_style():
        figure = Figure(size, dpi=72)
        FigureCanvasSVG(figure)
        draw(figure.subplots(1, panels), *arguments)
        ConstrainedLayoutEngine().execute(figure)  # as the figure's own, it would run for every format
    return figure


def render(draw: Callable[..., None], *arguments: object, **layout: Any) -> Plot:
    figure, images = build(draw, *arguments, **layout), {kind: io.BytesIO() for kind in Plot._fields}
    with our_style():
        for kind, image in images.items():
            figure.savefig(image, format=kind, **SAVING[kind])
    return Plot(*(image.getvalue() for image in images.values()))


def wrap(label: str, width: int = 24) -> str:
    """Wrap a label to at most three lines.

    Any part may tell it from the next, so cutting is the last resort.
    """
    return textwrap.fill(label, width, max_lines=3, placeholder="…")


def shortened(entries: Entries) -> Entries:
    """The names that start with one word share an entry, and what is still too many is counted."""
    alike = defaultdict(list)
    for entry in entries:
        alike[entry[1].partition(" ")[0]].append(entry)
    kept = [
        (own[len(own) // 2][0], f"{word} … ({len(own)} arms)" if len(own) > 1 else own[0][1])
        for word, own in alike.items()
    ]
    if len(kept) > MOST_IN_LEGEND:
        kept[MOST_IN_LEGEND - 1 :] = [(Line2D([], [], ls=""), f"{len(kept) - MOST_IN_LEGEND + 1} more")]
    return kept


def add_legend(axes: Axes, entries: Entries) -> None:
    """Add a legend from explicit entries: Matplotlib would drop a label that starts with `_`."""
    if entries := shortened(entries) if len(entries) > MOST_IN_LEGEND else entries:
        figure = cast(Figure, axes.figure)
        labels = [wrap(label, 30) for _, label in entries]
        longest = max(map(len, "\n".join(labels).split("\n")))
        columns = max(1, int(15 * figure.get_figwidth()) // (longest + 6))
        handles = [handle for handle, _ in entries]
        legend = figure.legend(
            handles, labels, loc="outside lower center", ncols=columns, handlelength=1.8, columnspacing=1.2
        )
        figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def draw_levels(axes: Axes, levels: Mapping[str, float], sign: int) -> Entries:
    """The simple references as level lines. One that lies far off the axis is only in the legend."""
    low, high = sorted(sign * limit for limit in axes.get_ylim())
    entries: Entries = []
    for index, (name, level) in enumerate(levels.items()):
        if sign * level < low - (high - low):
            arrow = Line2D([], [], ls="", marker="v" if sign > 0 else "^", color=INK, ms=4)
            entries.append((arrow, f"{name}: {level:.3g}"))
        else:
            entries.append((axes.axhline(level, color=INK, lw=0.9, ls=(0, (1 + 2 * index, 2))), name))
    return entries


def reference_levels(finding: Finding) -> dict[str, float]:
    return {name: float(np.mean(own)) for name, own in finding.references(finding.question.metric).items()}


def draw_band(axes: Axes, scores: Mapping[float, list[float]], colour: str, banded: bool = True) -> Line2D:
    """The mean of each place's scores, with one standard deviation on each side."""
    places = sorted(scores)
    found = [estimate(scores[place]) for place in places]
    mean, deviation = np.array([(one.mean, one.deviation or 0) for one in found]).T
    if banded:
        axes.fill_between(places, mean - deviation, mean + deviation, color=colour, alpha=0.15, lw=0)
    return axes.plot(places, mean, "o-", color=colour, lw=1.5, ms=4)[0]


def band_entry(meaning: str = "± 1 s.d.") -> tuple[Patch, str]:
    return Patch(color=INK, alpha=0.15, lw=0), meaning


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
        scores = {place + offset: arm.scores(metric) for place, metric in enumerate(subsets.values())}
        if held := {place: values for place, values in scores.items() if values}:
            places = np.repeat(list(held), [len(values) for values in held.values()])
            axes.plot(
                places, np.concatenate(list(held.values())), "o", color=arm.colour, ms=3.5, alpha=0.4, mew=0
            )
            means = [np.mean(values) for values in held.values()]
            (mark,) = axes.plot(list(held), means, "D", color=arm.colour, ms=6.5, mec="white")
            entries.append((mark, arm.label))
    levels: dict[str, dict[int, float]] = {}
    for place, metric in enumerate(subsets.values()):
        for name, values in finding.references(metric).items():
            levels.setdefault(name, {})[place] = float(np.mean(values))
    for index, (name, level) in enumerate(levels.items()):
        centres, dashes = np.array(list(level)), (0, (1 + 3 * index, 2))
        lines = axes.hlines(list(level.values()), centres - 0.4, centres + 0.4, INK, dashes, linewidth=1)
        entries.append((lines, name))
    axes.set_xticks(range(len(subsets)), list(subsets))
    axes.set_xlim(-0.5, len(subsets) - 0.5)
    axes.set_ylabel(finding.axis_title)
    axes.set_xlabel(kind)
    axes.grid(axis="y")
    add_legend(axes, entries)


def average_curve(arm: Arm, name: CurveName) -> np.ndarray:
    """Steps, and the mean and deviation over the seeds that logged each: [3, points]."""
    steps, values = np.concatenate(
        [run.curves[name] for run in arm.finished.values() if name in run.curves]
    ).T
    logged, index, counts = np.unique(steps, return_inverse=True, return_counts=True)
    mean = np.bincount(index, values) / counts
    deviation = np.sqrt(np.bincount(index, (values - mean[index]) ** 2) / np.maximum(counts - 1, 1))
    curve = np.stack([logged, mean, deviation])
    if len(logged) <= MOST_POINTS:
        return curve
    starts = np.linspace(0, len(logged), MOST_POINTS + 1).astype(int)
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
        lines = [axes.plot(*curve, "--", color=arm.colour, lw=1)[0] for curve in begun[:MOST_UNFINISHED]]
        entries += [(line, f"{arm.label}, unfinished") for line in lines[:1]]
        if any(name in run.curves for run in arm.finished.values()):
            steps, mean, deviation = average_curve(arm, name)
            if len(finding.arms) <= MOST_BANDS:
                axes.fill_between(
                    steps, mean - deviation, mean + deviation, color=arm.colour, alpha=0.15, lw=0
                )
            marks = "o-" if len(steps) < 12 else "-"
            (line,) = axes.plot(steps, mean, marks, color=arm.colour, lw=1.5, ms=3)
            entries.append((line, arm.label))
    axes.set(title=curve_title(finding, name), xlabel="step")
    axes.set_ylabel(finding.glossary.axis_title(name[1]).partition(" ")[2])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
    add_legend(axes, entries)


def draw_gradient_norm(axes: Axes, finding: Finding, name: CurveName, stage: str) -> None:
    draw_curves(axes, finding, name)
    axes.set(title=f"{stage}: gradient norm", ylabel="norm, before clipping")
    axes.set_ylim(bottom=0)


def draw_ranks(axes: Axes, finding: Finding, blocks: list[CurveName], stage: str) -> None:
    """Each block's effective rank at the last validation."""
    entries: Entries = []
    for arm in finding.arms:
        runs = arm.finished.values()
        ranks = {
            place: estimate([run.curves[block][-1, 1] for run in runs if block in run.curves])
            for place, block in enumerate(blocks)
        }
        if held := {place: (rank.mean, rank.deviation or 0) for place, rank in ranks.items() if rank.n}:
            means, deviations = np.array(list(held.values())).T
            axes.vlines(list(held), means - deviations, means + deviations, arm.colour, alpha=0.4)
            (line,) = axes.plot(list(held), means, "o-", color=arm.colour, lw=1.5, ms=4)
            entries.append((line, arm.label))
    names = [metric.rpartition("/")[2].replace("blocks.", "").split(".") for _, metric in blocks]
    # The name of a stack stands under its first block.
    labels = [f"{index}\n{'.'.join(stack)}" if index == "0" else index for *stack, index in names]
    axes.set_xticks(range(len(blocks)), labels)
    axes.set(title=f"{stage}: effective rank", xlabel="block", ylabel="rank", xlim=(-0.5, len(blocks) - 0.5))
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.grid(axis="y")
    add_legend(axes, entries)
