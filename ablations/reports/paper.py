"""The table for a paper: arms by groups or rungs, as `paper.tex`, `paper.md` and `paper.csv`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from ablations.errors import InputError
from ablations.reports import tables
from ablations.reports.findings import Finding, asked_instead, distinct
from ablations.reports.tables import LATEX, markdown_text
from ablations.reports.wording import cost_of, digits_for, interval_level, listing
from ablations.store.study import Plan
from ablations.studies.statistics import estimate

KINDS = ("score", "chosen", "difference", "verdict", "seeds")
USUAL_KINDS = ("score", "chosen")

Row = tuple[str, bool]  # a name, and whether it is a simple reference's


@dataclass(frozen=True)
class Column:
    group: str
    title: str
    texts: dict[Row, str]
    bold: Collection[Row] = ()
    numbers: dict[str, dict[Row, object]] = field(default_factory=dict)  # a sheet's columns, in its place

    @property
    def heading(self) -> str:
        return f"{self.group}: {self.title}" if self.group else self.title


def score_column(finding: Finding, title: str) -> Column:
    metric, digits = finding.question.metric, digits_for(finding)
    scores = {(arm.label, False): estimate(arm.scores(metric)) for arm in finding.arms}
    texts = {row: digits.spread(score) for row, score in scores.items()}
    for arm in finding.arms:
        if not arm.is_complete(metric):
            texts[arm.label, False] += f" ({len(arm.scores(metric))}/{len(arm.runs)})"
    for name, own in finding.references(metric).items():
        scores[name, True], texts[name, True] = estimate(own), tables.reference_text(own, digits)
    bold = {(arm.label, False) for arm in finding.leaders if not finding.withheld}
    numbers: dict[str, dict[Row, object]] = {
        "mean": {row: score.mean for row, score in scores.items()},
        "sd": {row: score.deviation for row, score in scores.items()},
        "seeds": {row: score.n for row, score in scores.items()},
        "best": {row: row in bold for row in scores},
    }
    return Column(finding.question.group, title, texts, bold, numbers)


def columns_of(finding: Finding, kind: str) -> list[Column]:
    group, arms = finding.question.group, {(arm.label, False): arm for arm in finding.arms}
    if kind == "score":
        return [score_column(finding, finding.axis_title.removeprefix("test "))]
    if kind in finding.metrics:
        question = asked_instead(finding.question, kind, finding.glossary)
        return [score_column(replace(finding, question=question), finding.glossary.metric_title(kind))]
    if kind == "chosen":
        return [
            Column(
                group,
                key,
                {
                    row: ", ".join(f"{one:.3g}" for one in arm.chosen.get(key, ()))
                    for row, arm in arms.items()
                },
            )
            for key in distinct(key for arm in finding.arms for key in arm.chosen)
        ]
    if kind == "seeds":
        return [
            Column(
                group,
                "Seeds",
                {row: str(len(arm.scores(finding.question.metric))) for row, arm in arms.items()},
            )
        ]
    if kind == "verdict":
        return [Column(group, "Verdict", {row: tables.role(arm, finding) for row, arm in arms.items()})]
    if kind == "difference":
        found = {row: tables.difference_of(arm, finding) for row, arm in arms.items()}
        texts = dict(zip(found, map(digits_for(finding).difference, found.values()), strict=True))
        ends = {
            end: {row: getattr(one, end) for row, one in found.items()} for end in ("mean", "low", "high")
        }
        return [Column(group, f"Difference [{interval_level(finding)} CI]", texts, numbers=ends)]
    texts = {row: tables.cost_text(arm, kind) for row, arm in arms.items()}
    numbers: dict[str, dict[Row, object]] = {"": {row: arm.cost(kind) for row, arm in arms.items()}}
    if any(arm.is_unverified(kind) for arm in finding.arms):
        numbers["unverified"] = {row: arm.is_unverified(kind) for row, arm in arms.items()}
    return [Column(group, cost_of(kind).title, texts, numbers=numbers)] if any(texts.values()) else []


def pick_columns(plan: Plan, findings: list[Finding], names: Sequence[str]) -> list[Column]:
    """The columns of the paper's table. `names` are quantities to show, and groups or rungs to keep."""
    runs = [run for finding in findings for run in finding.finished] if names else []
    costs, metrics = distinct(n for run in runs for n in run.costs), {n for run in runs for n in run.metrics}
    places = [{f.question.group, f.question.by, f.question.rung or ""} - {""} for f in findings]
    kinds = [name for name in names if name in KINDS or name in costs or name in metrics]
    wanted = [name for name in names if name not in kinds]
    if unknown := [name for name in wanted if not any(name in own for own in places)]:
        options = ", ".join([*KINDS, *costs, *distinct(name for own in places for name in sorted(own))])
        raise InputError(f"There is no column {unknown[0]!r}. Name a metric, or one of: {options}.")
    usual = distinct([*USUAL_KINDS, *[plan.cost or "flops", "step_seconds"] * (plan.choose == "cheapest")])
    picked = [f for f, own in zip(findings, places, strict=True) if not wanted or own & set(wanted)]
    return [column for finding in picked for kind in kinds or usual for column in columns_of(finding, kind)]


