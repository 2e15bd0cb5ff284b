"""The table of results, and its forms for Markdown, LaTeX and spreadsheets."""

import csv
import io
import re
from dataclasses import dataclass

from ablations.reports.findings import Arm, Finding
from ablations.reports.wording import (
    COSTS,
    MINUS,
    digits_for,
    interval_level,
    method,
    name_seeds,
)
from ablations.studies.statistics import Estimate, estimate

LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # Braces keep a row's first character from being read as an argument of the \\ before it.
        **{character: f"{{{character}}}" for character in "[]*-`"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        MINUS: "$-$",
    }
)
TEXT_COLUMNS = ("Arm", "Verdict")


@dataclass(frozen=True)
class Table:
    """One finding as text. The arms' rows come first, then those of the simple reference methods."""

    header: list[str]
    rows: list[list[str]]
    caption: str
    absences: list[str]  # the runs that the rows lack, with their causes


def absences(arm: Arm, finding: Finding) -> list[str]:
    metric = finding.question.metric
    seeds: dict[str, list[int]] = {}
    for seed, run in arm.runs.items():
        if not run.finished:
            seeds.setdefault(f"{run.status} ({run.cause})" if run.cause else run.status, []).append(seed)
        elif metric not in run.metrics and metric in finding.metrics:
            seeds.setdefault(f"finished without a finite {metric}", []).append(seed)
    return [f"{name_seeds(affected)}: {reason}" for reason, affected in seeds.items()]


def role(arm: Arm, finding: Finding) -> str:
    if arm.label in finding.comparisons:
        return finding.comparisons[arm.label].verdict
    return "baseline" if arm.label == finding.baseline else ""


def difference_of(arm: Arm, finding: Finding) -> Estimate:
    return finding.comparisons[arm.label].difference if arm.label in finding.comparisons else Estimate(0)


def cost_text(arm: Arm, name: str) -> str:
    if (cost := arm.cost(name)) is None:
        return ""
    return COSTS[name].show(cost) + (f" ({arm.cost_mark(name)})" if name in arm.unverified_costs else "")


def tabulate(finding: Finding) -> Table:
    metric, digits = finding.question.metric, digits_for(finding)
    costs = [name for name in COSTS if any(name in run.costs for run in finding.finished)]
    header = ["Arm", "Seeds", finding.measure_title, f"Difference [{interval_level(finding)} CI]", "Verdict"]
    rows = []
    for arm in finding.arms:
        score = estimate(arm.scores(metric))
        row = [arm.label, f"{score.n}/{len(arm.runs)}", digits.spread(score)]
        row += [digits.difference(difference_of(arm, finding)), role(arm, finding)]
        rows.append(row + [cost_text(arm, name) for name in costs])
    for name, scores in finding.references(metric).items():
        shown = digits.spread(estimate(scores)) if len(set(scores)) > 1 else digits.plain(scores[0])
        rows.append([name, "", shown, "", "reference", *[""] * len(costs)])
    lacking = [f"{arm.label}, {absence}" for arm in finding.arms for absence in absences(arm, finding)]
    return Table(header + [COSTS[name].title for name in costs], rows, method(finding), lacking)


def to_markdown(tables: list[Table], cautions: list[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$~&#@]|^[-+](?![\d.])", r"\\\g<0>", text)

    def line(row: list[str]) -> str:
        return f"| {' | '.join(map(escape, row))} |"

    blocks = []
    for table in tables:
        rule = "|" + "".join(":--|" if name in TEXT_COLUMNS else "--:|" for name in table.header)
        blocks.append("\n".join([line(table.header), rule, *map(line, table.rows)]))
        blocks.append(f"**Table.** {escape(table.caption)}")
        blocks.append("\n".join(f"- Not counted: {escape(absence)}" for absence in table.absences))
    blocks += [f"**Caution.** {escape(caution)}" for caution in cautions]
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_latex(tables: list[Table], cautions: list[str]) -> str:
    def line(row: list[str]) -> str:
        return "    " + " & ".join(text.translate(LATEX) for text in row) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}.", *(f"% Caution: {caution}" for caution in cautions)]
    for table in tables:
        columns = "".join("l" if name in TEXT_COLUMNS else "r" for name in table.header)
        caption = " ".join([table.caption, *(f"Not counted: {absence}." for absence in table.absences)])
        lines += [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{caption.translate(LATEX)}}}",
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"  \begin{{tabular}}{{{columns}}}",
            r"    \toprule",
            line(table.header),
            r"    \midrule",
            *map(line, table.rows),
            r"    \bottomrule",
            r"  \end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def to_csv(findings: list[Finding]) -> str:
    """All findings in one sheet, with numbers unrounded."""

    def inert(value: object) -> object:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    def score_columns(finding: Finding, name: str, scores: list[float]) -> list[object]:
        score = estimate(scores)
        return [finding.question.group, name, finding.question.metric, score.n, score.mean, score.deviation]

    header = [
        "group",
        "arm",
        "metric",
        "seeds",
        "mean",
        "sd",
        "pairs",
        "difference",
        "low",
        "high",
        "verdict",
    ]
    waited = any("data_wait_seconds" in run.costs for finding in findings for run in finding.finished)
    costs = [
        name for name in COSTS if waited or name != "data_wait_seconds"
    ]  # release 0.1.0 had no such column
    rows: list[list[object]] = [[*header, *costs, "not_counted", "prespecified"]]
    for finding in findings:
        for arm in finding.arms:
            change = difference_of(arm, finding)
            row = score_columns(finding, arm.label, arm.scores(finding.question.metric))
            row += [
                change.n if arm.label in finding.comparisons else None,
                change.mean,
                change.low,
                change.high,
            ]
            marks = (f"{name}: {arm.cost_mark(name)}" for name in arm.unverified_costs)
            lacking = [*absences(arm, finding), *marks]
            prespecified = (
                finding.comparisons[arm.label].prespecified if arm.label in finding.comparisons else None
            )
            rows.append([*row, role(arm, finding), *map(arm.cost, costs), "; ".join(lacking), prespecified])
        for name, scores in finding.references(finding.question.metric).items():
            rows.append(
                [*score_columns(finding, name, scores), *[None] * 4, "reference", *[None] * (len(costs) + 2)]
            )
    sheet = io.StringIO()
    csv.writer(sheet, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return sheet.getvalue()
