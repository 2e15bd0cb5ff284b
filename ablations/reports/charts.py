"""A heat map and a Pareto front, drawn from plain names and numbers."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator

from ablations.config.glossary import Direction
from ablations.reports.figures import FAINT, INK, Entries, add_legend, finish, wrap

Cell = tuple[str, str]  # row, column

NAME_SIZE = 7.5  # points
MAX_NAMED = 48  # among more points, only those on the front are named


class Dot(NamedTuple):
    name: str
    cost: float
    score: float
    spread: float = 0.0  # drawn on each side of the score
    colour: str = "#0072b2"
    unverified: bool = False  # its cost is


def heat_map_size(rows: int, columns: int) -> tuple[float, float]:
    return max(4.6, 2.0 + 0.62 * columns), max(2.6, 1.0 + 0.36 * rows)


def draw_heat_map(
    axes: Axes,
    rows: Sequence[str],
    columns: Sequence[str],
    values: Mapping[Cell, float],
    *,
    title: str = "",
    row_title: str,
    column_title: str,
    value_title: str,
    direction: Direction = "max",
    show: Callable[[float], str] = "{:.3g}".format,
    min_reach: float | None = None,
    marked: Collection[Cell] = (),
    mark_title: str = "",
) -> None:
    """Draw a heat map with a number in each cell. Blue is good, and the marked cells are framed.

    With `min_reach`, zero is white and the colours reach at least that far to each side.
    """
    grid = np.array([[values.get((row, column), np.nan) for column in columns] for row in rows])
    low, high = min(values.values(), default=0), max(values.values(), default=0)
    if min_reach is not None:
        high = max(high, -low, min_reach) or 1
        low = -high
    name = ("Blues" if min_reach is None else "RdBu") + ("" if direction == "max" else "_r")
    colours, scale = colormaps[name].with_extremes(bad=FAINT), Normalize(low, high)
    edges = np.arange(len(columns) + 1) - 0.5, np.arange(len(rows) + 1) - 0.5
    mesh = axes.pcolormesh(*edges, grid, cmap=colours, norm=scale, edgecolor="white", linewidth=1)
    entries: Entries = []
    for cell, value in values.items():
        y, x = rows.index(cell[0]), columns.index(cell[1])
        ink = "white" if np.dot(colours(scale(value))[:3], (0.3, 0.6, 0.1)) < 0.5 else INK
        axes.text(x, y, show(value), ha="center", va="center", fontsize=8, color=ink, in_layout=False)
        if cell in marked:
            axes.add_patch(Rectangle((x - 0.44, y - 0.41), 0.88, 0.82, fill=False, ec=ink, lw=1.3))
            entries = [(Rectangle((0, 0), 1, 1, fill=False, ec=INK, lw=1.3), mark_title)]
    crowded = max(map(len, columns)) > 9
    slant: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axes.set_xticks(range(len(columns)), map(wrap, columns), **slant)
    axes.set_yticks(range(len(rows)), map(wrap, rows))
    axes.set(title=title, xlabel=column_title, ylabel=row_title, ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    bar = axes.figure.colorbar(mesh, axes.inset_axes((1.03, 0, 0.035, 1)), label=wrap(value_title, 32))
    bar.outline.set_visible(False)
    add_legend(axes, entries)


def pareto_size(dots: int) -> tuple[float, float]:
    return (4.6, 2.6) if dots <= 6 or dots > MAX_NAMED else (6.4, 3.8) if dots <= 16 else (9.0, 5.6)


def cost_axis(axes: Axes, costs: Sequence[float], show: Callable[[float], str], log: bool) -> None:
    if log:
        low, high = min(costs), max(costs)
        room = max(high / low, 2) ** 0.1
        axes.set(xscale="log", xlim=(low / room, high * room))
        subs = (1, 2, 5) if high < 30 * low else (1, 3) if high < 300 * low else (1,)
        axes.xaxis.set_major_locator(LogLocator(subs=subs))
        axes.minorticks_off()
    else:  # from zero, so that a trifling difference in cost looks trifling
        axes.set_xlim(0, 1.2 * max(costs, default=0) or 1)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 4, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: show(value) if value else "0")


def draw_pareto(
    axes: Axes,
    dots: Sequence[Dot],
    *,
    title: str = "",
    cost_title: str,
    score_title: str,
    direction: Direction = "max",
    show_cost: Callable[[float], str] = "{:g}".format,
    spread_title: str = "",
) -> None:
    """Score against cost, with each dot named. Call it last: the names are fitted to the figure's layout."""
    sign, costs = 1 if direction == "max" else -1, [dot.cost for dot in dots]
    front: list[Dot] = []  # the dots that score better than every cheaper one
    for dot in sorted(dots, key=lambda dot: (dot.cost, -sign * dot.score)):
        if not front or sign * dot.score > sign * front[-1].score:
            front.append(dot)
    corners = np.transpose([(dot.cost, dot.score) for dot in front])
    (steps,) = axes.step(*corners, where="post", color=INK, lw=0.9, ls="--")
    entries: Entries = [(steps, "Pareto front")]
    scores, spreads = np.array([dot.score for dot in dots]), np.array([dot.spread for dot in dots])
    colours = [dot.colour for dot in dots]
    axes.vlines(costs, scores - spreads, scores + spreads, colours, alpha=0.45, lw=1)
    faces = ["white" if dot.unverified else dot.colour for dot in dots]
    axes.scatter(costs, scores, 26, faces, edgecolors=colours, zorder=3)
    if spread_title and spreads.any():
        entries.append((axes.plot([], [], "|", color=INK, ms=9, alpha=0.45)[0], spread_title))
    if any(dot.unverified for dot in dots):
        entries.append((axes.plot([], [], "o", mfc="white", mec=INK, ms=5)[0], "unverified cost"))
    cost_axis(axes, costs, show_cost, log=0 < 5 * min(costs) < max(costs))
    axes.margins(y=0.12)
    finish(axes, entries, title=title, xlabel=cost_title, ylabel=wrap(score_title, 36))
    name_dots(axes, dots, front)


