"""A piece of test ground in three bands: what the model saw, what it filled in, and the truth."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from einops import rearrange
from matplotlib import colormaps
from matplotlib.figure import Figure

from ablations.config.keys import with_values
from ablations.store.files import atomically
from ablations.tasks.infill.module import InfillModule
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator

WINDOWS = 4  # along each side, if the region has room
SHOWN_BANDS = 3
MASKED_COLOUR, NO_DATA_COLOUR = (0.85, 0.85, 0.85, 1), (0, 0, 0, 1)


def draw_infill(module: InfillModule, evaluator: Evaluator, path: Path) -> None:
    def make(indices: list[int]) -> Batch:
        return {name: values[indices] for name, values in batch.items()}

    sampler = module.batches.sampler
    samples = sampler.adjoining(WINDOWS)
    batch, count, size = sampler.batch(samples), len(samples.places), sampler.patch_size
    every = replace(evaluator, settings=with_values(evaluator.settings, {"test_samples": None}))
    cells = every.measure("test", count, make, lambda part: module.run(part, module.network).cpu().numpy())
    if not evaluator.ranks.leads:
        return
    windows = rearrange(np.concatenate(cells), "b c (h w) (p q) -> b c (h p) (w q)", p=size, w=sampler.side)
    truth, masked, predicted = (
        rearrange(values, "(down across) c h w -> c (down h) (across w)", across=math.isqrt(count))
        for values in (samples.pixels, samples.masked, windows)
    )
    wavelengths_nm = sampler.imagery.wavelengths_nm[samples.bands[0]]
    with atomically(path) as temporary:
        figure(truth, masked, predicted, wavelengths_nm, sampler.hide).savefig(temporary, dpi=100)


def figure(
    truth: np.ndarray, masked: np.ndarray, predicted: np.ndarray, wavelengths_nm: np.ndarray, hide: str
) -> Figure:
    """The arrays are [C,H,W]. A row of the figure is a band, on one colour scale."""
    count = min(SHOWN_BANDS, len(truth))
    page = Figure(figsize=(7.2, 0.7 + 2.25 * count))
    edge = 0.35 / page.get_figheight()
    margins = {"left": 0.05, "right": 0.99, "bottom": edge, "top": 1 - edge, "wspace": 0.04, "hspace": 0.04}
    rows = page.subplots(
        count, 3, squeeze=False, gridspec_kw=margins, subplot_kw={"xticks": [], "yticks": []}
    )
    colours = colormaps["viridis"].with_extremes(bad=NO_DATA_COLOUR)
    for row, band in zip(rows, (2 * np.arange(count) + 1) * len(truth) // (2 * count), strict=True):
        valid = np.isfinite(truth[band])
        low, high = np.percentile(truth[band][valid], [1, 99]) if valid.any() else (0, 1)
        filled = np.where(masked[band] & valid, predicted[band], truth[band])
        pictures = colours((np.stack([truth[band], filled, truth[band]]) - low) / (high - low or 1))
        pictures[0, masked[band] & valid] = MASKED_COLOUR
        for axes, picture in zip(row, pictures, strict=True):
            axes.imshow(picture, interpolation="nearest")
        row[0].set_ylabel(f"{wavelengths_nm[band]:,.0f} nm")
    for axes, title in zip(rows[0], ("Input", "Reconstruction", "Truth"), strict=True):
        axes.set_title(title, fontsize=11, y=1)
    no_data = "" if np.isfinite(truth).all() else " Black is no data."
    note = f"{count} of {len(truth)} bands, on test ground. Hidden {hide} are grey.{no_data}"
    page.text(0.52, edge / 2, note, ha="center", va="center", fontsize=9)
    return page
