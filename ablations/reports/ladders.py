"""A ladder's findings taken together: each arm's trend and compute multipliers, in words and in a figure."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ablations.reports.charts import cost_axis
from ablations.reports.figures import (
    MAX_BANDS,
    Entries,
    band_entry,
    draw_band,
    draw_levels,
    finish,
    mean_and_std,
)
from ablations.reports.findings import Comparison, Finding, distinct, grouped
from ablations.reports.formats import Table
from ablations.reports.tables import cost_text, not_counted, result_titles, rows_of
from ablations.reports.wording import Mark, cost_of, digits_for, headline, listing, method, percent
from ablations.studies.multipliers import Multiplier, compute_multiplier
from ablations.studies.statistics import DECIDED, MIN_SEEDS, NO_VERDICT, confidence
from ablations.studies.trends import Trend, judge_trend

UNITS = {"train_flops": "FLOPs", "train_seconds": "seconds"}
RELATIONS = {
    "better": "is better than",
    "worse": "is worse than",
    "equivalent": "is equivalent to",
    "inconclusive": "cannot be told from",
    **dict.fromkeys(NO_VERDICT, "has no verdict against"),
}
TRENDS = {
    "flips": ", so the verdict flips",
    "shrinks": ", and the gap shrinks",
    "grows": ", and the gap grows",
    "holds": ", so the verdict holds",
    "unclear": ", with no clear trend",
}


@dataclass(frozen=True)
class Ladder:
    rungs: list[Finding]  # cheapest first
    family: int  # how many trends the whole study has

    @property
    def top(self) -> Finding:
        return self.rungs[-1]

    @property
    def reached(self) -> Finding:
        """The highest rung that has any result."""
        return max(reversed(self.rungs), key=lambda rung: bool(rung.finished))

    @cached_property
    def climbs(self) -> dict[str, list[Comparison]]:
        """For each arm, its comparison on each rung."""
        labels = [label for label in self.top.comparisons if all(label in f.comparisons for f in self.rungs)]
        return {label: [finding.comparisons[label] for finding in self.rungs] for label in labels}

    @cached_property
    def trends(self) -> dict[str, Trend]:
        def advantages(one: Comparison) -> dict[int, float]:
            return {seed: one.question.sign * gap for seed, gap in one.by_seed(one.question.metric).items()}

        trends = {}
        for label, climb in self.climbs.items():
            verdicts = [one.verdict for one in climb]
            trends[label] = judge_trend(verdicts, advantages(climb[0]), advantages(climb[-1]), self.family)
        return trends

    @cached_property
    def multipliers(self) -> dict[tuple[str, str], list[Multiplier]]:
        """The compute multiplier on each rung, by label and cost."""
        return {
            (label, cost): [multiplier_of(one, climb, cost, self.top.why_withheld(cost)) for one in climb]
            for label, climb in self.climbs.items()
            for cost in UNITS
        }


def ladders_of(findings: list[Finding]) -> list[Ladder]:
    """The study's ladders: one for each value of `plan.by`."""
    ladders = grouped((one.question.by, one) for one in findings if one.question.rung).values()
    family = sum(len(rungs[-1].comparisons) for rungs in ladders)
    return [Ladder(rungs, family) for rungs in ladders]


def multiplier_of(comparison: Comparison, climb: list[Comparison], cost: str, untimed: str) -> Multiplier:
    question, arms = comparison.question, [*(one.baseline for one in climb), comparison.arm]
    seeds = list(comparison.by_seed(question.metric))
    if untimed:
        return Multiplier(reason=untimed)
    if gate := next((one.withheld for one in climb if one.withheld), None):
        return Multiplier(reason=f"a rung is {gate.verdict}")
    if not all(arm.is_complete(question.metric) and list(arm.runs) == seeds for arm in arms):
        return Multiplier(reason="some runs are unfinished or do not count")
    if len(seeds) < MIN_SEEDS:
        return Multiplier(reason="there are too few seeds")
    if any(arm.is_unverified(cost) for arm in arms):
        return Multiplier(reason=f"the {UNITS[cost]} are unverified")
    costs = np.array([[run.costs.get(cost, 0) for run in arm.runs.values()] for arm in arms])
    if not (costs > 0).all():
        return Multiplier(reason=f"some runs did not record their training {UNITS[cost]}")
    scores = question.sign * np.array([arm.scores(question.metric) for arm in arms])
    return compute_multiplier(costs, scores, comparison.family)


