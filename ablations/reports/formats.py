"""A table as Markdown, LaTeX or CSV. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

from ablations.grouping import distinct
from ablations.reports.wording import MINUS, WARNING, headed, plain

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
    groups: Sequence[str] = ()  # a heading above each column, which its neighbours may share
    bold: Collection[tuple[int, int]] = ()  # row, column
    rule_above: int = 0  # a row, in LaTeX
    label: str = ""  # in LaTeX

    def cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        return [
            [bold % escape(text) if (y, x) in self.bold else escape(text) for x, text in enumerate(row)]
            for y, row in enumerate(self.rows)
        ]


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$~&#@]|^[-+](?![\d.])", r"\\\g<0>", text)


def to_markdown(openings: list[str], tables: list[Table], warnings: list[str]) -> str:
    blocks = [markdown_text(plain(sentence)) for sentence in openings]
    for table in tables:
        titles = [headed(*parts) for parts in zip_longest(table.groups, table.header, fillvalue="")]
        rows = [map(markdown_text, titles), *table.cells(markdown_text, "**%s**")]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        lines.insert(1, "|" + "".join(":--|" if name in TEXT_COLUMNS else "--:|" for name in titles))
        blocks.append("\n".join(lines))
        blocks.append(f"**Table.** {markdown_text(' '.join([table.caption, *table.notes]))}")
        blocks.append("\n".join(f"- Not counted: {markdown_text(absence)}" for absence in table.absences))
    blocks += [f"**{WARNING}.** {markdown_text(warning)}" for warning in warnings]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex_text(text: str) -> str:
    return text.translate(LATEX)


def latex_groups(groups: Sequence[str]) -> list[str]:
    """A line of headings that span their columns, and one of rules. The first column has none."""
    names, rules, start = [""], "", 2
    for group, columns in groupby(groups[1:]):
        width = len(list(columns))
        names.append(rf"\multicolumn{{{width}}}{{c}}{{{latex_text(group)}}}")
        rules, start = rules + rf"\cmidrule(lr){{{start}-{start + width - 1}}}", start + width
    return [" & ".join(names) + r" \\", rules] if any(groups) else []


def to_latex(tables: list[Table], warnings: list[str]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}.", *(f"% {WARNING}: {one}" for one in warnings)]
    for table in tables:
        rows = [map(latex_text, table.header), *table.cells(latex_text, r"\textbf{%s}")]
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        if table.rule_above:
            body.insert(table.rule_above, r"\midrule")
        tabular = [r"\toprule", *latex_groups(table.groups), header, r"\midrule", *body, r"\bottomrule"]
        alignment = "".join("l" if name in TEXT_COLUMNS else "r" for name in table.header)
        caption = " ".join([table.caption, *table.notes, *(f"Not counted: {one}." for one in table.absences)])
        lines += [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{latex_text(caption)}}}",
            *([rf"  \label{{{table.label}}}"] if table.label else []),
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"  \begin{{tabular}}{{{alignment}}}",
            *(f"    {line}" for line in tabular),
            r"  \end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """CSV in which no text is a formula, with a column for each key of any row."""

    def inert(value: object) -> object:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    sheet, header = io.StringIO(), distinct(key for row in rows for key in row)
    lines = [header, *(map(row.get, header) for row in rows)]
    csv.writer(sheet, lineterminator="\n").writerows(map(inert, line) for line in lines)
    return sheet.getvalue()
