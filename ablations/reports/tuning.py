"""How each arm was tuned: what `plan.tune` tried and chose, as a table and a plot."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator

from ablations.reports.figures import INK, Entries, draw_levels, finish, wrap
from ablations.reports.findings import Arm, Finding, distinct
from ablations.reports.formats import Table
from ablations.reports.reading import Tuning
from ablations.reports.wording import listing, time_text
from ablations.store.study import Search


def tunings_of(findings: list[Finding]) -> list[tuple[Finding, Arm, Tuning]]:
    return [(finding, arm, arm.tuning) for finding in findings for arm in finding.arms if arm.tuning]


def tuning_entries(findings: list[Finding]) -> list[dict[str, Any]]:
    return [
        {
            "group": finding.question.by,
            "rung": finding.question.rung,
            "arm": arm.name,
            "key": tuning.key,
            "tried": [trial.value for trial in tuning.trials],
            "scores": [trial.score for trial in tuning.trials],
            "chosen": tuning.search.chosen,
            "at_edge": tuning.search.at_edge,
            "steps": tuning.steps,
            "seconds": tuning.seconds,
        }
        for finding, arm, tuning in tunings_of(findings)
    ]


def chosen_text(search: Search) -> str:
    if search.chosen is None:
        return "not yet" if any(trial.status == "pending" for trial in search.trials) else "none"
    return f"{search.chosen:.3g}{' (edge)' * search.at_edge}"


def tuning_tables(findings: list[Finding]) -> list[Table]:
    """The table of all searches in a list, which is empty if nothing was searched."""
    if not (tunings := tunings_of(findings)):
        return []
    rows = [["Group", "Rung", "Arm", tunings[0][2].key, "Trials", "Range", "Diverged", "Steps", "Time"]]
    for finding, arm, tuning in tunings:
        search, values, question = tuning.search, [trial.value for trial in tuning.trials], finding.question
        is_first = arm is next(one for one in finding.arms if one.tuning)
        rows.append(
            [
                *([question.by, question.rung or ""] if is_first else ["", ""]),
                arm.label,
                chosen_text(search),
                str(len(values) or ""),
                f"{min(values):.3g} to {max(values):.3g}" if values else "",
                str(len(values) - len(tuning.scores) or ""),
                f"{tuning.steps:,}" if tuning.steps else "",
                time_text(tuning.seconds) if tuning.steps else "",
            ]
        )
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    header, *rows = map(list, zip(*filled, strict=True))
    metrics = listing(distinct(f.glossary.metric_title(tuning.search.metric) for f, _, tuning in tunings))
    caption = f"Each arm's search, by {metrics}, on seeds that the verdict does not use."
    return [Table(header, rows, f"{caption} Steps and time are those of the runs that finished.")]


def worst_on_axis(tunings: list[Tuning], sign: int) -> float:
    """The worst score times `sign` that a plot shows, since one wild trial would flatten all the others."""
    signed = [[sign * score for score in one.scores.values()] for one in tunings if one.scores]
    if not signed:
        return -math.inf
    low, high = np.quantile(np.concatenate(signed), [0.25, 0.75])
    return min(low - 3 * (high - low), *map(max, signed))  # Tukey's outer fence, or any arm's best


def draw_search(axes: Axes, finding: Finding) -> None:
    entries: Entries = []
    tunings = tunings_of([finding])
    fullest = max((one for *_, one in tunings), key=lambda one: len(one.pilots))
    sign = 1 if fullest.search.direction == "max" else -1
    worst = worst_on_axis([one for *_, one in tunings], sign)
    marks = {"chosen": "*"}
    on_edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False, "zorder": 3}
    for index, (_, arm, tuning) in enumerate(tunings):
        scores, chosen = tuning.scores, tuning.search.chosen
        shown = {value: score for value, score in scores.items() if sign * score >= worst}
        line = Line2D(list(scores), list(scores.values()), color=arm.colour, marker="o", lw=1.3, ms=3.5)
        axes.add_artist(line)  # which leaves the axis as it is
        axes.update_datalim(list(shown.items()))
        entries.append((line, arm.label))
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
    entries += draw_levels(axes, fullest.references, sign)
    entries += [(Line2D([], [], ls="", marker=marker, color=INK), name) for name, marker in marks.items()]
    axes.set(xscale="log", title=wrap(finding.heading, 44), xlabel=fullest.key)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.minorticks_off()
    finish(axes, entries, ylabel=finding.glossary.axis_title(fullest.search.metric))
