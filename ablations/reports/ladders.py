"""A ladder's findings taken together: each arm's trend and compute multipliers."""

from collections import defaultdict

import numpy as np

from ablations.console import listing
from ablations.grouping import distinct, grouped
from ablations.reports.findings import Comparison, Finding
from ablations.reports.formats import Table
from ablations.reports.tables import lines_of, not_counted
from ablations.reports.verdicts import headline, method
from ablations.reports.wording import headed, named, percent
from ablations.studies.multipliers import Multiplier, compute_multiplier
from ablations.studies.statistics import MIN_SEEDS, confidence, judge_trend

UNITS = {"train_flops": "FLOPs", "train_seconds": "seconds"}
TRENDS = {
    "flips": "The verdict flips.",
    "shrinks": "The gap shrinks.",
    "grows": "The gap grows.",
    "holds": "The verdict holds.",
    "unclear": "There is no clear trend.",
}


class Climb:
    """One arm up a ladder, from its comparison on each rung. The whole study has `family` such trends."""

    def __init__(self, rungs: list[Comparison], family: int) -> None:
        self.rungs, self.arm, self.baseline = rungs, rungs[0].arm, rungs[0].baseline
        gains = [{seed: one.finding.sign * d for seed, d in one.differences.items()} for one in rungs]
        self.trend, self.change = judge_trend([one.verdict for one in rungs], gains[0], gains[-1], family)
        self.multipliers = {cost: [self.multiplier(one, cost) for one in rungs] for cost in UNITS}

    def multiplier(self, rung: Comparison, cost: str) -> Multiplier:
        finding, seeds = rung.finding, list(rung.differences)
        arms = [*(one.baseline for one in self.rungs), rung.arm]
        if cause := finding.why_withheld(cost):
            return Multiplier(reason=cause)
        if withheld := [one.verdict for one in self.rungs if one.cause]:
            return Multiplier(reason=f"a rung is {withheld[0]}")
        if not all(arm.is_complete(finding.metric) and list(arm.runs) == seeds for arm in arms):
            return Multiplier(reason="some runs are unfinished or do not count")
        if len(seeds) < MIN_SEEDS:
            return Multiplier(reason="there are too few seeds")
        if any(arm.doubt(cost) for arm in arms):
            return Multiplier(reason=f"the {UNITS[cost]} are unverified")
        costs = np.array([[run.costs.get(cost, 0) for run in arm.runs.values()] for arm in arms])
        if not (costs > 0).all():
            return Multiplier(reason=f"some runs did not record their training {UNITS[cost]}")
        scores = finding.sign * np.array([arm.scores(finding.metric) for arm in arms])
        return compute_multiplier(costs, scores, finding.family)

    def summary(self) -> str:
        """Its verdicts, their trend, and the multiplier of the highest rung with a number or a firm bound."""

        def firmness(rung: str) -> tuple[bool, bool, bool]:
            value, bound = in_flops[rung].value, in_flops[rung].bound
            return value is not None, not bound, bound == ("over" if (value or 0) > 1 else "under")

        arm, baseline = named(self.arm.label), named(self.baseline.label)
        rungs = {one.finding.question.rung or "": one for one in self.rungs}
        by_verdict = grouped((one.verdict, name) for name, one in rungs.items())
        verdicts = "; ".join(f"{verdict} on {listing(names, 6)}" for verdict, names in by_verdict.items())
        if late := [name for name, one in rungs.items() if one.arm.prespecified is False]:
            verdicts += f" (not prespecified on {listing(late, 6)})"
        in_flops = dict(zip(rungs, self.multipliers["train_flops"], strict=True))
        found = in_flops[rung := max(reversed(rungs), key=firmness)]
        cost = f"To match {arm} on {rung}, {baseline} needs {multiplier_text(found)} times the FLOPs."
        if found.value is None:
            cost = f"There is no multiplier in FLOPs, since {found.reason}."
        return f"{arm} against {baseline}: {verdicts}. {TRENDS[self.trend]} {cost}"


