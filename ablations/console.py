"""The terminal. Users' names and paths are printed as they are, never read as markup."""

import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from itertools import pairwise, zip_longest
from textwrap import wrap
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

T = TypeVar("T")
Titles = Container[str]
Style = Callable[[str, str], str]  # of a cell, from its title and its text

SECONDS_BETWEEN_LINES = 3

# Lines are not broken, so that a path or a command can be copied.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str, style: str | None = None) -> None:
    console.print(text, style=style)


def with_progress(title: str, items: Collection[T]) -> Iterator[T]:
    """A passing bar in a terminal. A log gets a line now and then, and so none for quick work."""
    if console.is_terminal:
        from rich.progress import track

        yield from track(items, title, console=console, transient=True)
        return
    shown = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - shown > SECONDS_BETWEEN_LINES:
            say(f"{title}: {done:,} of {len(items):,}")
            shown = time.monotonic()
        yield item


def printable(text: str) -> str:
    """One line without control characters, which would steer a terminal or break a table."""
    return "".join(character if character.isprintable() else " " for character in text)


def plain_table(*columns: Column | str) -> Table:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"
    return table


def print_columns(header: list[str], rows: list[list[str]], name: int, left: Titles, style: Style) -> None:
    """Print a table in which no word or number is cut. Rich cuts both, and is slow over long tables.

    Where it is too wide, titles wrap, and a long text in the column `name` gets a line of its own. `left` has
    the titles of the columns of text. A short row's last cell runs on.
    """
    aligned = [row if len(row) == len(header) else row[:-1] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*aligned, [""] * len(header), fillvalue="")]

    def excess(titles: list[list[str]]) -> int:
        needed = (max(width, *map(len, title)) for width, title in zip(widths, titles, strict=True))
        return sum(needed) + 2 * len(header) - 2 - console.width

    titles = [[title] for title in header]
    if excess(titles) > 0:
        titles = [
            wrap(title, max(width, 1), break_long_words=False)
            for title, width in zip(header, widths, strict=True)
        ]
    widths[name] -= max(excess(titles), 0)
    widths = [max(width, *map(len, title)) for width, title in zip(widths, titles, strict=True)]
    table = Text()

    def add(cells: Sequence[str], line_style: str = "") -> None:
        last = max((at for at, cell in enumerate(cells) if cell), default=-1)
        for at, (title, width, cell) in enumerate(zip(header, widths, cells[: last + 1], strict=False)):
            is_text = title in left or at == len(cells) - 1 < len(header) - 1
            text = cell.ljust(width * (at < last)) if is_text else cell.rjust(width)
            table.append("  " * bool(at) + text, line_style or style(title, cell) or None)
        table.append("\n")

    for line in reversed(list(zip_longest(*(title[::-1] for title in titles), fillvalue=""))):
        add(line, "bold")
    table.append("─" * (sum(widths) + 2 * len(widths) - 2) + "\n")
    for before, row in pairwise([[], *rows]):
        if len(row[name]) > widths[name]:
            if before[: name + 1] != row[: name + 1]:
                add(row[: name + 1])
            row = [""] * (name + 1) + row[name + 1 :]
        add(row)
    console.print("\n", table, sep="", end="")


def print_rows(rows: list[dict[str, str]], name: str, left: Titles, style: Style) -> None:
    """Print the columns that any row fills, from rows that give each cell's title."""
    if header := [title for title in max(rows, key=len, default=()) if any(row.get(title) for row in rows)]:
        table = [[printable(row[title]) for title in header if title in row] for row in rows]
        print_columns(header, table, header.index(name), left, style)


def listing(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    if len(names) > most:
        names[most - 1 :] = [f"{len(names) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
