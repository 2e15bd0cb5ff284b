"""The figures that a study's factors call for: a curve for one number, a heat map for two keys, a front."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from matplotlib.axes import Axes

from ablations.reports import charts
from ablations.reports.colours import BUILT_IN, family_of
from ablations.reports.figures import (
    Entries,
    band_entry,
    draw_band,
    draw_levels,
    finish,
    mean_and_std,
    tick_at,
)
from ablations.reports.findings import Arm, Finding, distinct, grouped
from ablations.reports.wording import cost_of, digits_for
from ablations.studies.statistics import estimate

MAX_LEVELS = 6  # arms beside a curve that have no number
MAX_FULL_NAMES = 6  # on a Pareto front


def number(text: str | None) -> float | None:
    try:
        return value if math.isfinite(value := float(text or "")) else None
    except ValueError:
        return None


def varied_keys(overrides: Mapping[str, Mapping[str, str]]) -> list[str]:
    """The keys whose overrides differ among the labels, except the key that names the operator."""
    names = {family_of(label) for label in overrides} | BUILT_IN.keys()
    by_key = grouped(item for settings in overrides.values() for item in settings.items())
    return [key for key, values in by_key.items() if len(set(values)) > 1 and not set(values) <= names]


def factors_of(finding: Finding) -> list[str]:
    return varied_keys({arm.name: arm.settings for arm in finding.arms})


def families(finding: Finding, keys: list[str]) -> dict[str, list[Arm]]:
    """The scored arms that set all of `keys`, gathered by their other overrides. Each has a name."""
    alike = defaultdict(list)
    for arm in finding.arms:
        if arm.settings.keys() >= set(keys) and arm.scores(finding.question.metric):
            others = tuple(value for key, value in sorted(arm.settings.items()) if key not in keys)
            alike[family_of(arm.name) if "=" in arm.name else " ".join(others)].append(arm)
    return {name or "all arms": arms for name, arms in alike.items()}


def curves_of(finding: Finding) -> dict[str, dict[float, Arm]]:
    """Each family's arms by the one varied number. Empty unless one key is varied, over several numbers."""
    if len(keys := factors_of(finding)) != 1:
        return {}
    curves = {
        name: {value: arm for arm in arms if (value := number(arm.settings[keys[0]])) is not None}
        for name, arms in families(finding, keys).items()
    }
    return {name: curve for name, curve in curves.items() if len(curve) > 1}


def draw_curve(axes: Axes, finding: Finding) -> None:
    (key,), curves, metric = factors_of(finding), curves_of(finding), finding.question.metric
    entries: Entries = []
    for name, curve in curves.items():
        colour = BUILT_IN.get(name, list(curve.values())[len(curve) // 2].colour)
        points = [(x, score) for x, arm in curve.items() for score in arm.scores(metric)]
        entries.append((draw_band(axes, mean_and_std(points), colour), name))
    on_curves = {arm.label for curve in curves.values() for arm in curve.values()}
    for index, arm in enumerate([arm for arm in finding.arms if arm.label not in on_curves][:MAX_LEVELS]):
        if (score := estimate(arm.scores(metric))).mean is not None:
            colour, std = BUILT_IN.get(family_of(arm.name), arm.colour), score.deviation or 0
            dashes = (0, (5, 1.5, *(1, 1.5) * index)) if key in arm.settings else "-"
            axes.axhspan(score.mean - std, score.mean + std, color=colour, alpha=0.1, lw=0)
            entries.append((axes.axhline(score.mean, color=colour, lw=1.3, ls=dashes), arm.label))
    entries += draw_levels(axes, finding.reference_means(), finding.question.sign)
    values = sorted({value for curve in curves.values() for value in curve})
    positive = [value for value in values if value > 0]
    if values[0] >= 0 and positive[-1] >= 10 * positive[0]:
        if values[0]:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.6)
            axes.set_xlim(-0.2 * positive[0], 1.3 * positive[-1])
    tick_at(axes, values[:: math.ceil(len(values) / 10)])
    finish(axes, [*entries, band_entry()], xlabel=key, ylabel=finding.axis_title)


def grids_of(finding: Finding) -> dict[str, dict[charts.Cell, Arm]]:
    """Each family's arms by the values of two keys. Empty unless two keys are varied."""
    if len(keys := factors_of(finding)) != 2 or not finding.comparisons:
        return {}
    grids = {
        name: {(arm.settings[keys[0]], arm.settings[keys[1]]): arm for arm in arms}
        for name, arms in families(finding, keys).items()
    }
    return {name: grid for name, grid in grids.items() if len(grid) > 2}


def in_order(values: Iterable[str]) -> list[str]:
    """Sort values: numbers in rising order, and then the others as the study gave them."""
    return sorted(distinct(values), key=lambda text: math.inf if (value := number(text)) is None else value)


def grid_axes(grid: Mapping[charts.Cell, Arm]) -> tuple[list[str], list[str]]:
    return in_order(row for row, _ in grid), in_order(column for _, column in grid)


def draw_grid(axes: Axes, finding: Finding, name: str) -> None:
    grid, keys, question = grids_of(finding)[name], factors_of(finding), finding.question
    # The baseline has no comparison.
    comparisons = {cell: finding.comparisons.get(arm.label) for cell, arm in grid.items()}
    means = {cell: one.difference.mean if one else 0.0 for cell, one in comparisons.items()}
    marked = [cell for cell, one in comparisons.items() if not one or one.no_worse]
    axes.set_title(name if marked else f"{name}: none is shown to be no worse")
    charts.draw_heat_map(
        axes,
        *grid_axes(grid),
        {cell: mean for cell, mean in means.items() if mean is not None},
        row_title=keys[0],
        column_title=keys[1],
        value_title=f"{finding.axis_title} minus {finding.baseline}",
        direction=question.direction,
        show=digits_for(finding).signed,
        centre=0,
        least_reach=2 * question.margin,
        marked=marked,
        mark_title=f"no worse (margin {question.margin:g})",
    )


def costed_arms(finding: Finding, cost: str) -> list[Arm]:
    arms = [] if finding.why_withheld(cost) else finding.arms
    return [arm for arm in arms if arm.cost(cost) is not None and arm.scores(finding.question.metric)]


def draw_front(axes: Axes, finding: Finding, cost: str) -> None:
    arms, keys, names = costed_arms(finding, cost), factors_of(finding), {}
    if len(arms) > MAX_FULL_NAMES and keys and len(swept := families(finding, keys)) == 1:
        ((name, family),) = swept.items()
        unrenamed = (arm for arm in family if arm.label == arm.name)
        names = {arm.label: " / ".join(arm.settings[key] for key in keys) for arm in unrenamed}
        axes.set_title(f"{name}, by {' / '.join(keys)}")
    dots = []
    for arm in arms:
        score, name = estimate(arm.scores(finding.question.metric)), names.get(arm.label, arm.label)
        point = arm.cost(cost) or 0, score.mean or 0, score.deviation or 0
        dots.append(charts.Dot(name, *point, arm.colour, arm.is_unverified(cost)))
    title = cost_of(cost).title + (" per sample" if cost in ("flops", "padded_flops") else "")
    charts.draw_pareto(
        axes,
        dots,
        cost_title=title,
        score_title=finding.axis_title,
        direction=finding.question.direction,
        show_cost=cost_of(cost).show,
        spread_title="± 1 s.d. over seeds",
    )
