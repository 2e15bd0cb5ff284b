"""The table of results: a row for each arm and each simple reference."""

from dataclasses import dataclass
from typing import Any

from ablations.reports.findings import Arm, Comparison, Finding, grouped
from ablations.reports.formats import Table, to_sheet
from ablations.reports.wording import (
    COSTS,
    TRAINING_COSTS,
    Digits,
    cost_of,
    digits_for,
    interval_level,
    method,
    name_seeds,
)
from ablations.studies.statistics import Estimate, estimate

COLUMNS = ["group", "arm", "metric", "seeds", "mean", "sd", "pairs", "difference", "low", "high", "verdict"]


@dataclass(frozen=True)
class Row:
    """The results of an arm, or of a simple reference method."""

    name: str
    scores: list[float]
    role: str = "reference"  # or else "baseline", or a verdict
    arm: Arm | None = None
    comparison: Comparison | None = None

    @property
    def key(self) -> tuple[bool, str]:
        """Its identity across groups, since an arm may have a reference's name."""
        return self.arm is None, self.name

    @property
    def difference(self) -> Estimate:
        return self.comparison.difference if self.comparison else Estimate(0)

    def score_text(self, digits: Digits) -> str:
        is_constant = self.arm is None and len(set(self.scores)) == 1
        return digits.plain(self.scores[0]) if is_constant else digits.spread(estimate(self.scores))

    def cells(self, digits: Digits) -> list[str]:
        """The texts under `result_titles`."""
        seeds = f"{len(self.scores)}/{len(self.arm.runs)}" if self.arm else ""
        return [seeds, self.score_text(digits), digits.difference(self.difference), self.role]


def rows_of(finding: Finding) -> list[Row]:
    """The arms' rows, and then the references'."""
    metric, rows = finding.question.metric, []
    for arm in finding.arms:
        comparison = finding.comparisons.get(arm.label)
        role = comparison.verdict if comparison else "baseline" if arm.label == finding.baseline else ""
        rows.append(Row(arm.label, arm.scores(metric), role, arm, comparison))
    return rows + [Row(name, scores) for name, scores in finding.references(metric).items()]


def result_titles(finding: Finding) -> list[str]:
    return ["Seeds", finding.measure_title, f"Difference [{interval_level(finding)} CI]", "Verdict"]


def absences(arm: Arm, finding: Finding) -> list[str]:
    metric, causes = finding.question.metric, []
    for seed, run in arm.runs.items():
        if not run.finished:
            causes.append((f"{run.status} ({run.cause})" if run.cause else run.status, seed))
        elif metric not in run.metrics and metric in finding.metrics:
            causes.append((f"finished without a finite {metric}", seed))
    return [f"{name_seeds(seeds)}: {cause}" for cause, seeds in grouped(causes).items()]


def not_counted(finding: Finding) -> list[str]:
    return [f"{arm.label}, {absence}" for arm in finding.arms for absence in absences(arm, finding)]


def cost_text(arm: Arm | None, name: str) -> str:
    if arm is None or (cost := arm.cost(name)) is None:
        return ""
    return cost_of(name).show(cost) + (f" ({arm.cost_mark(name)})" if arm.is_unverified(name) else "")


def tabulate(finding: Finding) -> Table:
    digits = digits_for(finding)
    costs = [name for name in COSTS if any(name in run.costs for run in finding.finished)]
    header = ["Arm", *result_titles(finding), *(COSTS[name].title for name in costs)]
    rows = [
        [row.name, *row.cells(digits), *(cost_text(row.arm, name) for name in costs)]
        for row in rows_of(finding)
    ]
    caption = f"{finding.heading}. {method(finding)}" if finding.heading else method(finding)
    if costs:
        caption += " Costs are medians over seeds; FLOPs count one sample's forward pass."
    return Table(header, rows, caption, not_counted(finding))


def to_csv(findings: list[Finding]) -> str:
    """All findings in one sheet, with numbers unrounded."""
    costs = [*COSTS, *TRAINING_COSTS]
    sheet: list[list[Any]] = [[*COLUMNS, *costs, "not_counted", "prespecified"]]
    for finding in findings:
        for row in rows_of(finding):
            question, score, change = finding.question, estimate(row.scores), row.difference
            line = [question.group, row.name, question.metric, score.n, score.mean, score.deviation]
            line += [change.n if row.comparison else None, change.mean, change.low, change.high, row.role]
            if arm := row.arm:
                marks = (f"{name}: {arm.cost_mark(name)}" for name in arm.unverified_costs)
                lacking = "; ".join([*absences(arm, finding), *marks])
                line += [*map(arm.cost, costs), lacking, arm.prespecified if row.comparison else None]
            sheet.append(line)
    return to_sheet(sheet)
