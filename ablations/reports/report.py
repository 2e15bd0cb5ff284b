"""`arms report`: print the verdict, and write the report's files into the study's folder."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ablations.console import console, printable
from ablations.errors import InputError
from ablations.reports.analysis import Analysis
from ablations.reports.findings import analyse
from ablations.reports.formats import to_csv, to_latex, to_markdown
from ablations.reports.gallery import Gallery
from ablations.reports.page import render_page
from ablations.reports.paper import column_names, paper_files
from ablations.reports.tables import numbers_of
from ablations.reports.terminal import print_report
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


def kept_style(study: Study, rename: Mapping[str, str] | None) -> Style:
    """The style of the study's earlier reports, with these further names."""
    path, labels = study.folder / "paper.json", {run.label for run in study.runs}
    kept = read_record(path, Style, "Delete it, and name them again.") if path.exists() else Style()
    names = {label: name for label, name in kept.names.items() if label in labels}
    return Style(names | dict(rename or {}), kept.columns)


def analysis_of(
    study: Study,
    metric: str | None = None,
    baseline: str | None = None,
    rename: Mapping[str, str] | None = None,
) -> Analysis:
    findings = analyse(study, metric, baseline, kept_style(study, rename).names)
    for finding in findings if metric or baseline else ():
        if error := finding.plan_error:
            raise InputError(error.replace("The plan's", "The").replace("the plan's", "the"))
    return Analysis(study, findings)


def write_figures(study: Study, gallery: Gallery) -> None:
    """Write each plot, and remove the last report's others. A user's own files stay."""
    (folder := study.folder / "figures").mkdir(exist_ok=True)
    with suppress(InputError):
        gone = set(read_record(study.folder / "report.json", Drawn).figures) - set(gallery.names.values())
        for path in [*folder.glob("*.pdf"), *folder.glob("*.png")]:
            if path.stem in gone:
                path.unlink()
    for drawing, name in gallery.names.items():
        drawing.save(folder, name)


def write_report(
    study: Study,
    metric: str | None = None,
    baseline: str | None = None,
    rename: Mapping[str, str] | None = None,
    columns: Sequence[str] | None = None,
    then: Callable[[Analysis], None] = lambda analysis: None,
) -> list[dict[str, Any]]:
    """Report on the runs as they stand, and return the comparisons.

    A plan that they cannot answer raises, once the files are written. `metric` and `baseline` take the
    place of the plan's, `rename` maps labels to the names to show, and `columns` are the paper's table's.
    The study keeps those two for later reports. `then` gets the analysis of a report that has succeeded.
    """
    analysis, style = analysis_of(study, metric, baseline, rename), kept_style(study, rename)
    findings, warnings = analysis.findings, analysis.warnings
    if columns is None:  # a kept column may be one that no run holds yet
        columns = [name for name in style.columns if name in column_names(findings)]
    else:
        style = Style(style.names, list(columns))
    texts = paper_files(analysis, columns)
    with suppress(SystemExit):  # rich exits when `head` closes the pipe, which would leave the old files
        print_report(analysis)

    gallery, record = Gallery(analysis), analysis.record()
    tables = [table for ladder in analysis.ladders for table in ladder.tables] or analysis.tables.values()
    tables = [*tables, *filter(None, [analysis.tuning_table])]
    texts["table.csv"] = to_csv([numbers_of(finding, row) for finding in findings for row in finding.rows])
    texts["table.md"] = to_markdown(record["openings"], tables, warnings)
    texts["table.tex"] = to_latex(tables, warnings)
    gc.freeze()  # each figure sets off a collection, which would walk all the runs
    try:
        texts["report.html"] = render_page(analysis, gallery)
        write_figures(study, gallery)
        write_record(study.folder / "report.json", record | {"figures": list(gallery.names.values())})
        if style != Style() or (study.folder / "paper.json").exists():
            write_record(study.folder / "paper.json", style)
        for name, text in texts.items():
            write_text(study.folder / name, text)
    except OSError as error:
        raise InputError(f"Cannot write the report into {study.folder}: {error.strerror}.") from error
    finally:
        gc.unfreeze()
    console.print(f"\nReport: {printable(str(study.folder / 'report.html'))}")
    if errors := [finding.plan_error for finding in findings if finding.plan_error]:
        raise InputError("\n".join(errors))
    then(analysis)
    return record["comparisons"]
