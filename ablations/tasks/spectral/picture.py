"""The scene, its truth and a model's prediction, side by side."""

from functools import partial
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ablations.data.dataset import UNLABELLED, ImageDataset, Region, TileIndex
from ablations.data.preview import false_colour
from ablations.data.raster import MemoryImage, Window
from ablations.store.files import atomically
from ablations.task import Evaluator
from ablations.tasks.spectral.batches import read_codes, within
from ablations.tasks.spectral.modules import Segmentation, Tagging

FADED = 0.3
MAX_LEGEND_ENTRIES = 40


def draw_tags(module: Tagging, evaluator: Evaluator, path: Path) -> None:
    """One test sample, beside the probability that the model gives each class."""
    dataset, tiles = module.batches.dataset, TileIndex([module.batches.dataset.view()], module.batches.size)
    make = partial(module.batches.evaluation, tiles, module.batches.trained_bands)
    ((logits, present),) = evaluator.measure("test", 1, make, module.measure)
    if not evaluator.ranks.leads:
        return
    assert dataset.classes is not None
    page = Figure(figsize=(10.5, 4.5), layout="constrained")
    scene, bars = page.subplots(1, 2, width_ratios=(1, 1.2))
    scene.imshow(false_colour(shown_scene(dataset, *tiles[0])), interpolation="nearest")
    scene.set(xticks=[], yticks=[], title="Scene")
    colours = ["tab:blue" if occurs else "lightgrey" for occurs in present[0]]
    bars.barh(dataset.classes.names, logits[0].sigmoid().numpy(), color=colours)
    bars.set(xlim=(0, 1), title="Predicted probability (blue classes are in the truth)")
    bars.invert_yaxis()
    with atomically(path) as temporary:
        page.savefig(temporary, dpi=110)


def shown_scene(dataset: ImageDataset, region: Region, window: Window) -> MemoryImage:
    cube = dataset.read(region, window, dataset.band_sets["all"])
    return MemoryImage.of("", cube, wavelengths_nm=dataset.wavelengths_nm)


def draw_prediction(module: Segmentation, evaluator: Evaluator, path: Path) -> None:
    dataset, classes = module.batches.dataset, module.batches.dataset.classes
    tiles = TileIndex([view := dataset.view()], dataset.window)
    predicted, scored = module.class_map(tiles, evaluator), len(evaluator.samples("test", len(tiles)))
    if not evaluator.ranks.leads:
        return
    assert classes is not None
    scene = shown_scene(dataset, view, view.window)
    truth = classes.indices(read_codes(view, view.window))
    opacity = np.full(predicted.shape, FADED)
    for region in dataset.regions("finetune", "test"):
        if region.image is view.image:
            opacity[within(view.window, region.window)] = 1
    colours = palette(len(classes.names))
    known = np.isfinite(scene.cube).any(0) & ((truth != UNLABELLED) | (view.labels is None))

    def painted(indices: np.ndarray) -> np.ndarray:
        return np.dstack([colours[indices], np.where(known & (indices != UNLABELLED), opacity, 0)])

    page = Figure(figsize=(10.5, 1.5 + 3.3 * min(scene.rows / scene.columns, 1.5)), layout="constrained")
    note = " (test blocks in full colour)" if (opacity < 1).any() else ""
    title = f"Prediction ({scored} of {len(tiles)} windows)" if scored < len(tiles) else "Prediction"
    panels = {"Scene": false_colour(scene), f"Truth{note}": painted(truth), title: painted(predicted)}
    if view.labels is None:
        del panels[f"Truth{note}"]
    for axes, (name, picture) in zip(page.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(picture, interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_title(name, fontsize=11)
    shown = np.setdiff1d(np.union1d(truth[known], predicted[known]), [UNLABELLED])[:MAX_LEGEND_ENTRIES]
    if handles := [Patch(color=colours[index]) for index in shown]:
        names = [classes.names[index] for index in shown]
        legend = page.legend(handles, names, loc="outside lower center", ncols=6, frameon=False, fontsize=9)
        for text in legend.get_texts():
            text.set_parse_math(False)
    with atomically(path) as temporary:
        page.savefig(temporary, dpi=110)


def palette(count: int) -> np.ndarray:
    """[count,3]. The strong shades come first, since the pale ones resemble faded blocks."""
    listed = [*colormaps["tab10"](range(10)), *colormaps["tab20b"]([0, 4, 8, 12, 16, 2, 6, 10, 14, 18])]
    colours = listed[:count] if count <= len(listed) else colormaps["turbo"](np.linspace(0, 1, count))
    return np.array(colours)[:, :3]
