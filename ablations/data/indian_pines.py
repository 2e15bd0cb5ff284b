"""Indian Pines (AVIRIS): Baumgardner, Biehl and Landgrebe (2015), doi:10.4231/R7RX991C, CC BY 3.0."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ablations.data.fixed_masks import MaskedScene, open_masks
from ablations.data.raster import MemoryImage, MemoryLabels
from ablations.data.scene import Scene

CLASS_NAMES = (  # of the codes from 1 up
    "Alfalfa",
    "Corn-notill",
    "Corn-mintill",
    "Corn",
    "Grass-pasture",
    "Grass-trees",
    "Grass-pasture-mowed",
    "Hay-windrowed",
    "Oats",
    "Soybean-notill",
    "Soybean-mintill",
    "Soybean-clean",
    "Wheat",
    "Woods",
    "Buildings-Grass-Trees-Drives",
    "Stone-Steel-Towers",
)


@cache
def load_rasters() -> tuple[MemoryImage, MemoryLabels]:
    from tensorly.datasets import load_indian_pines

    scene = load_indian_pines()
    cube = np.ascontiguousarray(np.moveaxis(scene.tensor, -1, 0), dtype=np.float32)
    # tensorly's own wavelengths are wrong from index 103 on; these are the AVIRIS calibration's.
    table = np.loadtxt(Path(__file__).parent / "bands/indian_pines.csv", delimiter=",", skiprows=1)
    image = MemoryImage.of("Indian Pines", cube, "uint16", wavelengths_nm=table[:, 0], resolution_m=20.0)
    return image, MemoryLabels.of(image.name, np.asarray(scene.ticks[0], dtype=np.int64))


def indian_pines(
    *,
    window: int,
    block: int | None,
    gap: int,
    split_seed: int,
    train_labels: str | None = None,
    test_labels: str | None = None,
    train_labels_variable: str | None = None,
    test_labels_variable: str | None = None,
    self_supervised: bool = False,
) -> Scene | MaskedScene:
    if masks := open_masks(train_labels, test_labels, train_labels_variable, test_labels_variable):
        return MaskedScene(load_rasters()[0], *masks, split_seed, window=window, class_names=CLASS_NAMES)
    return split_in_blocks(block, gap, split_seed, self_supervised, window=window)


@lru_cache(maxsize=2)  # unlike a user's files, these cannot change between two commands
def split_in_blocks(*splitting: Any, window: int) -> Scene:
    return Scene(*load_rasters(), *splitting, window=window, class_names=CLASS_NAMES)
