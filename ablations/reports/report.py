"""`arms report`: print the verdict, and write the report's files into the study's folder."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure

from ablations.console import console, printable
from ablations.errors import InputError
from ablations.reports.analysis import Analysis
from ablations.reports.findings import analyse
from ablations.reports.formats import to_latex, to_markdown
from ablations.reports.gallery import illustrate_study, write_figures
from ablations.reports.ladders import ladder_tables
from ablations.reports.page import render_page
from ablations.reports.paper import is_column, paper_files, pick_columns
from ablations.reports.tables import tabulate, to_csv
from ablations.reports.terminal import print_report
from ablations.reports.tuning import tuning_tables
from ablations.store.files import write_text
from ablations.store.records import read_record, write_record
from ablations.store.study import Study


@dataclass(frozen=True)
class Style:
    """`paper.json`: what `--rename` and `--columns` have set."""

    names: dict[str, str] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Drawn:
    """Of `report.json`, the names of its plots in `figures/`."""

    figures: list[str] = field(default_factory=list)


def drawn_before(study: Study) -> list[str]:
    with suppress(InputError):
        return read_record(study.folder / "report.json", Drawn).figures
    return []


def kept_style(study: Study) -> Style:
    if not (path := study.folder / "paper.json").exists():
        return Style()
    style = read_record(path, Style, "Delete it, and name them again.")
    labels = {run.label for run in study.runs}
    return Style({label: name for label, name in style.names.items() if label in labels}, style.columns)


def analysis_of(
    study: Study, metric: str | None, baseline: str | None, rename: Mapping[str, str] | None
) -> Analysis:
    findings = analyse(study, metric, baseline, rename)
    for finding in findings if metric or baseline else ():
        if error := finding.plan_error:
            raise InputError(error.replace("The plan's", "The").replace("the plan's", "the"))
    return Analysis(study, findings)


@contextmanager
def frozen_gc() -> Iterator[None]:
    """Exempt all existing objects from garbage collection for a block, since each figure sets it off."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def write_report(
    study: Study,
    metric: str | None = None,
    baseline: str | None = None,
    rename: Mapping[str, str] | None = None,
    columns: Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """Report on the runs as they stand, and return the comparisons.

    A plan that they cannot answer raises, once the files are written. `metric` and `baseline` take the
    place of the plan's, `rename` maps labels to the names to show, and `columns` are the paper's table's.
    The study keeps those two for later reports.
    """
    style = kept_style(study)
    style = Style(style.names | dict(rename or {}), style.columns)
    analysis = analysis_of(study, metric, baseline, style.names)
    if columns is None:  # a kept column may be one that no run holds yet
        columns = [name for name in style.columns if is_column(name, analysis.findings)]
    else:
        style = Style(style.names, list(columns))
    findings, cautions = analysis.findings, analysis.cautions
    paper = paper_files(study.name, findings, pick_columns(study.plan, findings, columns), cautions)
    print_report(analysis)

    pictures, record = illustrate_study(analysis), analysis.record()
    tables = [table for ladder in analysis.ladders for table in ladder_tables(ladder)]
    tables = (tables or list(map(tabulate, findings))) + tuning_tables(findings)
    with frozen_gc():
        page = render_page(analysis, pictures)
    texts = paper | {
        "report.html": page,
        "table.csv": to_csv(findings),
        "table.md": to_markdown(record["openings"], tables, cautions),
        "table.tex": to_latex(tables, cautions),
    }
    try:
        write_figures(study.folder / "figures", pictures, drawn_before(study))
        write_record(study.folder / "report.json", record | {"figures": list(pictures.by_file_name())})
        if style != Style() or (study.folder / "paper.json").exists():
            write_record(study.folder / "paper.json", style)
        for name, text in texts.items():
            write_text(study.folder / name, text)
    except OSError as error:
        raise InputError(f"Cannot write the report into {study.folder}: {error.strerror}.") from error
    console.print(f"\nReport: {printable(str(study.folder / 'report.html'))}")
    if errors := [finding.plan_error for finding in findings if finding.plan_error]:
        raise InputError("\n".join(errors))
    return record["comparisons"]


def draw_figures(
    study: Study, metric: str | None, baseline: str | None, rename: Mapping[str, str] | None
) -> dict[str, Figure]:
    """The report's plots, by their names in `figures/`."""
    analysis = analysis_of(study, metric, baseline, kept_style(study).names | dict(rename or {}))
    return {name: picture.figure() for name, picture in illustrate_study(analysis).by_file_name().items()}
