"""A model's prediction for a whole scene, written block by block."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ablations.config.keys import with_values
from ablations.data.files import write_class_map
from ablations.data.imagery import Classes, Region, Tiling, occupied
from ablations.data.raster import NO_CODE, Image, Window
from ablations.task import Evaluator
from ablations.tasks.spectral.modules import Segmentation

BLOCK_SIDE = 128


def map_scene(module: Segmentation, image: Image, classes: Classes, evaluator: Evaluator, path: Path) -> None:
    """All ranks call it; rank 0 writes."""
    batches, size = module.batches, module.batches.size
    unlimited = replace(evaluator, settings=with_values(evaluator.settings, {"test_samples": None}))
    # Where several codes share a class, the first stands for it.
    code_of = {index: code for code, index in reversed(classes.index_of_code.items())}
    codes = np.array([code_of[index] for index in range(len(code_of))])

    def blocks(side: int) -> Iterator[tuple[Window, np.ndarray]]:
        for block in image.extent.tiles(side, side):
            region = Region(image, None, block)
            valid = np.isfinite(batches.imagery.read(region, block, batches.trained_bands)).any(0)
            tiles = Tiling([region], size, occupied(valid, size).ravel())
            yield block, np.where(valid, codes[module.class_map(tiles, unlimited)], NO_CODE)

    predicted = blocks(size * max(4, BLOCK_SIDE // size))
    if evaluator.ranks.leads:
        write_class_map(path, image, predicted)
    else:
        deque(predicted, maxlen=0)