def times(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.{3 if value >= 1 else 2}g}"


def multiplier_text(multiplier: Multiplier) -> str:
    if multiplier.value is None:
        return "none"
    if multiplier.low is None or multiplier.high is None:
        return f"{multiplier.bound or 'about'} {times(multiplier.value)}"
    return f"{times(multiplier.value)} [{times(multiplier.low)}, {times(multiplier.high)}]"


def cost_clause(ladder: Ladder, label: str, mark: Mark) -> str:
    """The clause on an arm's multiplier, from the highest rung that has a number or else a decisive bound."""

    def telling(rung: int) -> tuple[bool, bool, bool, int]:
        one = found[rung]
        decisive = one.bound == ("over" if (one.value or 0) > 1 else "under")
        return one.value is not None, not one.bound, decisive, rung

    found = ladder.multipliers[label, "train_flops"]
    rung = max(range(len(found)), key=telling)
    if found[rung].value is None:
        return f"there is no multiplier in FLOPs, since {found[rung].reason}"
    return (
        f"to match {mark(label)} on {ladder.rungs[rung].question.rung}, {mark(ladder.top.baseline)} needs "
        f"{multiplier_text(found[rung])} times the FLOPs"
    )


def ladder_sentences(ladder: Ladder, mark: Mark = str) -> list[str]:
    """A sentence for each arm: its verdicts, their trend and its multiplier."""
    faulty = [rung for rung in ladder.rungs if rung.plan_error]
    if faulty or not ladder.climbs or not ladder.reached.finished:
        return [headline(faulty[0] if faulty else ladder.top, mark)]
    lead, sentences = ladder.top.ladder_heading and f"{ladder.top.ladder_heading}: ", []
    for label, climb in ladder.climbs.items():
        rungs = grouped((RELATIONS[one.verdict], one.question.rung) for one in climb)
        every = "every rung" if climb[0].verdict in DECIDED else "any rung"
        claims = [
            f"{relation} {'it' if index else mark(ladder.top.baseline)} "
            f"on {listing(names, 6) if len(rungs) > 1 else every}"
            for index, (relation, names) in enumerate(rungs.items())
        ]
        late = [one.question.rung for one in climb if one.prespecified is False]
        where = f" on {listing(late, 6)}" if len(late) < len(climb) else ""
        trend = TRENDS[ladder.trends[label].name] + (f" (not prespecified{where})" if late else "")
        sentences.append(
            f"{lead}{mark(label)} {' but '.join(filter(None, [', '.join(claims[:-1]), claims[-1]]))}"
            f"{trend}; {cost_clause(ladder, label, mark)}."
        )
    return sentences


def tabulate_rungs(ladder: Ladder) -> Table:
    """A ladder's table, in which each arm's rungs stand together."""
    top, rows = ladder.top, defaultdict(list)
    straight = "With two rungs the baseline's curve is a straight line, which can bias a multiplier."
    notes = [straight] if len(ladder.rungs) == 2 and ladder.climbs else []
    for rung, finding in enumerate(ladder.rungs):
        digits = digits_for(finding)
        for row in rows_of(finding):
            cells = [finding.question.rung or "", *row.cells(digits), cost_text(row.arm, "train_flops")]
            for cost in UNITS:
                found = row.arm and row.name in ladder.climbs and ladder.multipliers[row.name, cost][rung]
                cells.append(multiplier_text(found) if found else "")
                if found and found.reason:
                    lacks = "has no interval" if found.value else "is lacking"
                    notes.append(f"A multiplier {lacks} where {found.reason}.")
            rows[row.key].append(cells)
    lines = []
    for (is_reference, name), rungs in sorted(rows.items(), key=lambda item: item[0][0]):
        if is_reference and all(cells[1:] == rungs[0][1:] for cells in rungs):
            rungs = [["", *rungs[0][1:]]]
        lines += [["" if index else name, *cells] for index, cells in enumerate(rungs)]
    caption = (
        f"{top.ladder_heading and f'{top.ladder_heading}. '}{method(top)} A multiplier is the training cost "
        f"at which {top.baseline} reaches the arm's score, over the arm's own, with a 95% interval: above 1, "
        "the arm is the cheaper way there. Training FLOPs count the forward passes of all steps."
    )
    costs = ["Training FLOPs", *(f"Multiplier, {unit}" for unit in UNITS.values())]
    absences = [f"{rung.question.rung}, {one}" for rung in ladder.rungs for one in not_counted(rung)]
    return Table(["Arm", "Rung", *result_titles(top), *costs], lines, caption, absences, distinct(notes))