def name_dots(axes: Axes, dots: Sequence[Dot], front: Sequence[Dot]) -> None:
    """Write each dot's name in the nearest free position, with a line to it if that is far."""
    figure = cast(Figure, axes.figure)
    ConstrainedLayoutEngine().execute(figure)
    in_points = 72 / figure.dpi
    positions = axes.transData.transform([(dot.cost, dot.score) for dot in dots]) * in_points
    frame = axes.bbox.get_points() * in_points
    centres, halves = positions, np.full_like(positions, 4)  # of the boxes that are taken: [boxes, 2]
    angles = np.array([0, 8, 4, 12, 2, 6, 14, 10, 1, 7, 15, 9, 3, 5, 13, 11]) * math.pi / 8
    ways = np.tile(np.stack([np.cos(angles), np.sin(angles)], 1), (12, 1))  # [candidates, 2]
    gaps = np.repeat(5 + 7 * np.arange(12), len(angles))
    for dot, position in sorted(zip(dots, positions, strict=True), key=lambda pair: pair[0] not in front):
        if len(dots) > MAX_NAMED and dot not in front:
            break
        lines = wrap(dot.name).split("\n")
        half = NAME_SIZE * np.array([0.31 * max(map(len, lines)), 0.62 * len(lines)])
        tried = position + gaps[:, None] * ways + half * np.clip(2 * ways, -1, 1)
        covered = np.clip(half + halves - abs(tried[:, None] - centres), 0, None).prod(2).sum(1)
        overhang = np.clip(frame[0] - tried + half, 0, None) + np.clip(tried + half - frame[1], 0, None)
        best = int(np.argmin(covered + 20 * overhang.sum(1) + gaps / 20))
        centres, halves = np.vstack([centres, tried[best]]), np.vstack([halves, half])
        line = {"arrowstyle": "-", "color": dot.colour, "lw": 0.5, "shrinkA": 0, "shrinkB": 3}
        axes.annotate(
            "\n".join(lines),
            (dot.cost, dot.score),
            tried[best] - position,
            textcoords="offset points",
            arrowprops=line if gaps[best] > gaps[0] else None,
            bbox={"pad": 0.5, "fc": "white", "lw": 0, "alpha": 0.75},
            ha="center",
            va="center",
            fontsize=NAME_SIZE,
            color="black" if dot in front else "#5a6472",
            in_layout=False,
        )
