"""Small text files as people save them: wavelengths, a sensor's bands, and lists of names."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ablations.data.files import units
from ablations.data.files.access import check_bands, existing, read_text, reading
from ablations.data.files.units import StatedWavelengths
from ablations.errors import InputError

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?", re.I)
THOUSANDS = re.compile(r"\d\d?(,\d{3}\.\d+|\.\d{3},\d+|[ \xa0\u202f']\d{3}([.,]\d+)?)")
SKIPPED = re.compile(r'[\s,;"]*|\s*#(\s.*)?|sep=.\s*')  # blank, a comment, or Excel's note
WIDTH_HEADING = re.compile(r"fwhm|width", re.I)
CENTRE_HEADING = re.compile(r"cent(er|re|ral)", re.I)
WAVELENGTH_HEADING = re.compile(r"wave|wvl|^c?wl|lambda", re.I)
ITEM = r"(file|image|img|chip|tile|patch|sample|scene|clip|video)s?"
NAME_HEADING = re.compile(rf"({ITEM}[ _-]?)?(file[ _-]?)?(names?|ids?|paths?)?", re.I)
SPLIT_HEADING = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?|split", re.I)
WIDEST_TABLE = 8  # columns; a few longer rows are lists written across the page


class TextRow(NamedTuple):
    line: int
    cells: list[str]

    @property
    def numeric(self) -> tuple[int, ...]:
        return tuple(column for column, cell in enumerate(self.cells) if NUMBER.fullmatch(cell))


def read_wavelengths(path: str | Path) -> np.ndarray:
    """Band centres in nm, in the file's order: a list, a table with a column of them, or an ENVI header."""
    return _read_bands(existing(path, "data.wavelengths"), needs_widths=False)[0]


