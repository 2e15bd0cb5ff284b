"""The report as the terminal shows it."""

from rich.padding import Padding

from ablations.console import console, print_columns
from ablations.reports.analysis import Analysis
from ablations.reports.findings import Finding
from ablations.reports.formats import TEXT_COLUMNS, Table
from ablations.reports.ladders import ladder_tables
from ablations.reports.tables import tabulate
from ablations.reports.tuning import tuning_tables
from ablations.reports.wording import MAX_EXPLAINED, digits_for, explain, headline

STYLES = {"better": "green", "worse": "red", "equivalent": "cyan", "baseline": "dim", "reference": "dim"}


def names_fit(rows: list[list[str]]) -> bool:
    """Whether the other columns leave room for the first."""
    names, *others = zip(*rows, strict=True)
    room = console.width - sum(max(map(len, column)) + 2 for column in others)
    return max(map(len, names)) <= room


def style_of(title: str, cell: str) -> str:
    return STYLES.get(cell, "yellow") if title == "Verdict" else ""


def print_table(table: Table) -> None:
    """Print the columns up to the verdict, and then the rest: most terminals cannot hold both."""

    def print_only(columns: list[int], rows: list[list[str]]) -> None:
        titles, cells = [header[at] for at in columns], [[row[at] for at in columns] for row in rows]
        print_columns(titles, cells, titles.index("Arm"), TEXT_COLUMNS, style_of)

    header = table.header
    split = header.index("Verdict") + 1 if "Verdict" in header else len(header)
    names, later = [0], list(range(split, len(header)))
    if later and "Rung" in header:
        names.append(header.index("Rung"))
    # Rungs and long names take the room of the seeds.
    if later and ("Rung" in header or not names_fit([row[:split] for row in table.rows])):
        later.insert(0, header.index("Seeds"))
    print_only([at for at in range(split) if at not in later], table.rows)
    if later:
        print_only(names + later, [row for row in table.rows if row[split - 1] != "reference"])
    if table.absences or table.notes:
        console.print()
    for note in [*(f"Not counted: {absence}" for absence in table.absences), *table.notes]:
        console.print(note, style="yellow")


def print_heading(heading: str) -> None:
    if heading:
        console.print(f"\n{heading}", style="bold underline")


def print_finding(finding: Finding) -> None:
    print_heading(finding.heading)
    print_table(tabulate(finding))
    if finding.plan_error:
        return
    console.print(f"\n{headline(finding)}", style="bold", soft_wrap=False)
    if finding.finished and len(finding.comparisons) <= MAX_EXPLAINED:
        digits = digits_for(finding)
        for label, comparison in finding.comparisons.items():
            explanation = Padding(f"{label}: {explain(comparison, digits)}", (0, 0, 0, 2), expand=False)
            console.print(explanation, soft_wrap=False)


def print_report(analysis: Analysis) -> None:
    for index, sentence in enumerate(analysis.openings()):
        # A choice's line stays whole, so that its overrides can be copied.
        console.print(f"\n{sentence}", style="bold", soft_wrap=index < len(analysis.final_choices))
    for remark in analysis.remarks():
        console.print(f"\n{remark}", soft_wrap=False)
    for ladder in analysis.ladders:
        print_heading(ladder.top.ladder_heading)
        for table in ladder_tables(ladder):
            print_table(table)
    for finding in [] if analysis.ladders else analysis.findings:
        print_finding(finding)
    for table in tuning_tables(analysis.findings):
        print_heading("Tuning")
        print_table(table)
    for caution in analysis.cautions:
        console.print(f"\nCaution: {caution}", style="yellow", soft_wrap=False)
