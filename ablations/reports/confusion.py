"""Each arm's confusion matrix, over its seeds."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib.axes import Axes

from ablations.console import printable
from ablations.errors import InputError
from ablations.reports.figures import wrap
from ablations.reports.findings import Finding
from ablations.store.confusion import read_confusion

MOST_ARMS, MOST_CLASSES = 4, 40


def pooled_confusions(finding: Finding) -> tuple[list[str], dict[str, np.ndarray]]:
    """The classes, and the summed counts of the first arms that have any."""
    classes: list[str] = []
    pooled: dict[str, np.ndarray] = {}
    for arm in finding.arms[:MOST_ARMS]:
        for run in arm.finished.values():
            with suppress(InputError):  # not every run has one
                confusion = read_confusion(run.folder)
                classes = classes or confusion.classes
                if confusion.classes == classes and len(classes) <= MOST_CLASSES:
                    pooled[arm.label] = pooled.get(arm.label, 0) + np.array(confusion.counts)
    return list(map(printable, classes)), pooled


def draw_confusions(panels: Axes | Sequence[Axes], classes: list[str], pooled: dict[str, np.ndarray]) -> None:
    row = [panels] if isinstance(panels, Axes) else list(panels)
    for axes, (label, counts) in zip(row, pooled.items(), strict=True):
        shares = counts / counts.sum(1, keepdims=True).clip(min=1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        axes.set(title=wrap(label), xticks=[], yticks=[], xlabel="predicted, in the same order")
        axes.spines[:].set_visible(True)
    row[0].set_yticks(range(len(classes)), [name[:30] for name in classes], fontsize=7)
    row[0].tick_params(length=0)
