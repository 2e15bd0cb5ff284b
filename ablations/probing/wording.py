"""A probe's findings in words, the same in the terminal and on the page."""

from math import isnan
from statistics import fmean

from ablations.console import counted
from ablations.probing.result import Measurement, PerLayer, ProbeResult, TextMeasurement, interval
from ablations.probing.settings import WINDOW, name_of, spelled

CLEARLY_FASTER = 1.15  # timings move by about this much between runs


def number(value: float) -> str:
    return "n/a" if isnan(value) else f"{value:.3f}" if abs(value) >= 0.01 or not value else f"{value:.1e}"


def cells(trial: Measurement) -> dict[str, str]:
    """A row of the table, by column."""
    (tile, select, keep, topk, _), speedup = trial.setting, f"{trial.speedup:.2f}"
    row = {"tile": spelled(tile), "select": name_of(select)}
    if not isinstance(trial, TextMeasurement):
        row |= {"keep": f"{keep:g}", "topk": str(topk)}
        row |= {name: number(value) for name, value in trial.row().items() if name not in row}
        return row | {"speedup": speedup if trial.speedup >= 1 else f"slower {speedup}"}
    row |= {"select": "window" if select == WINDOW else name_of(select), "topk": str(topk)}
    rises = {"text": interval(trial.errors), "quoted": interval(trial.quoted_errors)}
    for loss, (name, (mean, _, high)) in zip(trial.losses, rises.items(), strict=True):
        row |= {name: f"{loss:.3f}", f"{name}_rise": f"{mean:+z.3f} ± {high - mean:.3f}"}
    row["speedup"] = speedup
    shown = ("select", "text", "quoted") if select == "dense" else row
    return {name: cell if name in shown else "" for name, cell in row.items()}


def describe(found: ProbeResult, trial: Measurement) -> str:
    tile, select, _, topk, _ = trial.setting
    if not found.layout.grid:
        return f"{topk} tiles of {tile[0]} tokens, chosen by {name_of(select)}"
    return f"{topk} of {found.layout.tiles(tile)} tiles of {spelled(tile)}, chosen by {name_of(select)}"


def headline(found: ProbeResult) -> str:
    within = f"within an error of {found.max_error:g}"
    if not found.layout.grid:
        within = f"within {found.max_error:g} nats of dense attention on both losses"
    if found.chosen:
        return f"The cheapest setting {within} keeps {describe(found, found.chosen)}."
    if found.inputs < 2:
        return "One input is too few for an interval, so no setting is chosen."
    return f"No setting is shown to stay {within}."


def detail(found: ProbeResult) -> str:
    if not (found.chosen or found.layout.grid):
        return "Try a larger --keep or smaller --tiles. More documents narrow the intervals."
    if not (trial := found.chosen or found.best_sparse):
        return ""
    text = "It" if found.chosen else f"The least error is with {describe(found, trial)}. That"
    text += f" computes {trial.setting.density:.0%} of the token pairs"
    if found.layout.grid:
        text += f", for an error of {number(trial.error)}"
        text += "" if isnan(trial.error_high) else f" (up to {number(trial.error_high)})"
    text += f". On this device and at these shapes it {speed(trial)}."
    fastest = max(found.tolerable, key=lambda trial: trial.speedup, default=trial)
    if fastest.speedup >= max(1, CLEARLY_FASTER * trial.speedup):  # larger tiles are cheaper to gather
        text += f" The fastest within that error keeps {describe(found, fastest)}, and {speed(fastest)}."
    return text


def speed(trial: Measurement) -> str:
    if trial.speedup >= 1:
        return f"is {trial.speedup:.2f} times as fast as dense attention"
    return f"is slower than dense attention, and takes {1 / trial.speedup:.2f} times as long"


def per_layer_detail(layers: PerLayer) -> str:
    _, low, high = layers.difference
    verdict = "better" if high < 0 else "worse" if low > 0 else "not clearly better or worse"
    verdict += f": the difference's 95% interval is {low:+.2g} to {high:+.2g}"
    return (
        f"With a top-k for each layer at the same density, the error is {number(layers.error)} against "
        f"{number(fmean(layers.even_errors))}, on the {counted(len(layers.errors), 'input')} that did not "
        f"set those values. That is {'too little for an interval' if isnan(low) else verdict}."
    )
