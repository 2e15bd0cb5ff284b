"""The scene, its truth and a model's prediction, side by side."""

from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ablations.data.imagery import UNLABELLED, Classes, Imagery, Region, Tiling
from ablations.data.preview import false_colour
from ablations.data.raster import MemoryImage, Window
from ablations.store.files import atomically
from ablations.tasks.spectral.batches import read_codes
from ablations.tasks.spectral.modules import Segmentation, Tagging
from ablations.training.evaluation import Evaluator

FADED = 0.3
MAX_LEGEND_ENTRIES = 40


def predict(module: Segmentation, tiles: Tiling, evaluator: Evaluator) -> np.ndarray:
    """The classes [H,W] of the tiles' one region, UNLABELLED where no tile is scored. All ranks call it."""
    make = partial(module.batches.evaluation, tiles, module.batches.trained_bands)
    maps = chain(*evaluator.measure("test", len(tiles), make, module.predict))
    predicted = np.full((area := tiles.regions[0].window)[2:], UNLABELLED)
    for index, classes in zip(evaluator.samples("test", len(tiles)), maps, strict=True):
        window = tiles[index][1]
        predicted[within(area, window)] = classes[: window.height, : window.width]
    return predicted


def draw_prediction(module: Segmentation, evaluator: Evaluator, path: Path) -> None:
    imagery = module.batches.imagery
    tiles = Tiling([view := imagery.view()], imagery.window)
    predicted, scored = predict(module, tiles, evaluator), len(evaluator.samples("test", len(tiles)))
    if not evaluator.ranks.leads:
        return
    assert imagery.classes is not None
    title = f"Prediction ({scored} of {len(tiles)} windows)" if scored < len(tiles) else "Prediction"
    with atomically(path) as temporary:
        figure(imagery, imagery.classes, view, predicted, title).savefig(temporary, dpi=110)


def draw_tags(module: Tagging, evaluator: Evaluator, path: Path) -> None:
    """One test sample, beside the probability that the model gives each class."""
    imagery, bands = module.batches.imagery, module.batches.trained_bands
    tiles = Tiling([imagery.view()], module.batches.size)
    view = replace(tiles[0][0], window=tiles[0][1])
    ((logits, present),) = evaluator.measure(
        "test", 1, partial(module.batches.evaluation, tiles, bands), module.tally
    )
    if not evaluator.ranks.leads:
        return
    assert imagery.classes is not None
    page = Figure(figsize=(10.5, 4.5), layout="constrained")
    scene, bars = page.subplots(1, 2, width_ratios=(1, 1.2))
    scene.imshow(false_colour(shown_scene(imagery, view)), interpolation="nearest")
    scene.set(xticks=[], yticks=[], title="Scene")
    colours = ["tab:blue" if occurs else "lightgrey" for occurs in present[0]]
    bars.barh(imagery.classes.names, logits[0].sigmoid().numpy(), color=colours)
    bars.set(xlim=(0, 1), title="Predicted probability (blue classes are in the truth)")
    bars.invert_yaxis()
    with atomically(path) as temporary:
        page.savefig(temporary, dpi=110)


def shown_scene(imagery: Imagery, view: Region) -> MemoryImage:
    cube = imagery.read(view, view.window, imagery.band_sets["all"])
    return MemoryImage.of("", cube, wavelengths_nm=imagery.wavelengths_nm)


def figure(imagery: Imagery, classes: Classes, view: Region, predicted: np.ndarray, title: str) -> Figure:
    scene = shown_scene(imagery, view)
    truth = classes.indices(read_codes(view, view.window))
    opacity = np.full(predicted.shape, FADED)
    for region in imagery.regions("finetune", "test"):
        if region.image is view.image:
            opacity[within(view.window, region.window)] = 1
    colours = palette(len(classes.names))
    known = np.isfinite(scene.cube).any(0) & ((truth != UNLABELLED) | (view.labels is None))

    def painted(indices: np.ndarray) -> np.ndarray:
        return np.dstack([colours[indices], np.where(known & (indices != UNLABELLED), opacity, 0)])

    page = Figure(figsize=(10.5, 1.5 + 3.3 * min(scene.rows / scene.columns, 1.5)), layout="constrained")
    note = " (test blocks in full colour)" if (opacity < 1).any() else ""
    panels = {"Scene": false_colour(scene), f"Truth{note}": painted(truth), title: painted(predicted)}
    if view.labels is None:
        del panels[f"Truth{note}"]
    for axes, (name, picture) in zip(page.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(picture, interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_title(name, fontsize=11)
    shown = np.setdiff1d(np.union1d(truth[known], predicted[known]), [UNLABELLED])[:MAX_LEGEND_ENTRIES]
    handles = [Patch(color=colours[index]) for index in shown]
    names = [classes.names[index] for index in shown]
    if handles:
        legend = page.legend(handles, names, loc="outside lower center", ncols=6, frameon=False, fontsize=9)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return page


def palette(count: int) -> np.ndarray:
    """[count,3]. The strong shades come first, since the pale ones resemble faded blocks."""
    listed = [*colormaps["tab10"](range(10)), *colormaps["tab20b"]([0, 4, 8, 12, 16, 2, 6, 10, 14, 18])]
    colours = listed[:count] if count <= len(listed) else colormaps["turbo"](np.linspace(0, 1, count))
    return np.array(colours)[:, :3]


def within(outer: Window, inner: Window) -> tuple[slice, slice]:
    """The part of `inner` that lies in `outer`, as slices of an array that holds `outer`."""
    top, left = inner.row - outer.row, inner.column - outer.column
    return slice(max(top, 0), max(top + inner.height, 0)), slice(max(left, 0), max(left + inner.width, 0))
