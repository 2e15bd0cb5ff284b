"""The tables of results and of tuning. The terminal, the page and the files all show these."""

from typing import Any

from ablations.console import listing
from ablations.grouping import distinct, grouped
from ablations.reports.findings import Arm, Finding, Row
from ablations.reports.formats import Table
from ablations.reports.verdicts import method
from ablations.reports.wording import COSTS, TRAINING_COSTS, cost_of, headed, name_seeds, time_text

RESULTS = ("seeds", "score", "difference", "verdict")  # after an arm's name; the costs follow the verdict


def column(finding: Finding, name: str) -> list[str]:
    """A column's title, and then its text for each row. A name that is not one of `RESULTS` is a cost."""
    rows, digits = finding.rows, finding.digits()

    def score(row: Row) -> str:
        if row.arm is None and len(set(row.scores)) == 1:
            return digits.plain(row.scores[0])
        return headed(digits.plain(row.score.mean), digits.plain(row.score.deviation), " ± ")

    match name:
        case "seeds":
            return ["Seeds", *(f"{row.score.n}/{len(row.arm.runs)}" if row.arm else "" for row in rows)]
        case "score":
            return [finding.glossary.measure_title(finding.metric), *map(score, rows)]
        case "difference":
            return [f"Difference [{finding.level} CI]", *(digits.difference(row.difference) for row in rows)]
        case "verdict":
            return ["Verdict", *(row.verdict for row in rows)]
    return [cost_of(name).title, *(cost_text(row.arm, name) for row in rows)]


def lines_of(finding: Finding, costs: list[str]) -> list[list[str]]:
    """The header, and then each row: its name, its results and these costs."""
    names = ["Arm", *(row.name for row in finding.rows)]
    return list(map(list, zip(names, *(column(finding, one) for one in [*RESULTS, *costs]), strict=True)))


def cost_text(arm: Arm | None, name: str) -> str:
    if arm is None or (cost := arm.cost(name)) is None:
        return ""
    return cost_of(name).show(cost) + (f" ({doubt})" if (doubt := arm.doubt(name)) else "")


def absences(arm: Arm, finding: Finding) -> list[str]:
    causes = []
    for seed, run in arm.runs.items():
        if not run.finished:
            causes.append((f"{run.status} ({run.cause})" if run.cause else run.status, seed))
        elif finding.metric not in run.metrics and finding.metric in finding.metrics:
            causes.append((f"finished without a finite {finding.metric}", seed))
    return [f"{name_seeds(seeds)}: {cause}" for cause, seeds in grouped(causes).items()]


def not_counted(finding: Finding) -> list[str]:
    return [f"{arm.label}, {absence}" for arm in finding.arms for absence in absences(arm, finding)]


def tabulate(finding: Finding) -> Table:
    costs = [name for name in COSTS if name in finding.costs]
    header, *rows = lines_of(finding, costs)
    caption = headed(finding.heading, method(finding), ". ")
    if costs:
        caption += " Costs are medians over seeds; FLOPs count one sample's forward pass."
    return Table(header, rows, caption, not_counted(finding))


def numbers_of(finding: Finding, row: Row) -> dict[str, Any]:
    """A row of `table.csv`, which is not rounded."""
    arm = row.arm
    doubts = [f"{name}: {arm.doubt(name)}" for name in arm.unverified_costs] if arm else []
    return {
        "group": finding.question.group,
        "arm": row.name,
        "metric": finding.metric,
        "seeds": row.score.n,
        "mean": row.score.mean,
        "sd": row.score.deviation,
        "pairs": row.comparison and row.difference.n,
        "difference": row.difference.mean,
        "low": row.difference.low,
        "high": row.difference.high,
        "verdict": row.verdict,
        **{cost: arm and arm.cost(cost) for cost in COSTS | TRAINING_COSTS},
        "not_counted": arm and "; ".join(absences(arm, finding) + doubts),
        "prespecified": row.comparison and row.comparison.arm.prespecified,
    }


def tabulate_tuning(findings: list[Finding]) -> Table | None:
    """A row for each search. A column that would be empty is left out."""
    rows, metrics = [], []
    for finding in findings:
        for index, (label, tuning) in enumerate(finding.tunings.items()):
            search, values = tuning.search, [trial.value for trial in tuning.trials]
            chosen = "not yet" if tuning.is_open else "none"
            if search.chosen is not None:
                chosen = f"{search.chosen:.3g}{' (edge)' * search.at_edge}"
            metrics.append(finding.glossary.metric_title(search.metric))
            row = {
                "Group": "" if index else finding.question.by,
                "Rung": "" if index else finding.question.rung or "",
                "Arm": label,
                tuning.key: chosen,
                "Trials": str(len(values) or ""),
                "Range": f"{min(values):.3g} to {max(values):.3g}" if values else "",
                "Diverged": str(len(values) - len(tuning.scores) or ""),
                "Steps": f"{tuning.steps:,}" if tuning.steps else "",
                "Time": time_text(tuning.seconds) if tuning.steps else "",
            }
            rows.append(row)
    header = [title for title in rows[0] if any(row[title] for row in rows)] if rows else []
    caption = f"Each arm's search, by {listing(distinct(metrics))}, on seeds that the verdict does not use."
    caption += " Steps and time are those of the runs that finished."
    return Table(header, [[row[title] for title in header] for row in rows], caption) if rows else None
