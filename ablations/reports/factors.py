"""The plots of score against what a study varies: its settings, its costs, its groups and its rungs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from ablations.grouping import distinct, grouped
from ablations.reports import charts, figures
from ablations.reports.colours import ARM_COLOURS, family_of
from ablations.reports.figures import BAND_ENTRY, INK, Drawing, Entries, draw_band, finish, mean_and_std, wrap
from ablations.reports.findings import Arm, Finding
from ablations.reports.ladders import UNITS, Ladder
from ablations.reports.wording import cost_of, headed
from ablations.studies.statistics import estimate

MAX_LEVELS = 6  # arms beside a curve that have no number
MAX_FULL_NAMES = 6  # on a Pareto front
MAX_PANELS, MAX_PANEL_ARMS = 4, 12
VERDICT_COLOURS = {"better": "#0b5d3b", "worse": "#97250c", "equivalent": "#0d4a7c"}

Lines = dict[str, list[tuple[float, Arm]]]  # by name: the arm at each x


def number(text: str) -> float:
    """The finite number that a setting is. Any other text is infinite, so that it sorts last."""
    try:
        return value if math.isfinite(value := float(text)) else math.inf
    except ValueError:
        return math.inf


def varied_keys(finding: Finding) -> list[str]:
    """The keys whose overrides differ among the arms, except the key that names the operator."""
    names = {family_of(arm.name) for arm in finding.arms} | ARM_COLOURS.keys()
    by_key = grouped(item for arm in finding.arms for item in arm.settings.items())
    return [key for key, values in by_key.items() if len(set(values)) > 1 and not set(values) <= names]


def families(finding: Finding, keys: list[str]) -> dict[str, list[Arm]]:
    """The scored arms that set all of `keys`, gathered by their other overrides. Each has a name."""
    alike = defaultdict(list)
    for arm in (arm for arm in finding.scored if arm.settings.keys() >= set(keys)):
        others = (value for key, value in sorted(arm.settings.items()) if key not in keys)
        alike[(family_of(arm.name) if "=" in arm.name else " ".join(others)) or "all arms"].append(arm)
    return alike


def against(cost: str) -> str:
    return f"Quality against {cost_of(cost).title}"


def over_settings(finding: Finding) -> Iterator[Drawing]:
    """For each family of arms, a curve if one key is varied over numbers, or a heat map for two keys."""
    keys, lines = varied_keys(finding), Lines()
    for name, arms in families(finding, keys).items():
        if len(keys) == 1:
            line = [(x, arm) for arm in arms if (x := number(arm.settings[keys[0]])) < math.inf]
            lines |= {name: line} if len(dict(line)) > 1 else {}
        elif len(keys) == 2 and finding.comparisons and len(arms) > 2:
            yield heat_map(finding, name, keys, arms)
    if lines:
        yield Drawing(f"Quality against {keys[0]}", draw_curve, finding, keys[0], lines, size=(5.6, 3))


def draw_curve(axes: Axes, finding: Finding, key: str, lines: Lines) -> None:
    """A line for each family of arms, and a level for each other arm."""
    entries, on_lines = Entries(), [arm for line in lines.values() for _, arm in line]
    for name, line in lines.items():
        curve = mean_and_std([(x, score) for x, arm in line for score in arm.scores(finding.metric)])
        entries.append((draw_band(axes, curve, ARM_COLOURS.get(name, line[len(line) // 2][1].colour)), name))
    for index, arm in enumerate([arm for arm in finding.scored if arm not in on_lines][:MAX_LEVELS]):
        (mean, std), colour = spread(arm, finding), ARM_COLOURS.get(family_of(arm.name), arm.colour)
        dashes = (0, (5, 1.5, *(1, 1.5) * index)) if key in arm.settings else "-"
        axes.axhspan(mean - std, mean + std, color=colour, alpha=0.1, lw=0)
        entries.append((axes.axhline(mean, color=colour, lw=1.3, ls=dashes), arm.label))
    entries += figures.draw_levels(axes, finding.references(), finding.sign)
    values = sorted({x for line in lines.values() for x, _ in line})
    if values[0] > 0 and values[-1] >= 10 * values[0]:
        axes.set_xscale("log")
    elif values[0] == 0 and values[-1] >= 10 * values[1]:
        axes.set_xscale("symlog", linthresh=values[1], linscale=0.6)
        axes.set_xlim(-0.2 * values[1], 1.3 * values[-1])
    figures.tick_at(axes, values[:: math.ceil(len(values) / 10)])
    finish(axes, [*entries, BAND_ENTRY], xlabel=key, ylabel=finding.axis_title)


def spread(arm: Arm, finding: Finding) -> tuple[float, float]:
    score = estimate(arm.scores(finding.metric))
    return score.mean or 0, score.deviation or 0


def heat_map(finding: Finding, name: str, keys: list[str], arms: list[Arm]) -> Drawing:
    grid = {(a.settings[keys[0]], a.settings[keys[1]]): finding.comparisons.get(a.label) for a in arms}
    rows, columns = (sorted(distinct(values), key=number) for values in zip(*grid, strict=True))
    means = {cell: one.difference.mean if one else 0.0 for cell, one in grid.items()}  # the baseline has 0
    marked = [cell for cell, one in grid.items() if not one or one.no_worse]
    draw = partial(
        charts.draw_heat_map,
        values={cell: mean for cell, mean in means.items() if mean is not None},
        title=name if marked else f"{name}: none is shown to be no worse",
        row_title=keys[0],
        column_title=keys[1],
        value_title=f"{finding.axis_title} minus {finding.baseline}",
        direction=finding.question.direction,
        show=finding.digits().signed,
        min_reach=2 * finding.question.margin,
        marked=marked,
        mark_title=f"no worse (margin {finding.question.margin:g})",
    )
    size = charts.heat_map_size(len(rows), len(columns))
    return Drawing(f"Heat map of {name} by {' and '.join(keys)}", draw, rows, columns, size=size)


def fronts(finding: Finding, costs: list[str]) -> Iterator[Drawing]:
    """The Pareto front of each cost. Many arms of one family are named by their values alone."""
    keys, names, title = varied_keys(finding), {}, ""
    if len(finding.scored) > MAX_FULL_NAMES and keys and len(swept := families(finding, keys)) == 1:
        ((name, family),) = swept.items()
        names = {a: " / ".join(a.settings[key] for key in keys) for a in family if a.label == a.name}
        title = f"{name}, by {' / '.join(keys)}"
    for cost in (cost for cost in costs if not finding.why_withheld(cost)):
        dots = [
            charts.Dot(names.get(arm, arm.label), x, *spread(arm, finding), arm.colour, bool(arm.doubt(cost)))
            for arm in finding.scored
            if (x := arm.cost(cost)) is not None
        ]
        draw = partial(
            charts.draw_pareto,
            title=title,
            cost_title=cost_of(cost).title + (" per sample" if cost in ("flops", "padded_flops") else ""),
            score_title=finding.axis_title,
            direction=finding.question.direction,
            show_cost=cost_of(cost).show,
            spread_title="± 1 s.d. over seeds",
        )
        if dots:
            yield Drawing(against(cost), draw, dots, size=charts.pareto_size(len(dots)))


def draw_lines(axes: Axes, lines: Lines, metric: str, cost: str) -> Entries:
    """A line for each arm through its scores, or without a metric its costs. Unverified costs are hollow."""
    entries, banded = Entries(), bool(metric) and len(lines) <= figures.MAX_BANDS
    for label, arms in lines.items():
        points = [(x, y) for x, a in arms for y in (a.scores(metric) if metric else [a.cost(cost) or 0])]
        colour, unverified = arms[0][1].colour, any(arm.doubt(cost) for _, arm in arms)
        line = draw_band(axes, mean_and_std(points), colour, banded, mfc="white" if unverified else colour)
        entries.append((line, f"{label} (unverified)" if unverified else label))
    return entries + [BAND_ENTRY] * banded


def over_rungs(ladder: Ladder) -> Iterator[Drawing]:
    arms = [arm for rung in ladder.rungs for arm in rung.scored]
    for cost in UNITS:
        lines = grouped((arm.label, (x, arm)) for arm in arms if (x := arm.cost(cost)))
        if lines and not ladder.top.why_withheld(cost):
            yield Drawing(against(cost), draw_rungs, ladder, lines, cost, size=(4.8, 3.1))


def draw_rungs(axes: Axes, ladder: Ladder, lines: Lines, cost: str) -> None:
    entries = draw_lines(axes, lines, ladder.top.metric, cost)
    entries += figures.draw_levels(axes, ladder.reached.references(), ladder.top.sign)
    charts.cost_axis(axes, [x for arms in lines.values() for x, _ in arms], cost_of(cost).show, log=True)
    finish(axes, entries, title=ladder.heading, xlabel=cost_of(cost).title, ylabel=ladder.top.axis_title)


def over_groups(findings: list[Finding], costs: list[str]) -> Iterator[Drawing]:
    """The score and each cost against the one key that the groups differ in, if its values are positive."""
    groups = grouped(item for one in findings for item in one.study.groups.get(one.planned.group, {}).items())
    varied = {key: list(map(number, texts)) for key, texts in groups.items() if len(set(texts)) > 1}
    if len(varied) != 1 or len(findings) < 3 or len({finding.metric for finding in findings}) > 1:
        return
    ((key, xs),) = varied.items()
    arms = [(x, arm) for x, finding in zip(xs, findings, strict=False) for arm in finding.scored]
    for cost in ["", *costs] if len(xs) == len(findings) and all(0 < x < math.inf for x in xs) else []:
        if lines := grouped((arm.label, (x, arm)) for x, arm in arms if not cost or arm.cost(cost)):
            title = f"{cost_of(cost).title or 'Quality'} against {key}"
            yield Drawing(title, draw_groups, findings[0], lines, key, xs, cost)


def draw_groups(axes: Axes, first: Finding, lines: Lines, key: str, xs: list[float], cost: str) -> None:
    """The score, or else the median of that cost."""
    entries = draw_lines(axes, lines, "" if cost else first.metric, cost)
    axes.set(xscale="log", yscale="log" if cost else "linear")
    if cost:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(lambda value, _: cost_of(cost).show(value))
    figures.tick_at(axes, xs)
    finish(axes, entries, xlabel=key, ylabel=cost_of(cost).title or first.axis_title)


def overview(findings: list[Finding]) -> Iterator[Drawing]:
    """A panel of bars for each of a few groups."""
    labels, count = distinct(arm.label for finding in findings for arm in finding.arms), len(findings)
    if any(one.scored for one in findings) and 1 < count <= MAX_PANELS and len(labels) <= MAX_PANEL_ARMS:
        size = 0.8 + 2.8 * count, 1.1 + 0.42 * len(labels)
        yield Drawing("Overview", draw_panels, findings, labels, size=size, panels=count)


def draw_panels(panels: Sequence[Axes], findings: list[Finding], labels: list[str]) -> None:
    for axes, finding in zip(panels, findings, strict=True):
        for arm, row in ((row.arm, row) for row in finding.rows if row.arm and row.scores):
            y, mean, ink = labels.index(arm.label), fmean(row.scores), VERDICT_COLOURS.get(row.verdict, INK)
            axes.barh(y, mean, 0.66, color=arm.colour, alpha=0.85)
            heights = y + np.linspace(-0.2, 0.2, len(row.scores))
            axes.plot(row.scores, heights, "o", ms=3, mfc="white", mec=INK, mew=0.5)
            text, beside = f"{finding.digits().plain(mean)}\n{row.verdict}", axes.get_yaxis_transform()
            weight = "normal" if ink == INK else "bold"
            axes.text(1.02, y, text, transform=beside, va="center", fontsize=8, color=ink, weight=weight)
        for name, level in list(finding.references().items())[:1]:
            axes.axvline(level, color=INK, lw=0.8, ls=(0, (2, 2)))
            axes.annotate(name, (level, -0.62), (3, 0), textcoords="offset points", va="center", fontsize=8)
        meaning = finding.glossary.groups.get(finding.heading, "")
        axes.set_title(headed(wrap(finding.heading, 28), meaning and f"({meaning})", "\n"))
        axes.set(xlabel=wrap(finding.axis_title + finding.if_late, 30), ylim=(len(labels) - 0.45, -0.85))
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        axes.tick_params(axis="y", length=0, labelsize=10)
        axes.set_yticks(range(len(labels)), [wrap(label) if axes is panels[0] else "" for label in labels])
