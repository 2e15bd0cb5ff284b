"""Time and memory of the four arms against bands and patches, drawn into `runs/scaling.png`."""

from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

from ablations.reports.colours import GREY, PALETTE
from ablations.training.memory import PeakMemory
from benchmarks.arms import COMPARED, passes, small_arm
from benchmarks.timing import Row, interleaved_medians, milliseconds, stamp

PICTURE = Path("runs/scaling.png")
BATCH = {"cpu": 1, "cuda": 16}
# (bands, patches along a side), and the axis's values
SERIES = {
    "bands (16 patches)": [(bands, 4, bands) for bands in (10, 25, 50, 100, 200, 400)],
    "patches (30 bands)": [(30, side, side**2) for side in (2, 4, 8, 12, 16)],
}


def costs(bands: int, side: int, device: torch.device) -> tuple[dict[str, float], dict[str, float]]:
    """Each arm's seconds and peak bytes for a forward and backward pass."""
    arms = {name: small_arm(name, device) for name in COMPARED}
    works = {
        name: partial(passes(arm, BATCH[device.type], bands, (side, side), device), arm)
        for name, arm in arms.items()
    }
    seconds, peaks = interleaved_medians(works, device, rounds=3), {}
    for name, work in works.items():
        with PeakMemory() as memory:
            work()
        peaks[name] = memory.peak
    return seconds, peaks


def measure(device: torch.device) -> list[Row]:
    figure, rows = Figure((9, 6), layout="constrained"), []
    panels = figure.subplots(2, 2, sharex="col", sharey="row")
    for (label, points), column in zip(SERIES.items(), panels.T, strict=True):
        sizes = [size for _, _, size in points]
        seconds, peaks = zip(*(costs(bands, side, device) for bands, side, _ in points), strict=True)
        for name, colour in zip(COMPARED, [GREY, *PALETTE], strict=False):
            column[0].loglog(sizes, [1e3 * point[name] for point in seconds], "o-", color=colour, label=name)
            column[1].loglog(sizes, [point[name] / 1e6 for point in peaks], "o-", color=colour)
        column[1].set_xticks(sizes, map(str, sizes))
        column[1].set_xticks([], minor=True)
        column[1].set_xlabel(label)
        ratio = seconds[-1]["full"] / seconds[-1]["sparse"]
        rows.append(
            Row(f"`sparse` at {sizes[-1]} {label}", "`full`", ratio, None, detail=milliseconds(seconds[-1]))
        )
    panels[0, 0].set_ylabel("forward + backward (ms)")
    panels[1, 0].set_ylabel("peak memory (MB)")
    panels[0, 0].legend(frameon=False)
    figure.suptitle(f"One operator, D 384, 6 heads, batch {BATCH[device.type]}\n{stamp(device)}", fontsize=10)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=100)
    return rows
