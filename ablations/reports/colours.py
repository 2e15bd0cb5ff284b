"""One colour for each arm, the same on the page and on the dashboard. A built-in arm always has its own."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex, to_rgb

from ablations.grouping import distinct, grouped
from ablations.store.study import Study

GREY = "#55606e"
# Okabe and Ito's colours and then Paul Tol's, which colour-blind readers can tell apart.
BLUE, RED, GREEN, PINK, ORANGE, SKY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
INDIGO, WINE, OLIVE, SAND, BLACK = "#332288", "#882255", "#999933", "#ddcc77", "#000000"
PALETTE = [BLUE, RED, GREEN, PINK, ORANGE, SKY, INDIGO, WINE, OLIVE, BLACK, SAND, "#bbbbbb"]
ARM_COLOURS = {
    "less": GREY,
    "full": BLUE,
    "additive": RED,
    "axial": GREEN,
    "mean": PINK,
    "sparse": ORANGE,
    "linear": SKY,
    "mixer": INDIGO,
    "bands": WINE,
    "patches": OLIVE,
    "none": SAND,
    # The video task's, which never meet those above.
    "window": GREY,
    "dense": BLUE,
    "ltm": RED,
    "ltm_only": ORANGE,
    "random": PINK,
}


def family_of(label: str) -> str:
    """`sparse topk=2` -> `sparse`. A name that a user gave stands for itself."""
    return label.partition("=")[0].rpartition(" ")[0] if "=" in label and " " in label else label


def shades(colour: str, count: int) -> list[str]:
    """That many shades of a colour, from light to dark."""
    rgb = np.array(to_rgb(colour))
    mixes = np.linspace(0.5, -0.55, count) if count > 1 else [0]
    return [to_hex(tuple(rgb + mix * (1 - rgb if mix > 0 else rgb))) for mix in mixes]


def assign_colours(study: Study) -> dict[str, str]:
    """The settings of a built-in arm get shades of its colour. Those of a user's may be unlike models."""
    labels = distinct(run.label for run in study.runs)
    families = grouped(
        (family_of(label) if family_of(label) in ARM_COLOURS else label, label) for label in labels
    )
    colours = {name: ARM_COLOURS[name] for name in families if name in ARM_COLOURS}
    if GREY not in colours.values():
        colours |= {
            name: GREY for name in families if name == study.plan.baseline and name not in ARM_COLOURS
        }
    others = [name for name in families if name not in colours]
    free = [colour for colour in PALETTE if colour not in colours.values()]
    if len(others) > len(free):
        free = [to_hex(colormaps["viridis"](position)) for position in np.linspace(0, 0.92, len(others))]
    colours |= zip(others, free, strict=False)
    return {
        label: shade
        for name, labels in families.items()
        for label, shade in zip(labels, shades(colours[name], len(labels)), strict=True)
    }