def tabulate_trends(ladder: Ladder) -> Table:
    top, digits = ladder.top, digits_for(ladder.top)
    return Table(
        ["Arm", "Trend", f"Change in advantage [{percent(confidence(ladder.family))} CI]"],
        [[label, trend.name, digits.difference(trend.change)] for label, trend in ladder.trends.items()],
        f"{top.ladder_heading and f'{top.ladder_heading}. '}Each arm's advantage over {top.baseline} on "
        f"{top.question.rung}, minus that on {ladder.rungs[0].question.rung}, paired by seed. "
        "The t intervals are Bonferroni-corrected over the trends.",
    )


def ladder_tables(ladder: Ladder) -> list[Table]:
    return [tabulate_rungs(ladder), *([tabulate_trends(ladder)] if ladder.climbs else [])]


def trend_entries(ladder: Ladder) -> list[dict[str, Any]]:
    return [
        {
            "group": ladder.top.question.by,
            "arm": ladder.climbs[label][0].arm.name,
            "baseline": ladder.climbs[label][0].baseline.name,
            "trend": trend.name,
            **{key: getattr(trend.change, key) for key in ("mean", "low", "high")},
        }
        for label, trend in ladder.trends.items()
    ]


def multiplier_entries(ladder: Ladder) -> list[dict[str, Any]]:
    return [
        {
            "group": ladder.top.question.by,
            "rung": ladder.rungs[rung].question.rung,
            "arm": ladder.climbs[label][rung].arm.name,
            "cost": "flops" if cost == "train_flops" else cost,
            **asdict(found),
            "unsteady": bool(ladder.top.why_withheld(cost)),
        }
        for (label, cost), by_rung in ladder.multipliers.items()
        for rung, found in enumerate(by_rung)
    ]


def scores_by_cost(ladder: Ladder, cost: str) -> dict[str, list[tuple[float, float]]]:
    """For each arm, each of its scores with the cost of its rung."""
    return grouped(
        (arm.label, (spent, score))
        for finding in ladder.rungs
        for arm in finding.arms
        if not finding.why_withheld(cost) and (spent := arm.cost(cost))
        for score in arm.scores(finding.question.metric)
    )


def draw_ladder(axes: Axes, ladder: Ladder, cost: str) -> None:
    top, lines = ladder.top, scores_by_cost(ladder, cost)
    arms = grouped((arm.label, arm) for finding in ladder.rungs for arm in finding.arms)
    banded, entries = len(lines) <= MAX_BANDS, Entries()
    for label, points in lines.items():
        line = draw_band(axes, mean_and_std(points), arms[label][0].colour, banded)
        if unverified := any(arm.is_unverified(cost) for arm in arms[label]):
            line.set_markerfacecolor("white")
        entries.append((line, f"{label} (unverified)" if unverified else label))
    entries += draw_levels(axes, ladder.reached.reference_means(), top.question.sign)
    entries += [band_entry()] * banded
    cost_axis(axes, [spent for points in lines.values() for spent, _ in points], cost_of(cost).show, log=True)
    finish(axes, entries, title=top.ladder_heading, xlabel=cost_of(cost).title, ylabel=top.axis_title)
