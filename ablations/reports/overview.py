"""A study of several groups in one picture: a panel for each, or a line where they are numbers."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from ablations.reports.figures import INK, Entries, band_entry, finish, tick_at, wrap
from ablations.reports.findings import Arm, Finding, distinct
from ablations.reports.wording import COSTS, digits_for, if_late
from ablations.store.study import Study

MAX_PANELS, MAX_ARMS = 4, 12
VERDICT_COLOURS = {"better": "#0b5d3b", "worse": "#97250c", "equivalent": "#0d4a7c"}


def arm_labels(findings: list[Finding]) -> list[str]:
    return distinct(arm.label for finding in findings for arm in finding.arms)


def fits(findings: list[Finding]) -> bool:
    scored = any(arm.scores(finding.question.metric) for finding in findings for arm in finding.arms)
    return scored and 1 < len(findings) <= MAX_PANELS and len(arm_labels(findings)) <= MAX_ARMS


def draw_panels(panels: Sequence[Axes], findings: list[Finding]) -> None:
    labels = arm_labels(findings)
    for axes, finding in zip(panels, findings, strict=True):
        draw_panel(axes, finding, labels)
        axes.set_yticks(range(len(labels)), [wrap(label) if axes is panels[0] else "" for label in labels])


def draw_panel(axes: Axes, finding: Finding, labels: list[str]) -> None:
    metric, digits = finding.question.metric, digits_for(finding)
    for arm in finding.arms:
        if not (scores := arm.scores(metric)):
            continue
        row, comparison = labels.index(arm.label), finding.comparisons.get(arm.label)
        verdict = comparison.verdict if comparison else "baseline"
        axes.barh(row, np.mean(scores), 0.66, color=arm.colour, alpha=0.85)
        axes.plot(scores, row + np.linspace(-0.2, 0.2, len(scores)), "o", ms=3, mfc="white", mec=INK, mew=0.5)
        axes.annotate(
            f"{digits.plain(float(np.mean(scores)))}\n{verdict}",
            (1.02, row),
            xycoords=axes.get_yaxis_transform(),
            va="center",
            fontsize=8,
            color=VERDICT_COLOURS.get(verdict, INK),
            weight="bold" if verdict in VERDICT_COLOURS else "normal",
        )
    for name, level in list(finding.reference_means().items())[:1]:
        axes.axvline(level, color=INK, lw=0.8, ls=(0, (2, 2)))
        axes.annotate(name, (level, -0.62), (3, 0), textcoords="offset points", va="center", fontsize=8)
    meaning = finding.glossary.groups.get(finding.heading)
    axes.set_title("\n".join(filter(None, [wrap(finding.heading, 28), meaning and f"({meaning})"])))
    axes.set(xlabel=wrap(finding.axis_title + if_late(finding), 30), ylim=(len(labels) - 0.45, -0.85))
    axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    axes.tick_params(axis="y", length=0, labelsize=10)


def numeric_axis(study: Study, findings: list[Finding]) -> tuple[str, list[float]] | None:
    """The one key that the groups differ in, and its values, if they are positive numbers."""
    values = [study.groups.get(question.group, {}) for question in study.plan.questions]
    keys = [key for key in values[0] if len({one.get(key) for one in values}) > 1] if values else []
    if len(keys) != 1 or len(findings) < 3 or len({finding.question.metric for finding in findings}) > 1:
        return None
    try:
        xs = [float(one[keys[0]]) for one in values]
    except ValueError:
        return None
    return (keys[0], xs) if all(0 < x < np.inf for x in xs) else None


def draw_trend(axes: Axes, findings: list[Finding], key: str, xs: list[float], cost: str | None) -> None:
    """The score, or else that cost, against the key."""
    metric = findings[0].question.metric

    def values(arm: Arm) -> list[float]:
        runs = arm.finished.values()
        return [run.costs[cost] for run in runs if run.costs.get(cost)] if cost else arm.scores(metric)

    entries: Entries = []
    for label in arm_labels(findings):
        arms = {x: arm for x, one in zip(xs, findings, strict=True) for arm in one.arms if arm.label == label}
        if held := {x: seeds for x in sorted(arms) if (seeds := values(arms[x]))}:
            colour, centre = next(iter(arms.values())).colour, np.median if cost else np.mean
            low, middle, high = (list(map(pick, held.values())) for pick in (np.min, centre, np.max))
            axes.fill_between(list(held), low, high, color=colour, alpha=0.15, lw=0)
            (line,) = axes.plot(list(held), middle, "o-", color=colour, lw=1.5, ms=4)
            unverified = cost and any(arm.is_unverified(cost) for arm in arms.values())
            entries.append((line, f"{label} (unverified)" if unverified else label))
    axes.set_xscale("log")
    if cost:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: COSTS[cost].show(value)))
    tick_at(axes, xs)
    title = COSTS[cost].title if cost else findings[0].axis_title
    finish(axes, [*entries, band_entry("range of seeds")], xlabel=key, ylabel=title)
