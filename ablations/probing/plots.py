"""A probe's figures, drawn as a study's are."""

from dataclasses import replace
from functools import partial
from math import isfinite

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ablations.probing.result import Measurement, ProbeResult
from ablations.probing.wording import number
from ablations.reports import figures
from ablations.reports.charts import Dot, draw_heat_map, draw_pareto, heat_map_size, pareto_size
from ablations.reports.colours import PALETTE
from ablations.reports.figures import Drawing


def percent_kept(trial: Measurement) -> str:
    return f"{100 * trial.setting.keep:g}%"


def families(found: ProbeResult) -> dict[str, str]:
    """A colour for each pair of tile and selector."""
    names = dict.fromkeys(trial.setting.family for trial in found.trials)
    return {name: PALETTE[index % len(PALETTE)] for index, name in enumerate(names)}


def heat_map(found: ProbeResult, trials: list[Measurement], column: str, title: str) -> Drawing:
    rows = list(families(found))
    columns = list(dict.fromkeys(map(percent_kept, sorted(found.trials, key=lambda one: one.setting.keep))))
    draw = partial(
        draw_heat_map,
        row_title="tile and selector",
        column_title="fraction of the tiles kept",
        value_title=found.measure if column == "error" else "rise of the loss on quotes",
        direction="min",
        show=number,
        marked=[(found.chosen.setting.family, percent_kept(found.chosen))] if found.chosen else [],
        mark_title=f"the cheapest within {found.max_error:g}",
    )
    values = {(trial.setting.family, percent_kept(trial)): trial.row()[column] for trial in trials}
    return Drawing(title, draw, rows, columns, values, size=heat_map_size(len(rows), len(columns)))


def draw_costs(axes: Axes, found: ProbeResult, trials: list[Measurement]) -> None:
    """Plot error against density, with a named line for each tile and selector."""
    dots, trials = [], sorted(trials, key=lambda one: one.setting.density)
    for family, colour in families(found).items():
        line = [one for one in trials if one.setting.family == family]
        densities, errors = [one.setting.density for one in line], [one.error for one in line]
        axes.plot(densities, errors, color=colour, lw=1, alpha=0.45)
        for trial in line:
            name = f"{family} {percent_kept(trial)}" if trial is line[0] else percent_kept(trial)
            spread = trial.error_high - trial.error if found.inputs > 1 else 0
            dots.append(Dot(name, trial.setting.density, trial.error, spread, colour))
    # Fitted to the dots, which a generous tolerance would otherwise flatten.
    ends = [0, *(dot.score + side * dot.spread for dot in dots for side in (-1, 1))]
    axes.set_ylim(min(ends), 1.12 * max(ends) or 1)
    axes.axhspan(0, found.max_error, color=figures.MARGIN, zorder=0)
    axes.annotate(f"  within {found.max_error:g}", (0, 0), xycoords=axes.get_yaxis_transform(), va="bottom")
    draw_pareto(
        axes,
        dots,
        cost_title="density: the fraction of token pairs computed",
        score_title=found.measure,
        direction="min",
        show_cost="{:.0%}".format,
        spread_title="95% interval over inputs",
    )


def draw_recalls(axes: Axes, found: ProbeResult, family: str) -> None:
    """Plot mass recall by layer, for each kept fraction of one tile and selector."""
    trials = [trial for trial in found.trials if trial.setting.family == family]
    entries = []
    for index, trial in enumerate(trials):
        layers = range(1, len(trial.recalls) + 1)
        (line,) = axes.plot(layers, trial.recalls, "o-", color=PALETTE[index % len(PALETTE)], lw=1.5, ms=3.5)
        entries.append((line, f"keep {percent_kept(trial)}"))
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    figures.finish(axes, entries, title=family, xlabel="layer", ylabel="mass recall", ylim=(0, 1.03))


def draw_layer_topk(axes: Axes, found: ProbeResult, base: Measurement, topk: list[int]) -> None:
    bars = axes.bar(range(1, len(topk) + 1), topk, 0.7, color=PALETTE[0])
    even = axes.axhline(base.setting.topk, color=figures.INK, lw=0.9, ls="--")
    tiles = found.layout.tiles(base.setting.tile)
    axes.set(title=base.setting.family, xlabel="layer", ylabel=f"tiles kept, of {tiles}", ylim=(0, tiles))
    for axis, ticks in (axes.xaxis, 12), (axes.yaxis, 5):
        axis.set_major_locator(MaxNLocator(ticks, integer=True))
    entries = [(bars, "a top-k for each layer"), (even, "one top-k for all")]
    figures.finish(axes, entries, xlim=(0.4, len(topk) + 0.6))


def illustrate(found: ProbeResult) -> dict[str, Drawing]:
    """The probe's plots, by the stems of their files."""
    plots = {}
    if not found.layout.grid:  # dense attention's rises are 0
        found = replace(found, trials=found.trials[1:])
    if trials := [trial for trial in found.trials if isfinite(trial.error)]:
        plots["heat-map"] = heat_map(found, trials, "error", "Error by tile, selector and fraction kept")
        if not found.layout.grid:
            return plots | {"quoted": heat_map(found, trials, "quoted_error", "The same on quoted spans")}
        size = pareto_size(len(trials))
        plots["pareto"] = Drawing("Error against density", draw_costs, found, trials, size=size)
    family = (found.best_sparse or found.trials[0]).setting.family
    plots["mass-recall"] = Drawing("Mass recall by layer", draw_recalls, found, family)
    if layers := found.per_layer:
        title = "Tiles kept in each layer"
        plots["layer-shares"] = Drawing(title, draw_layer_topk, found, layers.base, layers.topk)
    return plots
