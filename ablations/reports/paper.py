"""The table for a paper: arms by groups or rungs, as `paper.tex`, `paper.md` and `paper.csv`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from ablations.errors import InputError
from ablations.reports.findings import Finding, asked_instead, distinct
from ablations.reports.formats import Table, to_latex, to_markdown, to_sheet
from ablations.reports.tables import cost_text, rows_of
from ablations.reports.wording import cost_of, digits_for, interval_level, listing
from ablations.store.study import Plan
from ablations.studies.statistics import estimate

KINDS = ("score", "chosen", "difference", "verdict", "seeds")
USUAL_KINDS = ("score", "chosen")

Key = tuple[bool, str]  # of a row


@dataclass(frozen=True)
class Column:
    group: str
    title: str
    texts: dict[Key, str]
    numbers: dict[str, dict[Key, object]] = field(default_factory=dict)  # a sheet's columns, in its place
    bold: Collection[Key] = ()


def score_column(finding: Finding, title: str) -> Column:
    digits, rows = digits_for(finding), rows_of(finding)
    texts = {row.key: row.score_text(digits) for row in rows}
    for row in rows:
        if row.arm and not row.arm.is_complete(finding.question.metric):
            texts[row.key] += f" ({len(row.scores)}/{len(row.arm.runs)})"
    bold = {(False, arm.label) for arm in finding.leaders if not finding.withheld}
    numbers: dict[str, dict[Key, object]] = {
        "mean": {row.key: estimate(row.scores).mean for row in rows},
        "sd": {row.key: estimate(row.scores).deviation for row in rows},
        "seeds": {row.key: len(row.scores) for row in rows},
        "best": {row.key: row.key in bold for row in rows},
    }
    return Column(finding.question.group, title, texts, numbers, bold)


def columns_of(finding: Finding, kind: str) -> list[Column]:
    if kind == "score":
        return [score_column(finding, finding.axis_title.removeprefix("test "))]
    if kind in finding.metrics:
        question = asked_instead(finding.question, kind, finding.glossary)
        return [score_column(replace(finding, question=question), finding.glossary.metric_title(kind))]
    group, rows = finding.question.group, [row for row in rows_of(finding) if row.arm]
    arms = {row.key: row.arm for row in rows if row.arm}
    if kind == "chosen":
        return [
            Column(group, name, {key: values_text(arm.chosen.get(name, ())) for key, arm in arms.items()})
            for name in distinct(name for arm in finding.arms for name in arm.chosen)
        ]
    if kind == "seeds":
        return [Column(group, "Seeds", {row.key: str(len(row.scores)) for row in rows})]
    if kind == "verdict":
        return [Column(group, "Verdict", {row.key: row.role for row in rows})]
    if kind == "difference":
        digits = digits_for(finding)
        texts = {row.key: digits.difference(row.difference) for row in rows}
        ends = {end: {row.key: vars(row.difference)[end] for row in rows} for end in ("mean", "low", "high")}
        return [Column(group, f"Difference [{interval_level(finding)} CI]", texts, ends)]
    texts = {key: cost_text(arm, kind) for key, arm in arms.items()}
    numbers: dict[str, dict[Key, object]] = {"": {key: arm.cost(kind) for key, arm in arms.items()}}
    if any(arm.is_unverified(kind) for arm in finding.arms):
        numbers["unverified"] = {key: arm.is_unverified(kind) for key, arm in arms.items()}
    return [Column(group, cost_of(kind).title, texts, numbers)] if any(texts.values()) else []


def values_text(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.3g}" for value in values)


def scopes(finding: Finding) -> set[str]:
    """The names by which `--columns` keeps this finding."""
    return {finding.question.group, finding.question.by, finding.question.rung or ""} - {""}


def pick_columns(plan: Plan, findings: list[Finding], names: Sequence[str]) -> list[Column]:
    """The columns of the paper's table. `names` are quantities to show, and groups or rungs to keep."""
    runs = [run for finding in findings for run in finding.finished] if names else []
    costs, metrics = distinct(n for run in runs for n in run.costs), {n for run in runs for n in run.metrics}
    kinds = [name for name in names if name in KINDS or name in costs or name in metrics]
    wanted = [name for name in names if name not in kinds]
    if unknown := [name for name in wanted if not is_column(name, findings)]:
        options = ", ".join([*KINDS, *costs, *distinct(name for f in findings for name in sorted(scopes(f)))])
        raise InputError(f"There is no column {unknown[0]!r}. Name a metric, or one of: {options}.")
    usual = distinct([*USUAL_KINDS, *[plan.cost or "flops", "step_seconds"] * (plan.choose == "cheapest")])
    picked = [finding for finding in findings if not wanted or scopes(finding) & set(wanted)]
    return [column for finding in picked for kind in kinds or usual for column in columns_of(finding, kind)]


def is_column(name: str, findings: list[Finding]) -> bool:
    held = (name in run.costs or name in run.metrics for finding in findings for run in finding.finished)
    return name in KINDS or any(name in scopes(finding) for finding in findings) or any(held)


def caption_of(findings: list[Finding], columns: list[Column]) -> str:
    groups = {column.group for column in columns}
    findings = [finding for finding in findings if finding.question.group in groups] or findings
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


def to_csv(columns: list[Column], keys: list[Key]) -> str:
    sheet = [
        (f"{column.group and f'{column.group}: '}{column.title} {part}".strip(), values)
        for column in columns
        for part, values in (column.numbers or {"": dict(column.texts)}).items()
    ]
    rows = ([key[1], *(values.get(key) for _, values in sheet)] for key in keys)
    return to_sheet([["arm", *(title for title, _ in sheet)], *rows])


def paper_files(
    name: str, findings: list[Finding], columns: list[Column], cautions: list[str]
) -> dict[str, str]:
    keys = sorted(dict.fromkeys(key for column in columns for key in column.texts), key=lambda key: key[0])
    table = Table(
        ["Arm", *(column.title for column in columns)],
        [[key[1], *(column.texts.get(key, "") for column in columns)] for key in keys],
        caption_of(findings, columns),
        groups=["", *(column.group for column in columns)],
        bold={(keys.index(key), x) for x, column in enumerate(columns, 1) for key in column.bold},
        rule_above=next((y for y, (is_reference, _) in enumerate(keys) if is_reference), 0),
        label="tab:" + "-".join(re.findall("[A-Za-z0-9]+", name)),
    )
    return {
        "paper.tex": to_latex([table], cautions),
        "paper.md": to_markdown([], [table], []),
        "paper.csv": to_csv(columns, keys),
    }
