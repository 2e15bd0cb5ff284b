"""The report as the terminal shows it."""

from rich.padding import Padding

from ablations.console import console, print_columns
from ablations.reports.analysis import Analysis
from ablations.reports.formats import TEXT_COLUMNS, Table
from ablations.reports.verdicts import MAX_EXPLAINED, explain, headline
from ablations.reports.wording import WARNING, plain

STYLES = {"better": "green", "worse": "red", "equivalent": "cyan", "baseline": "dim", "reference": "dim"}


def style_of(title: str, cell: str) -> str:
    return STYLES.get(cell, "yellow") if title == "Verdict" else ""


def print_table(table: Table, heading: str) -> None:
    """Print the columns up to the verdict, and then the rest: most terminals cannot hold both."""

    def print_only(columns: list[int], rows: list[list[str]]) -> None:
        titles, cells = [header[at] for at in columns], [[row[at] for at in columns] for row in rows]
        print_columns(titles, cells, titles.index("Arm"), TEXT_COLUMNS, style_of)

    if heading:
        console.print(f"\n{heading}", style="bold underline")
    header = table.header
    split = header.index("Verdict") + 1 if "Verdict" in header else len(header)
    names = [at for at, title in enumerate(header) if title in ("Arm", "Rung")]
    later = list(range(split, len(header)))
    width = sum(max((len(row[at]) for row in table.rows), default=0) + 2 for at in range(split)) - 2
    if later and ("Rung" in header or width > console.width):  # they take the room of the seeds
        later.insert(0, header.index("Seeds"))
    print_only([at for at in range(split) if at not in later], table.rows)
    if later:
        print_only(names + later, [row for row in table.rows if row[split - 1] != "reference"])
    if notes := [*(f"Not counted: {absence}" for absence in table.absences), *table.notes]:
        console.print("\n" + "\n".join(notes), style="yellow")


def print_report(analysis: Analysis) -> None:
    for index, sentence in enumerate(analysis.openings):
        # A choice's line stays whole, so that its overrides can be copied.
        console.print(f"\n{plain(sentence)}", style="bold", soft_wrap=index < len(analysis.final_choices))
    for remark in analysis.remarks:
        console.print(f"\n{plain(remark)}", soft_wrap=False)
    for ladder in analysis.ladders:
        for index, table in enumerate(ladder.tables):
            print_table(table, "" if index else ladder.heading)
    for finding, table in [] if analysis.ladders else analysis.tables.items():
        print_table(table, finding.heading)
        if not finding.plan_error:
            console.print(f"\n{plain(headline(finding))}", style="bold", soft_wrap=False)
        if not finding.plan_error and finding.finished and len(finding.comparisons) <= MAX_EXPLAINED:
            for label, comparison in finding.comparisons.items():
                reason = f"{label}: {explain(comparison, finding.digits())}"
                console.print(Padding(reason, (0, 0, 0, 2), expand=False), soft_wrap=False)
    if analysis.tuning_table:
        print_table(analysis.tuning_table, "Tuning")
    for warning in analysis.warnings:
        console.print(f"\n{WARNING}: {warning}", style="yellow", soft_wrap=False)