def read_band_table(path: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """Band centres and full widths at half maximum, in nm."""
    centres, widths = _read_bands(file := existing(path), needs_widths=True)
    if widths is None:
        raise InputError(f"{file} gives no band widths. Give each band a row of center_nm,fwhm_nm.")
    if (wrong := ~((widths > centres / 10_000) & (widths < centres))).any():
        raise InputError(
            f"{file} gives the band at {centres[wrong][0]:g} nm a width of {widths[wrong][0]:g} nm. "
            "Give positive widths, in the unit of the centres."
        )
    return centres, widths


def read_statistics(path: str | Path, bands: int) -> tuple[np.ndarray, np.ndarray]:
    """Each band's mean and standard deviation as float32, from the columns `mean` and `std`."""
    file = existing(path, "data.statistics")
    lines = _lines(read_text(file).lower())
    rows = _split(file, lines, _separator(lines.values()))
    rows = list(dropwhile(lambda row: "mean" not in row.cells, rows))
    if len(rows) != bands + 1 or "std" not in rows[0].cells:
        raise InputError(f"{file} must have the headings mean and std, then a row for each of {bands} bands.")
    mean, std = np.full((2, bands), np.nan, np.float32)
    for band, (line, cells) in enumerate(rows[1:]):
        with suppress(ValueError):
            named = dict(zip(rows[0].cells, cells, strict=True))
            mean[band], std[band] = float(named["mean"]), float(named["std"])
        if not (np.isfinite(mean[band]) and 0 < std[band] < np.inf):
            raise InputError(f"Line {line} of {file} needs a mean and a std above 0, with decimal points.")
    return mean, std


def read_names(path: str | Path) -> list[str]:
    """The names of a split list, in order, with / between folders."""
    file = existing(path)
    lines = _lines(read_text(file, strict=True))
    if file.suffix.lower() in (".csv", ".tsv"):
        rows = _split(file, lines, _separator(lines.values()) or ",")
    else:  # a comma may be part of a name
        rows = [TextRow(number, [line.strip().strip('"')]) for number, line in lines.items()]
    column = 0
    if table := list(dropwhile(lambda row: len(row.cells) == 1, rows)):  # without its titles
        column, rows = _name_column(file, table[0].cells), table[1:]
    elif rows and (NAME_HEADING.fullmatch(rows[0].cells[0]) or SPLIT_HEADING.fullmatch(rows[0].cells[0])):
        rows = rows[1:]
    names: dict[str, int] = {}
    for line, cells in rows:
        if len(cells) <= column or not cells[column]:
            raise InputError(f"{file} has no name on line {line}. Complete or remove that line.")
        name = cells[column].replace("\\", "/").removeprefix("./")
        if names.setdefault(name, line) != line:
            raise InputError(f"{file} lists {name} on lines {names[name]} and {line}. Keep one.")
    if not names:
        raise InputError(f"{file} lists no names. Write one on each line.")
    return list(names)


def _name_column(path: Path, headings: list[str]) -> int:
    if headings == ["", "0"]:  # what pandas writes for a list
        return 1
    columns = [column for column, cell in enumerate(headings) if cell and NAME_HEADING.fullmatch(cell)]
    columns = [column for column in columns if headings[column].lower() != "id"] or columns
    if len(columns) != 1:
        raise InputError(f"{path} has several columns. Keep only the names, or head their column `name`.")
    return columns[0]


def _lines(text: str) -> dict[int, str]:
    return {number: line for number, line in enumerate(text.split("\n"), 1) if not SKIPPED.fullmatch(line)}


def _separator(lines: Collection[str]) -> str | None:
    """The mark that most lines have. Commas come last, since they may be decimal."""
    common = (mark for mark in "\t;|," if 2 * sum(mark in line.strip() for line in lines) > len(lines))
    return next(common, None)


def _split(path: Path, lines: dict[int, str], separator: str | None) -> list[TextRow]:
    rows = []
    with reading(path):
        for number, line in lines.items():
            if separator:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            else:
                cells = re.split(r"\s+(?![\s(\[])", line.strip())  # (nm) stays with its heading
            cells = [cell.strip().strip("\"'") for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            rows.append(TextRow(number, cells))
    return [row for row in rows if row.cells]


def _band_rows(path: Path, needs_widths: bool) -> list[TextRow]:
    """A row for each band, beneath any titles and headings."""
    text = re.sub(rf"(?<=\d)[ \xa0]?{units.LENGTH_UNIT}\b", "", read_text(path), flags=re.I)
    # An ENVI header, or a list as Python or MATLAB prints it, perhaps over many lines.
    lists = re.findall(r"(?m)^([^\n={\[]*?)=?[ \t]*[{\[]([-+\d\s.,;eE]+)[}\]]", text)
    named = [pair for pair in lists if WAVELENGTH_HEADING.search(pair[0]) or WIDTH_HEADING.search(pair[0])]
    if named or (len(lists) == 1 and not re.search(r"\d", text.replace(lists[0][1], ""))):
        across = [TextRow(1, [key, *re.findall(r"[^\s,;]+", body)]) for key, body in named or lists]
        return _transposed(path, across)
    lines = _lines(text)
    with_digits = [line for line in lines.values() if re.search(r"\d", line)]
    separator = _separator(with_digits)
    if separator == "," and all(re.fullmatch(r"\s*(\d+(,\d+)?\s+)+\d+,\d+\s*", line) for line in with_digits):
        separator = None  # decimal commas between spaces
    rows = _split(path, lines, separator)
    for _, cells in rows:  # drop a spreadsheet's mark of thousands, where it cannot be a decimal mark
        cells[:] = [re.sub(r"\D", "", cell, count=1) if THOUSANDS.fullmatch(cell) else cell for cell in cells]
    if separator == "," and not needs_widths and _commas_are_decimal(path, rows, lines):
        rows = [TextRow(line, [",".join(cells)]) for line, cells in rows]
    across = [row for row in rows if row.numeric]
    widest = max((len(row.numeric) for row in across), default=0)
    is_list = len(across) == 1 and widest > (2 if needs_widths or len(rows[0].cells) == widest else 1)
    is_list |= len(rows) == 1 and not needs_widths
    is_list |= len(across) <= 3 and widest > WIDEST_TABLE
    return _transposed(path, across) if across and is_list else rows


def _commas_are_decimal(path: Path, rows: list[TextRow], lines: dict[int, str]) -> bool:
    """`400,02` is one number under one heading and two under two; with no heading, only an index tells."""
    pairs = [row for row in rows if row.numeric]
    if len(pairs) < 2 or not all(re.fullmatch(r"\d+(,\d+)?", lines[row.line].strip()) for row in pairs):
        return False
    if headings := rows[: rows.index(pairs[0])]:
        return len(headings[-1].cells) == 1
    if any(len(row.cells) != 2 for row in pairs):
        return True
    if _is_index(np.array([float(row.cells[0]) for row in pairs])):
        return False
    if any(row.cells[1].startswith("0") or row.cells[0] == "0" for row in pairs):
        return True
    raise InputError(
        f"{path} has {','.join(pairs[0].cells)} on line {pairs[0].line}, which could be one number or two. "
        "Use decimal points, or add a header line: center_nm for one, center_nm,fwhm_nm for two."
    )


def _transposed(path: Path, rows: list[TextRow]) -> list[TextRow]:
    lists = [row.cells if 0 not in row.numeric else ["", *row.cells] for row in rows]
    if len({len(cells) for cells in lists}) > 1:
        raise InputError(f"{path} has rows of different lengths. Write one band on each line.")
    return [TextRow(rows[-1].line, list(cells)) for cells in zip(*lists, strict=True)]


def _is_index(values: np.ndarray) -> bool:
    return values[:2].max() < units.SHORTEST_NM and not (values % 1).any() and all(np.diff(values) > 0)


def _read_bands(path: Path, needs_widths: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The centres in nm, and the widths if they are needed and there are any."""
    rows = _band_rows(path, needs_widths)
    made_up = rows and [cell for cell in rows[0].cells if cell] in (["0"], ["0", "1"])  # pandas' headings
    if made_up and not any(row.cells == ["0"] for row in rows[1:]):  # unless uncalibrated bands are listed so
        rows = rows[1:]
    if not (patterns := Counter(row.numeric for row in reversed(rows) if row.numeric)):
        raise InputError(f"{path} holds no numbers. List one band centre on each line, in nm or micrometres.")
    numeric = patterns.most_common(1)[0][0]
    # Titles and headings have no number where the bands do.
    start = next(index for index, row in enumerate(rows) if set(row.numeric) & set(numeric))
    rows, above = rows[start:], rows[:start]
    check_bands(str(path), len(rows))
    if (last := rows[-1].cells[0]).lower() in ("total", "sum", "mean", "average"):
        raise InputError(f"{path} has `{last}` on line {rows[-1].line}, which is no band. Remove it.")
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    headers = [row.cells for row in above if len(row.cells) == width][-2:]
    headings = {column: " ".join(cells[column] for cells in headers if column < width) for column in numeric}

    def read(column: int) -> np.ndarray:
        for row in rows:
            if column not in row.numeric or row.numeric[-1] >= width or 1 == width < len(row.cells):
                found = f"`{' '.join(row.cells)[:40]}` on line {row.line}"
                raise InputError(f"{path} has {found}, where a number should be. Correct or remove it.")
        return np.array([float(row.cells[column].replace(",", ".")) for row in rows])

    def headed(pattern: re.Pattern, columns: Collection[int]) -> list[int]:
        return [column for column in columns if pattern.search(headings[column])]

    widths = headed(WIDTH_HEADING, numeric)
    centres = [column for column in numeric if column not in widths]
    centres = headed(CENTRE_HEADING, centres) or headed(WAVELENGTH_HEADING, centres) or centres
    while len(centres) > 1 and _is_index(read(centres[0])):
        centres = centres[1:]
    if len(centres) == 2 and not widths and (read(centres[0]) > 2 * read(centres[1])).all():
        widths = [centres.pop()]
    if len(centres) != 1 or (needs_widths and len(widths) > 1):
        raise InputError(
            f"{path} has {len(numeric)} columns of numbers, and which is which is not clear. "
            "Head the columns center_nm and fwhm_nm."
        )
    stated = StatedWavelengths(read(centres[0]), headings[centres[0]])
    if (centres_nm := units.in_nanometres(stated, str(path))) is None:
        raise InputError(f"{path} only numbers the bands. List their centres in nm or micrometres.")
    if not (widths and needs_widths):
        return centres_nm, None
    factor = units.nanometres_per_unit(stated.values)
    for unit, nanometres in ((units.NANOMETRES, 1.0), (units.MICROMETRES, 1e3)):
        # One unit for both columns says no more than the centres' size does, and may be wrong.
        if headed(re.compile(rf"(?<![a-z]){unit}(?![a-z])", re.I), centres + widths) == widths:
            factor = nanometres
    return centres_nm, np.round(read(widths[0]) * factor, 6)
