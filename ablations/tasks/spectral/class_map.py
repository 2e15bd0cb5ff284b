"""A model's prediction for a whole scene, written block by block."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ablations.config.keys import with_values
from ablations.data.files import write_class_map
from ablations.data.imagery import Region, Tiling, occupied
from ablations.data.raster import NO_CODE, Image, Window
from ablations.tasks.spectral.modules import Segmentation
from ablations.tasks.spectral.picture import predict
from ablations.training.evaluation import Evaluator
from ablations.training.module import StageModule

BLOCK_SIDE = 128


def predict_scene(
    module: StageModule, image: Image, codes: np.ndarray, evaluator: Evaluator, path: Path
) -> None:
    """`codes` has the user's code for each class. All ranks call it; rank 0 writes."""
    assert isinstance(module, Segmentation)
    settings = with_values(evaluator.settings, {"test_samples": None})
    blocks = predicted_blocks(module, image, codes, replace(evaluator, settings=settings))
    if evaluator.ranks.leads:
        write_class_map(path, image, blocks)
    else:
        deque(blocks, maxlen=0)


def predicted_blocks(
    module: Segmentation, image: Image, codes: np.ndarray, evaluator: Evaluator
) -> Iterator[tuple[Window, np.ndarray]]:
    batches = module.batches
    size, bands = batches.size, batches.trained_bands
    side = size * max(4, BLOCK_SIDE // size)
    for block in image.extent.tiles(side, side):
        region = Region(image, None, block)
        valid = np.isfinite(batches.imagery.read(region, block, bands)).any(0)
        tiles = Tiling([region], size, occupied(valid, size).ravel())
        yield block, np.where(valid, codes[predict(module, tiles, evaluator)], NO_CODE)
