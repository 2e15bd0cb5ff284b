"""Some test ground in three bands: what the model saw, what it filled in, and the truth."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from einops import rearrange
from matplotlib import colormaps
from matplotlib.figure import Figure

from ablations.config.keys import with_values
from ablations.store.files import atomically
from ablations.task import Batch, Evaluator
from ablations.tasks.infill.module import InfillModule

WINDOWS = 4  # along each side, if the region has room
SHOWN_BANDS = 3
MASKED_COLOUR, NO_DATA_COLOUR = (0.85, 0.85, 0.85, 1), (0, 0, 0, 1)


def draw_infill(module: InfillModule, evaluator: Evaluator, path: Path) -> None:
    def make(indices: list[int]) -> Batch:
        return {name: values[indices] for name, values in batch.items()}

    batches, samples = module.batches, module.batches.adjoining(WINDOWS)
    batch, count, size = batches.batch(samples), len(samples.crops), batches.patch_size
    every = replace(evaluator, settings=with_values(evaluator.settings, {"test_samples": None}))
    cells = every.measure("test", count, make, lambda part: module.run(part, module.network).cpu().numpy())
    if not evaluator.ranks.leads:
        return
    windows = rearrange(np.concatenate(cells), "b c (h w) (p q) -> b c (h p) (w q)", p=size, w=batches.side)
    truth, masked, predicted = (
        rearrange(values, "(down across) c h w -> c (down h) (across w)", across=math.isqrt(count))
        for values in (samples.pixels, samples.masked, windows)
    )
    wavelengths_nm = batches.dataset.wavelengths_nm[samples.bands[0]]

    # A row of the figure is a band, on one colour scale.
    shown = min(SHOWN_BANDS, len(truth))
    page = Figure(figsize=(7.2, 0.7 + 2.25 * shown))
    edge = 0.35 / page.get_figheight()
    margins = {"left": 0.05, "right": 0.99, "bottom": edge, "top": 1 - edge, "wspace": 0.04, "hspace": 0.04}
    rows = page.subplots(shown, 3, squeeze=False, gridspec_kw=margins)
    colours = colormaps["viridis"].with_extremes(bad=NO_DATA_COLOUR)
    for row, band in zip(rows, (2 * np.arange(shown) + 1) * len(truth) // (2 * shown), strict=True):
        valid = np.isfinite(truth[band])
        low, high = np.percentile(truth[band][valid], [1, 99]) if valid.any() else (0, 1)
        filled = np.where(masked[band] & valid, predicted[band], truth[band])
        pictures = colours((np.stack([truth[band], filled, truth[band]]) - low) / (high - low or 1))
        pictures[0, masked[band] & valid] = MASKED_COLOUR
        for axes, picture in zip(row, pictures, strict=True):
            axes.imshow(picture, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(f"{wavelengths_nm[band]:,.0f} nm")
    for axes, title in zip(rows[0], ("Input", "Reconstruction", "Truth"), strict=True):
        axes.set_title(title, fontsize=11, y=1)
    no_data = "" if np.isfinite(truth).all() else " Black is no data."
    note = f"{shown} of {len(truth)} bands, on test ground. Masked {batches.hide} are grey.{no_data}"
    page.text(0.52, edge / 2, note, ha="center", va="center", fontsize=9)
    with atomically(path) as temporary:
        page.savefig(temporary, dpi=100)
