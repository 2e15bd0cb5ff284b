"""What all plots share: style, formats, legends and bands. Each stands alone, so a paper can take one."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from ablations.grouping import grouped
from ablations.store.files import atomically

INK, FAINT, MARGIN = "#30363f", "#e6e9ed", "#edf1f6"
STYLE: Any = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#aab1bb",
    "axes.labelcolor": INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,  # and not bold: embedding a second font in the PDF takes a fifth of a plot's time
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "grid.color": FAINT,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",  # real text, in any script that the reader's fonts have
    "svg.hashsalt": "attn-arms",  # the same runs give the same page
    "text.color": INK,
    "text.parse_math": False,
    "text.usetex": False,
    "xtick.color": INK,
    "ytick.color": INK,
}
SAVING: dict[str, Any] = {  # without dates, so that the same runs give the same files
    "svg": {"metadata": {"Date": None, "Creator": None}},
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {"dpi": 200, "pil_kwargs": {"compress_level": 3}},
}
SIZE = 4.6, 2.6  # inches, before the legend
MAX_IN_LEGEND, MAX_BANDS = 16, 8
MARKER: dict[str, Any] = {"marker": "o", "ms": 4}  # on a line
BAND_ENTRY = Patch(color=INK, alpha=0.15, lw=0), "± 1 s.d."  # of a legend

Size = tuple[float, float]
Entries = list[tuple[Any, str]]  # of a legend


class Plot(NamedTuple):
    svg: bytes
    pdf: bytes
    png: bytes


@contextmanager
def our_style() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # on the page, the browser draws the text
        yield


def build(draw: Callable[..., None], *arguments: object, size: Size = SIZE, panels: int = 1) -> Figure:
    """Make a figure in our style. `draw` gets the axes, or an array of them if there are several panels."""
    with our_style():
        figure = Figure(size, dpi=72)
        FigureCanvasSVG(figure)
        draw(figure.subplots(1, panels), *arguments)
        ConstrainedLayoutEngine().execute(figure)  # as the figure's own, it would run for every format
    return figure


def render(draw: Callable[..., None], *arguments: object, **layout: Any) -> Plot:
    figure, images = build(draw, *arguments, **layout), {kind: io.BytesIO() for kind in Plot._fields}
    with our_style():
        for kind, image in images.items():
            figure.savefig(image, format=kind, **SAVING[kind])
    return Plot(*(image.getvalue() for image in images.values()))


class Drawing:
    """A plot with a title, which is drawn when it is first needed. The other arguments are `build`'s."""

    def __init__(self, title: str, draw: Callable[..., None], *arguments: object, **layout: Any) -> None:
        self.title, self.draw, self.arguments, self.layout = title, draw, arguments, layout
        self.is_wide, self.caption = layout.get("size", SIZE)[0] > 7, ""

    @cached_property
    def plot(self) -> Plot:
        return render(self.draw, *self.arguments, **self.layout)

    @property
    def source(self) -> str:
        """For an image inside a page."""
        return f"data:image/svg+xml;base64,{base64.b64encode(self.plot.svg).decode()}"

    def save(self, folder: Path, name: str) -> None:
        for kind in ("pdf", "png"):
            with atomically(folder / f"{name}.{kind}") as temporary:
                temporary.write_bytes(getattr(self.plot, kind))

    def figure(self) -> Figure:
        """A Matplotlib figure for the user to restyle. It lays itself out anew whenever it is drawn."""
        figure = build(self.draw, *self.arguments, **self.layout)
        figure.set_layout_engine("constrained")
        return figure


def wrap(label: str, width: int = 24) -> str:
    """Wrap a label to at most three lines. Any part may tell it from the next, so it is seldom cut."""
    return textwrap.fill(label, width, max_lines=3, placeholder="…")


def shortened(entries: Entries) -> Entries:
    """The names that start with one word share an entry, and what is still too many is counted."""
    kept = [
        (alike[len(alike) // 2][0], f"{word} … ({len(alike)} arms)" if len(alike) > 1 else alike[0][1])
        for word, alike in grouped((entry[1].partition(" ")[0], entry) for entry in entries).items()
    ]
    if len(kept) > MAX_IN_LEGEND:
        kept[MAX_IN_LEGEND - 1 :] = [(Line2D([], [], ls=""), f"{len(kept) - MAX_IN_LEGEND + 1} more")]
    return kept


def add_legend(axes: Axes, entries: Entries) -> None:
    """Add a legend from explicit entries: Matplotlib would drop a label that starts with `_`."""
    if entries := shortened(entries) if len(entries) > MAX_IN_LEGEND else entries:
        figure = cast(Figure, axes.figure)
        labels = [wrap(label, 30) for _, label in entries]
        longest = max(map(len, "\n".join(labels).split("\n")))
        columns = max(1, int(15 * figure.get_figwidth()) // (longest + 6))
        handles = [handle for handle, _ in entries]
        legend = figure.legend(
            handles, labels, loc="outside lower center", ncols=columns, handlelength=1.8, columnspacing=1.2
        )
        figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def finish(axes: Axes, entries: Entries, **settings: Any) -> None:
    """Give a plot its grid and legend, and the `settings` of `Axes.set`."""
    axes.set(**settings)
    axes.grid(axis="y")
    add_legend(axes, entries)


def tick_at(axes: Axes, values: Sequence[float]) -> None:
    axes.set_xticks(values, [f"{value:g}" for value in values])
    axes.minorticks_off()


def draw_levels(axes: Axes, levels: Mapping[str, float], sign: int) -> Entries:
    """The simple references as level lines. One that lies far off the axis is only in the legend."""
    low, high = sorted(sign * limit for limit in axes.get_ylim())
    entries: Entries = []
    for index, (name, level) in enumerate(levels.items()):
        if sign * level < low - (high - low):
            arrow = Line2D([], [], ls="", marker="v" if sign > 0 else "^", color=INK, ms=4)
            entries.append((arrow, f"{name}: {level:.3g}"))
        else:
            entries.append((axes.axhline(level, color=INK, lw=0.9, ls=(0, (1 + 2 * index, 2))), name))
    return entries


def mean_and_std(points: ArrayLike) -> np.ndarray:
    """Each x in rising order, with the mean and standard deviation of its y: [n, 2] -> [3, distinct x]."""
    x, y = np.reshape(points, (-1, 2)).T
    x, index, counts = np.unique(x, return_inverse=True, return_counts=True)
    mean = np.bincount(index, y) / counts
    variance = np.bincount(index, (y - mean[index]) ** 2) / np.maximum(counts - 1, 1)
    return np.stack([x, mean, np.sqrt(variance)])


def draw_band(axes: Axes, curve: np.ndarray, colour: str, banded: bool = True, **style: Any) -> Line2D:
    """A curve from `mean_and_std`, with one standard deviation on each side."""
    x, mean, std = curve
    if banded:
        axes.fill_between(x, mean - std, mean + std, color=colour, alpha=0.15, lw=0)
    return axes.plot(x, mean, color=colour, lw=1.5, **MARKER | style)[0]
