"""Small text files as people save them: wavelengths, a sensor's bands, and lists of names."""

import csv
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ablations.data.files.access import check_bands, existing, read_text, reading
from ablations.data.files.stored import StatedWavelengths
from ablations.data.files.units import (
    LENGTH_UNIT,
    MICROMETRES,
    NANOMETRES,
    SHORTEST_NM,
    in_nanometres,
    nanometres_per_unit,
)
from ablations.errors import InputError

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?", re.I)
THOUSANDS = re.compile(r"\d\d?(,\d{3}\.\d+|\.\d{3},\d+|[ \xa0\u202f']\d{3}([.,]\d+)?)")
WIDTH_HEADING = re.compile(r"fwhm|width", re.I)
CENTRE_HEADINGS = (re.compile(r"cent(er|re|ral)", re.I), re.compile(r"wave|wvl|^c?wl|lambda", re.I))
NAME_HEADING = re.compile(
    r"((file|image|img|chip|tile|patch|sample|scene|clip|video)s?[ _-]?)?(file[ _-]?)?(names?|ids?|paths?)?",
    re.I,
)
SPLIT_HEADING = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?|split", re.I)
WIDEST_TABLE = 8  # columns; a few longer rows are lists written across the page


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def numeric(self) -> tuple[int, ...]:
        return tuple(column for column, cell in enumerate(self.cells) if NUMBER.fullmatch(cell))


class Column(NamedTuple):
    heading: str
    values: np.ndarray


def read_wavelengths(path: str | Path) -> np.ndarray:
    """Band centres in nm, in the file's order: a list, a table with a column of them, or an ENVI header."""
    file = existing(path, "data.wavelengths")
    return _centres_nm(file, _centres_and_widths(file, needs_widths=False)[0])


def read_band_table(path: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """Band centres and full widths at half maximum, in nm."""
    file = existing(path)
    centres, widths = _centres_and_widths(file, needs_widths=True)
    if widths is None:
        raise InputError(f"{file} gives no band widths. Give each band a row of center_nm,fwhm_nm.")
    centres_nm = _centres_nm(file, centres)
    factor = nanometres_per_unit(centres.values)
    for unit, stated in ((NANOMETRES, 1.0), (MICROMETRES, 1e3)):
        # One unit for both columns says no more than the centres' size does, and may be wrong.
        in_widths, in_centres = (
            re.search(rf"(?<![a-z]){unit}(?![a-z])", column.heading, re.I) for column in (widths, centres)
        )
        factor = stated if in_widths and not in_centres else factor
    widths_nm = np.round(widths.values * factor, 6)
    wrong = ~((widths_nm > centres_nm / 10_000) & (widths_nm < centres_nm))
    if wrong.any():
        raise InputError(
            f"{file} gives the band at {centres_nm[wrong][0]:g} nm a width of {widths_nm[wrong][0]:g} nm. "
            "Give positive widths, in the unit of the centres."
        )
    return centres_nm, widths_nm


def read_statistics(path: str | Path, bands: int) -> tuple[np.ndarray, np.ndarray]:
    """Each band's mean and standard deviation as float32, from the columns `mean` and `std`."""
    file = existing(path, "data.statistics")
    lines = _lines(read_text(file))
    rows = _split(file, lines, _separator(lines))
    rows = list(itertools.dropwhile(lambda row: "mean" not in map(str.lower, row.cells), rows))
    headings = [cell.lower() for cell in rows[0].cells] if rows else []
    if not {"mean", "std"} <= set(headings) or len(rows) != bands + 1:
        raise InputError(f"{file} must have the headings mean and std, then a row for each of {bands} bands.")
    values = np.empty((2, bands), np.float32)
    for band, row in enumerate(rows[1:]):
        try:
            cells = dict(zip(headings, row.cells, strict=True))
            values[:, band] = float(cells["mean"]), float(cells["std"])
        except ValueError:
            values[:, band] = np.nan
        if not (np.isfinite(values[:, band]).all() and values[1, band] > 0):
            raise InputError(
                f"Line {row.line} of {file} must hold a mean and a std above 0, written with a decimal point."
            )
    return values[0], values[1]


def read_names(path: str | Path) -> list[str]:
    """The names of a split list, in order, with / between folders."""
    file = existing(path)
    lines = _lines(read_text(file, errors="strict"))
    if file.suffix.lower() in (".csv", ".tsv"):
        rows = _split(file, lines, _separator(lines) or ",")
    else:  # a comma may be part of a name
        rows = [Row(number, [line.strip().strip('"')]) for number, line in lines]
    if any(len(row.cells) > 1 for row in rows):
        rows = _name_column(file, rows)
    elif rows and (NAME_HEADING.fullmatch(rows[0].cells[0]) or SPLIT_HEADING.fullmatch(rows[0].cells[0])):
        rows = rows[1:]
    names: dict[str, int] = {}
    for line, (cell,) in rows:
        name = cell.replace("\\", "/").removeprefix("./")
        if names.setdefault(name, line) != line:
            raise InputError(f"{file} lists {name} on lines {names[name]} and {line}. Keep one.")
    if not names:
        raise InputError(f"{file} lists no names. Write one on each line.")
    return list(names)


def _name_column(path: Path, rows: list[Row]) -> list[Row]:
    titles = next(index for index, row in enumerate(rows) if len(row.cells) > 1)
    rows = rows[titles:]
    headings = rows[0].cells
    columns = [column for column, cell in enumerate(headings) if cell and NAME_HEADING.fullmatch(cell)]
    columns = [column for column in columns if headings[column].lower() != "id"] or columns
    if headings == ["", "0"]:  # what pandas writes for a list
        columns = [1]
    if len(columns) != 1:
        raise InputError(f"{path} has several columns. Keep only the names, or head their column `name`.")
    (column,) = columns
    for row in rows:
        if len(row.cells) <= column or not row.cells[column]:
            raise InputError(f"{path} has no name on line {row.line}. Complete or remove that line.")
    return [Row(row.line, [row.cells[column]]) for row in rows[1:]]


def _lines(text: str) -> list[tuple[int, str]]:
    """Numbered lines, without blank ones, comments, or the line in which Excel states its separator."""
    skipped = re.compile(r'[\s,;"]*|\s*#(\s.*)?|sep=.\s*')
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if not skipped.fullmatch(line)]


