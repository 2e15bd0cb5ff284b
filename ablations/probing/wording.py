"""A probe's findings in words, the same in the terminal and on the page."""

from math import isnan
from statistics import fmean

from ablations.probing.result import Measurement, PerLayer, ProbeResult
from ablations.probing.settings import name_of, spelled
from ablations.reports.wording import counted

COLUMNS = ("tile", "select", "keep", "topk", "density", "mass_recall", "error", "error_high", "speedup")
CLEARLY_FASTER = 1.15  # timings move by about this much between runs


def number(value: float) -> str:
    return "n/a" if isnan(value) else f"{value:.3f}" if abs(value) >= 0.01 or not value else f"{value:.1e}"


def cells(trial: Measurement) -> list[str]:
    tile, select, keep, topk = trial.setting
    figures = map(number, (trial.density, fmean(trial.recalls), trial.error, trial.error_high))
    speed = f"{trial.speedup:.2f}" if trial.speedup >= 1 else f"slower {trial.speedup:.2f}"
    return [spelled(tile), name_of(select), f"{keep:g}", str(topk), *figures, speed]


def describe(found: ProbeResult, trial: Measurement) -> str:
    tile, select, _, topk = trial.setting
    return f"{topk} of {found.layout.tiles(tile)} tiles of {spelled(tile)}, chosen by {name_of(select)}"


def headline(found: ProbeResult) -> str:
    if trial := found.chosen:
        return f"The cheapest setting within an error of {found.max_error:g} keeps {describe(found, trial)}."
    if found.inputs < 2:
        return "One input is too few for an interval, so no setting is chosen."
    return f"No setting stays within an error of {found.max_error:g}."


def detail(found: ProbeResult) -> str:
    trial = found.chosen or found.best_sparse
    if trial is None:
        return ""
    opening = "It" if found.chosen else f"The least error is with {describe(found, trial)}. That"
    bound = "" if isnan(trial.error_high) else f" (up to {number(trial.error_high)})"
    speed = (
        f"is {trial.speedup:.2f} times as fast as dense attention"
        if trial.speedup >= 1
        else f"is slower than dense attention, and takes {1 / trial.speedup:.2f} times as long"
    )
    return (
        f"{opening} computes {trial.density:.0%} of the token pairs, for an error of {number(trial.error)}"
        f"{bound}. On this device and at these shapes it {speed}.{faster_rival(found, trial)}"
    )


def faster_rival(found: ProbeResult, chosen: Measurement) -> str:
    """A sentence on a clearly faster setting, if there is one: larger tiles are cheaper to gather."""
    fastest = max(found.tolerable, key=lambda trial: trial.speedup, default=chosen)
    if fastest.speedup < max(1, CLEARLY_FASTER * chosen.speedup):
        return ""
    return (
        f" The fastest within that error keeps {describe(found, fastest)}, "
        f"and is {fastest.speedup:.2f} times as fast as dense attention."
    )


def per_layer_detail(found: ProbeResult, shared: PerLayer) -> str:
    _, low, high = shared.difference
    if isnan(low):
        verdict = "That is too little for an interval."
    else:
        judged = "better" if high < 0 else "worse" if low > 0 else "not clearly better or worse"
        verdict = f"That is {judged}: the difference's 95% interval is {low:+.2g} to {high:+.2g}."
    return (
        f"With a share for each layer at the same density, the error is {number(shared.error)} against "
        f"{number(fmean(shared.even_errors))}, on the {counted(len(shared.errors), 'input')} that did not "
        f"set the shares. {verdict}"
    )
