"""The table of results, and its forms for Markdown, LaTeX and spreadsheets."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ablations.reports.findings import Arm, Finding
from ablations.reports.wording import (
    COSTS,
    MINUS,
    TRAINING_COSTS,
    Digits,
    cost_of,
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
TEXT_COLUMNS = ("Arm", "Verdict", "Group", "Rung", "Trend", "Range")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    caption: str
    absences: Sequence[str] = ()  # the runs that the rows lack, with their causes
    notes: Sequence[str] = ()  # what some cells mean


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
    return cost_of(name).show(cost) + (f" ({arm.cost_mark(name)})" if arm.is_unverified(name) else "")


def reference_text(scores: list[float], digits: Digits) -> str:
    return digits.spread(estimate(scores)) if len(set(scores)) > 1 else digits.plain(scores[0])


def tabulate(finding: Finding) -> Table:
    """The arms' rows come first, then those of the simple reference methods."""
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
        rows.append([name, "", reference_text(scores, digits), "", "reference", *[""] * len(costs)])
    lacking = [f"{arm.label}, {absence}" for arm in finding.arms for absence in absences(arm, finding)]
    caption = f"{finding.heading}. {method(finding)}" if finding.heading else method(finding)
    if costs:
        caption += " Costs are medians over seeds; FLOPs count one sample's forward pass."
    return Table(header + [COSTS[name].title for name in costs], rows, caption, lacking)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$~&#@]|^[-+](?![\d.])", r"\\\g<0>", text)


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    """The rows are Markdown already."""
    rule = "|" + "".join(":--|" if name in TEXT_COLUMNS else "--:|" for name in header)
    first, *others = (f"| {' | '.join(row)} |" for row in [list(map(markdown_text, header)), *rows])
    return "\n".join([first, rule, *others])


def to_markdown(openings: list[str], tables: list[Table], cautions: list[str]) -> str:
    blocks = list(map(markdown_text, openings))
    for table in tables:
        blocks.append(markdown_table(table.header, [list(map(markdown_text, row)) for row in table.rows]))
        blocks.append(f"**Table.** {markdown_text(' '.join([table.caption, *table.notes]))}")
        blocks.append("\n".join(f"- Not counted: {markdown_text(absence)}" for absence in table.absences))
    blocks += [f"**Caution.** {markdown_text(caution)}" for caution in cautions]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cell.translate(LATEX) for cell in cells) + r" \\"


def latex_table(alignment: str, head: list[str], body: list[str], caption: str, label: str = "") -> list[str]:
    """The lines of `head` and `body` are LaTeX already."""
    return [
        r"\begin{table}",
        r"  \centering",
        rf"  \caption{{{caption.translate(LATEX)}}}",
        *([rf"  \label{{{label}}}"] if label else []),
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"  \begin{{tabular}}{{{alignment}}}",
        *(f"    {line}" for line in [r"\toprule", *head, r"\midrule", *body, r"\bottomrule"]),
        r"  \end{tabular}}",
        r"\end{table}",
    ]


def latex_file(lines: list[str], cautions: list[str]) -> str:
    comments = [r"% Needs \usepackage{booktabs,graphicx}.", *(f"% Caution: {one}" for one in cautions)]
    return "\n".join([*comments, *lines]) + "\n"


def to_latex(tables: list[Table], cautions: list[str]) -> str:
    lines = []
    for table in tables:
        alignment = "".join("l" if name in TEXT_COLUMNS else "r" for name in table.header)
        caption = " ".join([table.caption, *table.notes, *(f"Not counted: {one}." for one in table.absences)])
        lines += latex_table(alignment, [latex_row(table.header)], list(map(latex_row, table.rows)), caption)
    return latex_file(lines, cautions)


def to_sheet(rows: list[list[object]]) -> str:
    def inert(value: object) -> object:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    sheet = io.StringIO()
    csv.writer(sheet, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return sheet.getvalue()


def to_csv(findings: list[Finding]) -> str:
    """All findings in one sheet, with numbers unrounded."""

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
    costs = [*COSTS, *TRAINING_COSTS]
    header += [*costs, "not_counted", "prespecified"]
    rows: list[list[object]] = [list(header)]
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
            row = [*score_columns(finding, name, scores), *[None] * 4, "reference"]
            rows.append([*row, *[None] * (len(header) - len(row))])
    return to_sheet(rows)