def _separator(lines: list[tuple[int, str]]) -> str | None:
    """The mark that most lines have. Commas come last, since they may be decimal."""
    return next(
        (mark for mark in "\t;|," if 2 * sum(1 for _, line in lines if mark in line.strip()) > len(lines)),
        None,
    )


def _split(path: Path, lines: list[tuple[int, str]], separator: str | None) -> list[Row]:
    rows = []
    for number, line in lines:
        with reading(path):
            cells = (
                next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                if separator
                else re.split(r"\s+(?![\s(\[])", line.strip())  # (nm) stays with its heading
            )
        cells = [cell.strip().strip("\"'") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        rows.append(Row(number, cells))
    return [row for row in rows if row.cells]


def _number_rows(path: Path, needs_widths: bool) -> list[Row]:
    text = re.sub(rf"(?<=\d)[ \xa0]?{LENGTH_UNIT}\b", "", read_text(path), flags=re.I)
    # An ENVI header, or a list as Python or MATLAB prints it, perhaps over many lines.
    lists = re.findall(r"(?m)^([^\n={\[]*?)=?[ \t]*[{\[]([-+\d\s.,;eE]+)[}\]]", text)
    named = [
        (key, body) for key, body in lists if CENTRE_HEADINGS[1].search(key) or WIDTH_HEADING.search(key)
    ]
    if named or (len(lists) == 1 and not re.search(r"\d", text.replace(lists[0][1], ""))):
        return _transposed(
            path, [Row(1, [key, *re.findall(r"[^\s,;]+", body)]) for key, body in named or lists]
        )
    lines = _lines(text)
    with_digits = [(number, line) for number, line in lines if re.search(r"\d", line)]
    separator = _separator(with_digits)
    if separator == "," and all(
        re.fullmatch(r"\s*(\d+(,\d+)?\s+)+\d+,\d+\s*", line) for _, line in with_digits
    ):
        separator = None  # decimal commas between spaces
    rows = [Row(line, [_ungrouped(cell) for cell in cells]) for line, cells in _split(path, lines, separator)]
    if not needs_widths and separator == ",":
        rows = _without_decimal_commas(path, rows, lines)
    across = [row for row in rows if row.numeric]
    widest = max((len(row.numeric) for row in across), default=0)
    is_list = len(across) == 1 and widest > (2 if needs_widths or len(rows[0].cells) == widest else 1)
    is_list |= len(rows) == 1 and not needs_widths
    is_list |= len(across) <= 3 and widest > WIDEST_TABLE
    return _transposed(path, across) if across and is_list else rows


def _ungrouped(cell: str) -> str:
    """Drop a spreadsheet's mark of thousands, where it cannot be a decimal mark."""
    return re.sub(r"\D", "", cell, count=1) if THOUSANDS.fullmatch(cell) else cell


def _without_decimal_commas(path: Path, rows: list[Row], lines: list[tuple[int, str]]) -> list[Row]:
    """`400,02` is one number under one heading and two under two; with no heading, only an index tells."""
    pairs = [row for row in rows if row.numeric]
    texts = dict(lines)
    if len(pairs) < 2 or not all(re.fullmatch(r"\d+(,\d+)?", texts[row.line].strip()) for row in pairs):
        return rows
    headings = [row for row in rows if row.line < pairs[0].line]
    if headings and len(headings[-1].cells) > 1:
        return rows
    if not headings and all(len(row.cells) == 2 for row in pairs):
        if _is_index(np.array([float(row.cells[0]) for row in pairs])):
            return rows
        if not any(row.cells[1].startswith("0") or row.cells[0] == "0" for row in pairs):
            raise InputError(
                f"{path} has {texts[pairs[0].line].strip()} on line {pairs[0].line}, "
                "which could be one number or two. Use decimal points, or add a header line: "
                "center_nm for one, center_nm,fwhm_nm for two."
            )
    return [Row(row.line, [",".join(row.cells)]) for row in rows]


def _transposed(path: Path, rows: list[Row]) -> list[Row]:
    lists = [row.cells if 0 not in row.numeric else ["", *row.cells] for row in rows]
    if len({len(cells) for cells in lists}) > 1:
        raise InputError(f"{path} has rows of different lengths. Write one band on each line.")
    return [Row(rows[-1].line, list(cells)) for cells in zip(*lists, strict=True)]


def _is_index(values: np.ndarray) -> bool:
    return bool(
        values[:2].max() < SHORTEST_NM and (values == np.rint(values)).all() and (np.diff(values) > 0).all()
    )


def _centres_and_widths(path: Path, needs_widths: bool) -> tuple[Column, Column | None]:
    rows = _number_rows(path, needs_widths)
    made_up = rows and [cell for cell in rows[0].cells if cell] in (["0"], ["0", "1"])  # pandas' headings
    if made_up and not any(row.cells == ["0"] for row in rows[1:]):  # unless uncalibrated bands are listed so
        rows = rows[1:]
    patterns = Counter(row.numeric for row in reversed(rows) if row.numeric)
    if not patterns:
        raise InputError(
            f"{path} holds no numbers. Write one band on each line, its centre in nm or micrometres."
        )
    numeric = patterns.most_common(1)[0][0]
    # Titles and headings have no number where the bands do.
    start = next(index for index, row in enumerate(rows) if set(row.numeric) & set(numeric))
    rows, above = rows[start:], rows[:start]
    check_bands(str(path), len(rows))
    if rows[-1].cells[0].lower() in ("total", "sum", "mean", "average"):
        raise InputError(
            f"{path} has `{rows[-1].cells[0]}` on line {rows[-1].line}, which is no band. Remove it."
        )
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    headers = [row.cells for row in above if len(row.cells) == width]
    headings = {column: " ".join(cells[column] for cells in headers[-2:]) for column in numeric}

    def read(column: int) -> Column:
        for row in rows:
            if column not in row.numeric or (width == 1 and len(row.cells) > 1):
                found = " ".join(row.cells)[:40]
                raise InputError(
                    f"{path} has `{found}` on line {row.line}, where a number should be. "
                    "Correct or remove it."
                )
        return Column(
            headings[column], np.array([float(row.cells[column].replace(",", ".")) for row in rows])
        )

    widths = [column for column in numeric if WIDTH_HEADING.search(headings[column])]
    centres = [column for column in numeric if column not in widths]
    for pattern in CENTRE_HEADINGS:
        if named := [column for column in centres if pattern.search(headings[column])]:
            centres = named
            break
    while len(centres) > 1 and _is_index(read(centres[0]).values):
        centres = centres[1:]
    if len(centres) == 2 and not widths and (read(centres[0]).values > 2 * read(centres[1]).values).all():
        widths = [centres.pop()]
    if len(centres) != 1 or (needs_widths and len(widths) > 1):
        raise InputError(
            f"{path} has {len(numeric)} columns of numbers, and which is which is not clear. "
            "Head the columns center_nm and fwhm_nm."
        )
    return read(centres[0]), read(widths[0]) if widths and needs_widths else None


def _centres_nm(path: Path, centres: Column) -> np.ndarray:
    nanometres = in_nanometres(StatedWavelengths(centres.values, centres.heading), str(path))
    if nanometres is None:
        raise InputError(
            f"{path} numbers the bands but gives no wavelengths. List their centres in nm or micrometres."
        )
    return nanometres
