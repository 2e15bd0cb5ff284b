"""Wavelengths in nanometres, whatever unit they came in."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ablations.errors import InputError

SHORTEST_NM, LONGEST_NM = 100, 30_000
NANOMETRES = r"(?:nm|nanomet(?:er|re)s?)"
MICROMETRES = r"(?:[uµμ\ufffd]m|microns?|micromet(?:er|re)s?)"  # a Windows µ decodes as \ufffd
LENGTH_UNIT = rf"(?:{NANOMETRES}|{MICROMETRES})"
RARE_UNITS = {"angstrom": 0.1, "millimet|mm$": 1e6, "centimet": 1e7}  # in nanometres


class StatedWavelengths(NamedTuple):
    """Wavelengths as a file states them. They are unchecked, since the user's list may replace them."""

    values: Sequence[Any] | np.ndarray
    unit: str = ""


def nanometres_per_unit(values: Any) -> float:
    """The unit, told by the values' size: headers often state the wrong one or none."""
    middle = np.median(values)
    return 1e9 if middle < 1e-4 else 1e3 if middle < SHORTEST_NM else 1.0


def in_nanometres(stated: StatedWavelengths, where: str, bad_bands: Sequence[int] = ()) -> np.ndarray | None:
    """None if the values only number the bands. An uncalibrated band has 0, and so may a bad one."""
    fix = "List each band's centre, in nm or micrometres, in the file that data.wavelengths names."
    keys = ("data.wavelengths",)
    unit = stated.unit.strip().lower()
    if re.search(r"wavenumber|hz|cm", unit):
        raise InputError(f"{where} gives its bands in {stated.unit}. {fix}", keys)
    try:
        # By way of text, float32 400.02 stays 400.02.
        values = np.asarray(stated.values).ravel().astype(str).astype(np.float64)
    except ValueError as error:
        raise InputError(f"{where} has a wavelength that is not a number ({error}). {fix}", keys) from error
    bad = np.isin(np.arange(len(values)), bad_bands)
    calibrated = values[(values > 0) & (~bad | bad.all())]
    counts_bands = len(values) > 1 and values[0] in (0, 1) and (np.diff(values) == 1).all()
    if unit == "index" or counts_bands or not calibrated.size:
        return None
    rare = [factor for name, factor in RARE_UNITS.items() if re.match(name, unit)]
    believed = rare and np.median(calibrated) * rare[0] <= LONGEST_NM
    nanometres = np.round(values * (rare[0] if believed else nanometres_per_unit(calibrated)), 6)
    unknown = ~((nanometres >= SHORTEST_NM) & (nanometres <= LONGEST_NM))
    wrong = unknown & ~bad & (values != 0)
    if wrong.any():
        band = int(wrong.argmax())
        raise InputError(
            f"{where} gives band {band} (from 0) the wavelength {values[band]:g}, which in the list's unit "
            f"is outside {SHORTEST_NM} to {LONGEST_NM:,} nm. {fix}",
            keys,
        )
    return np.where(unknown, 0, nanometres)


def from_band_names(names: Sequence[str | None]) -> StatedWavelengths | None:
    """From names such as `412.5 Nanometers`, `Band 3 (0.41 um)` or a bare `412.5`."""
    pattern = re.compile(rf"(\d+(?:\.\d+)?) ?{LENGTH_UNIT}(?![a-z])|^(\d+\.\d+|[3-9]\d\d|[12]\d\d\d)$", re.I)
    matches = [match for name in names if (match := pattern.search((name or "").strip()))]
    if not matches or len(matches) < len(names):
        return None
    values = [match[1] or match[2] for match in matches]
    are_years = all(re.fullmatch(r"(19|20)\d\d", match[0]) for match in matches)
    return None if are_years else StatedWavelengths(values)