class Ladder:
    """The findings of one value of `plan.by`, the cheapest rung first."""

    def __init__(self, rungs: list[Finding], family: int) -> None:
        self.rungs, self.family, self.top, self.heading = rungs, family, rungs[-1], rungs[-1].ladder_heading
        self.reached = max(reversed(rungs), key=lambda rung: bool(rung.finished))  # the highest with a result
        labels = [label for label in self.top.comparisons if all(label in one.comparisons for one in rungs)]
        self.climbs = {label: Climb([one.comparisons[label] for one in rungs], family) for label in labels}
        self.tables = [self.table_of_rungs(), *([self.table_of_trends()] if self.climbs else [])]

    def openings(self) -> list[str]:
        faulty = [rung for rung in self.rungs if rung.plan_error]
        if faulty or not self.climbs or not self.reached.finished:
            return [headline(faulty[0] if faulty else self.top)]
        return [headed(self.heading, climb.summary()) for climb in self.climbs.values()]

    def table_of_rungs(self) -> Table:
        """The table of results, in which each arm's rungs stand together."""
        straight = "With two rungs the baseline's curve is a straight line, which can bias a multiplier."
        by_row, notes = defaultdict(list), [straight] if len(self.rungs) == 2 and self.climbs else []
        for index, rung in enumerate(self.rungs):
            (_, *titles), *lines = lines_of(rung, ["train_flops"])
            for row, (_, *cells) in zip(rung.rows, lines, strict=True):
                climb = self.climbs.get(row.name) if row.arm else None
                found = [climb.multipliers[cost][index] for cost in UNITS] if climb else []
                texts = map(multiplier_text, found) if found else [""] * len(UNITS)
                by_row[row.key].append([rung.question.rung or "", *cells, *texts])
                for one in (one for one in found if one.reason):
                    lacks = "has no interval" if one.value else "is lacking"
                    notes.append(f"A multiplier {lacks} where {one.reason}.")
        rows = []
        for (is_reference, name), rungs in sorted(by_row.items(), key=lambda item: item[0][0]):
            if is_reference and all(cells[1:] == rungs[0][1:] for cells in rungs):
                rungs = [["", *rungs[0][1:]]]
            rows += [["" if index else name, *cells] for index, cells in enumerate(rungs)]
        caption = (
            f"{method(self.top)} A multiplier is the training cost at which {self.top.baseline} reaches the "
            "arm's score, over the arm's own, with a 95% interval: above 1, the arm is the cheaper way "
            "there. Training FLOPs count the forward passes of all steps."
        )
        header = ["Arm", "Rung", *titles, *(f"Multiplier, {unit}" for unit in UNITS.values())]
        absences = [f"{rung.question.rung}, {one}" for rung in self.rungs for one in not_counted(rung)]
        return Table(header, rows, headed(self.heading, caption, ". "), absences, distinct(notes))

    def table_of_trends(self) -> Table:
        top, digits = self.top, self.top.digits()
        header = ["Arm", "Trend", f"Change in advantage [{percent(confidence(self.family))} CI]"]
        rows = [[label, one.trend, digits.difference(one.change)] for label, one in self.climbs.items()]
        caption = (
            f"Each arm's advantage over {top.baseline} on {top.question.rung}, minus that on "
            f"{self.rungs[0].question.rung}, paired by seed. "
            "The t intervals are Bonferroni-corrected over the trends."
        )
        return Table(header, rows, headed(self.heading, caption, ". "))


def ladders_of(findings: list[Finding]) -> list[Ladder]:
    ladders = grouped((one.question.by, one) for one in findings if one.question.rung).values()
    family = sum(len(rungs[-1].comparisons) for rungs in ladders)
    return [Ladder(rungs, family) for rungs in ladders]


def multiplier_text(multiplier: Multiplier) -> str:
    def times(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:#.{3 if value >= 1 else 2}g}"

    if multiplier.value is None:
        return "none"
    if multiplier.low is None or multiplier.high is None:
        return f"{multiplier.bound or 'about'} {times(multiplier.value)}"
    return f"{times(multiplier.value)} [{times(multiplier.low)}, {times(multiplier.high)}]"