def is_column(name: str, findings: list[Finding]) -> bool:
    places = {own for f in findings for own in (f.question.group, f.question.by, f.question.rung)}
    held = (name in run.costs or name in run.metrics for finding in findings for run in finding.finished)
    return name in KINDS or name in places or any(held)


def caption_of(findings: list[Finding], columns: list[Column]) -> str:
    findings = [
        f for f in findings if any(column.group == f.question.group for column in columns)
    ] or findings
    directions = distinct(
        f"{f.metric_title} ({'higher' if f.question.direction == 'max' else 'lower'} is better)"
        for f in findings
    )
    counts = sorted({len(arm.runs) for finding in findings for arm in finding.arms}) or [0]
    text = (
        f"Mean ± standard deviation of {listing(directions)} over "
        f"{counts[0] if len(counts) == 1 else f'{counts[0]} to {counts[-1]}'} seeds. Bold: the best arm, and "
        f"those that it does not beat by a paired {interval_level(findings[0])} t interval."
    )
    if any(column.title.startswith(("Difference", "Verdict")) for column in columns):
        text += f" Differences and verdicts are against {findings[0].baseline}."
    chosen = distinct(key for finding in findings for arm in finding.arms for key in arm.chosen)
    if chosen:
        text += f" For each arm, {listing(chosen)} was chosen on validation."
    if not all(arm.is_complete(f.question.metric) for f in findings for arm in f.arms):
        text += " Where runs are lacking, brackets count those that finished."
    if withheld := distinct(verdict for finding in findings for verdict in finding.withheld):
        text += f" No arm is bold where a comparison is {' or '.join(withheld)}."
    return text + (" Not prespecified." if any(f.prespecified is False for f in findings) else "")


def to_latex(columns: list[Column], rows: list[Row], caption: str, label: str) -> list[str]:
    head = [tables.latex_row(["Arm", *(column.title for column in columns)])]
    if any(column.group for column in columns):
        names, rules, start = [""], "", 2
        for group, own in groupby(columns, lambda column: column.group):
            width = len(list(own))
            names.append(rf"\multicolumn{{{width}}}{{c}}{{{group.translate(LATEX)}}}")
            rules, start = rules + rf"\cmidrule(lr){{{start}-{start + width - 1}}}", start + width
        head = [" & ".join(names) + r" \\", rules, *head]
    body = []
    for index, row in enumerate(rows):
        if index and row[1] != rows[index - 1][1]:
            body.append(r"\midrule")
        texts = [(column.texts.get(row, "").translate(LATEX), row in column.bold) for column in columns]
        cells = [rf"\textbf{{{text}}}" if bold else text for text, bold in texts]
        body.append(" & ".join([row[0].translate(LATEX), *cells]) + r" \\")
    return tables.latex_table("l" + "r" * len(columns), head, body, caption, label)


def to_markdown(columns: list[Column], rows: list[Row], caption: str) -> str:
    def cell(column: Column, row: Row) -> str:
        text = markdown_text(column.texts.get(row, ""))
        return f"**{text}**" if row in column.bold else text

    body = [[markdown_text(row[0]), *(cell(column, row) for column in columns)] for row in rows]
    table = tables.markdown_table(["Arm", *(column.heading for column in columns)], body)
    return f"{table}\n\n**Table.** {markdown_text(caption)}\n"


def to_csv(columns: list[Column], rows: list[Row]) -> str:
    sheet = [
        (f"{column.heading} {part}".strip(), values)
        for column in columns
        for part, values in (column.numbers or {"": dict(column.texts)}).items()
    ]
    header: list[object] = ["arm", *(title for title, _ in sheet)]
    return tables.to_sheet([header, *([row[0], *(values.get(row) for _, values in sheet)] for row in rows)])


def paper_files(
    name: str, findings: list[Finding], columns: list[Column], cautions: list[str]
) -> dict[str, str]:
    rows = sorted(dict.fromkeys(row for column in columns for row in column.texts), key=lambda row: row[1])
    caption, label = caption_of(findings, columns), "tab:" + "-".join(re.findall("[A-Za-z0-9]+", name))
    return {
        "paper.tex": tables.latex_file(to_latex(columns, rows, caption, label), cautions),
        "paper.md": to_markdown(columns, rows, caption),
        "paper.csv": to_csv(columns, rows),
    }
