"""The table for a paper: arms by groups or rungs, as `paper.tex`, `paper.md` and `paper.csv`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ablations.console import listing
from ablations.errors import InputError
from ablations.grouping import distinct
from ablations.reports.analysis import Analysis
from ablations.reports.findings import Finding, Row, asked_instead
from ablations.reports.formats import Table, to_csv, to_latex, to_markdown
from ablations.reports.tables import RESULTS, column
from ablations.reports.wording import headed


class Cell(NamedTuple):
    row: Row
    title: str
    text: str
    numbers: dict[str, Any] | None = None  # the CSV's columns in its place, by what they add to its title
    is_best: bool = False


def score_cells(finding: Finding, title: str) -> Iterator[Cell]:
    best = [] if finding.withheld else [arm.label for arm in finding.leaders()]
    for row, text in zip(finding.rows, column(finding, "score")[1:], strict=True):
        if row.arm and not row.arm.is_complete(finding.metric):
            text += f" ({row.score.n}/{len(row.arm.runs)})"
        is_best = row.arm is not None and row.name in best
        numbers = {"mean": row.score.mean, "sd": row.score.deviation, "seeds": row.score.n, "best": is_best}
        yield Cell(row, title, text, numbers, is_best)


def cells_of(finding: Finding, name: str) -> Iterator[Cell]:
    """The cells for one name of `--columns`. The references have only scores."""
    if name == "score":
        yield from score_cells(finding, finding.axis_title.removeprefix("test "))
    elif name in finding.metrics:
        other = replace(finding, question=asked_instead(finding.question, name, finding.glossary))
        yield from score_cells(other, other.metric_title)
    elif name == "chosen":
        for key in distinct(key for arm in finding.arms for key in arm.chosen):
            for row, arm in zip(finding.rows, finding.arms, strict=False):
                yield Cell(row, key, ", ".join(f"{value:.3g}" for value in arm.chosen.get(key, ())))
    else:
        title, *texts = column(finding, name)
        doubted = any(arm.doubt(name) for arm in finding.arms)
        for row, arm, text in zip(finding.rows, finding.arms, texts, strict=False):
            if name == "difference":
                ends = {end: getattr(row.difference, end) for end in ("mean", "low", "high")}
                yield Cell(row, title, text, ends)
            elif name in RESULTS:
                yield Cell(row, title, str(row.score.n) if name == "seeds" else text)
            elif any(texts):
                doubt = {"unverified": bool(arm.doubt(name))} if doubted else {}
                yield Cell(row, title, text, {"": arm.cost(name)} | doubt)


def scopes(finding: Finding) -> list[str]:
    """The names by which `--columns` keeps this finding."""
    return sorted({finding.question.group, finding.question.by, finding.question.rung or ""} - {""})


def column_names(findings: list[Finding]) -> dict[str, str]:
    """All that `--columns` takes, each with its kind."""
    names = {name: "scope" for finding in findings for name in scopes(finding)}
    names |= {name: "metric" for finding in findings for name in finding.metrics}
    return names | dict.fromkeys([*RESULTS, "chosen", *(name for f in findings for name in f.costs)], "other")


def caption_of(findings: list[Finding], quantities: list[str]) -> str:
    metrics = (f"{f.metric_title} ({'higher' if f.sign > 0 else 'lower'} is better)" for f in findings)
    counts = [len(arm.runs) for finding in findings for arm in finding.arms] or [0]
    seeds = " to ".join(map(str, distinct([min(counts), max(counts)])))
    text = (
        f"Mean ± standard deviation of {listing(distinct(metrics))} over {seeds} seeds. Bold: the best "
        f"arm, and those that it does not beat by a paired {findings[0].level} t interval."
    )
    if {"difference", "verdict"} & set(quantities):
        text += f" Differences and verdicts are against {findings[0].baseline}."
    if chosen := distinct(key for finding in findings for arm in finding.arms for key in arm.chosen):
        text += f" For each arm, {listing(chosen)} was chosen on validation."
    if not all(arm.is_complete(finding.metric) for finding in findings for arm in finding.arms):
        text += " Where runs are lacking, brackets count those that finished."
    if withheld := distinct(verdict for finding in findings for verdict in finding.withheld):
        text += f" No arm is bold where a comparison is {' or '.join(withheld)}."
    return text + (" Not prespecified." if any(finding.if_late for finding in findings) else "")


def paper_files(analysis: Analysis, names: Sequence[str]) -> dict[str, str]:
    """The text of each file. `names` are the quantities to show, and the groups or rungs to keep."""
    findings, plan, kinds = analysis.findings, analysis.study.plan, column_names(analysis.findings)
    if unknown := [name for name in names if name not in kinds]:
        options = ", ".join(name for name, kind in kinds.items() if kind != "metric")
        raise InputError(f"There is no column {unknown[0]!r}. Name a metric, or one of: {options}.")
    usual = ["score", "chosen", *[plan.cost or "flops", "step_seconds"] * (plan.choose == "cheapest")]
    wanted = {name for name in names if kinds[name] == "scope"}
    quantities = [name for name in names if name not in wanted] or usual
    kept = [finding for finding in findings if not wanted or wanted.intersection(scopes(finding))]

    cells = {
        (cell.row.key, (finding.question.group, cell.title)): cell
        for finding in kept
        for name in quantities
        for cell in cells_of(finding, name)
    }
    rows = sorted(distinct(row for row, _ in cells), key=lambda row: row[0])  # the references last
    columns = distinct(heading for _, heading in cells)
    table = Table(
        ["Arm", *(title for _, title in columns)],
        [[row[1], *(cells[row, at].text if (row, at) in cells else "" for at in columns)] for row in rows],
        caption_of(kept, quantities),
        groups=["", *(group for group, _ in columns)],
        bold={(rows.index(row), 1 + columns.index(at)) for (row, at), c in cells.items() if c.is_best},
        rule_above=next((y for y, (is_reference, _) in enumerate(rows) if is_reference), 0),
        label="tab:" + "-".join(re.findall("[A-Za-z0-9]+", analysis.study.name)),
    )
    sheet = {row: {"arm": row[1]} for row in rows}
    for (row, (group, title)), cell in cells.items():
        for part, value in (cell.numbers or {"": cell.text}).items():
            sheet[row][f"{headed(group, title)} {part}".strip()] = value
    return {
        "paper.tex": to_latex([table], analysis.warnings),
        "paper.md": to_markdown([], [table], []),
        "paper.csv": to_csv(list(sheet.values())),
    }
