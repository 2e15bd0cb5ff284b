"""One image whose split comes as two class maps, as hyperspectral papers share it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from ablations.data.caching import quick_image
from ablations.data.dataset import TRANSFER, Origin, Region, sha256_of
from ablations.data.files.alignment import check_aligned
from ablations.data.files.opening import open_labels
from ablations.data.raster import NO_CODE, Image, Labels, MemoryLabels
from ablations.data.scan import ScannedDataset
from ablations.data.splits import FRACTIONS
from ablations.errors import InputError

MAX_PIXELS = 50_000_000  # the maps are held in memory
VALIDATION_FRACTION = FRACTIONS[1] / FRACTIONS[:2].sum()  # of the training map


class MaskedScene(ScannedDataset):
    """Every split is the entire image with only that split's labels. Training takes the windows with some."""

    def __init__(
        self, image: Image, train_labels: Labels, test_labels: Labels, split_seed: int, **options: Any
    ) -> None:
        super().__init__(image, **options)
        if image.rows * image.columns > MAX_PIXELS:
            raise InputError(f"Fixed masks take at most {MAX_PIXELS:,} pixels. Crop {image.name}.")
        check_aligned(image, train_labels)
        check_aligned(image, test_labels)
        maps = train_labels.read(image.extent), test_labels.read(image.extent)
        in_train, self.in_test = (~np.isin(codes, [NO_CODE, *self.unlabelled]) for codes in maps)
        if len(both := np.argwhere(in_train & self.in_test)):
            raise InputError(
                f"{len(both):,} pixels are labelled in both {train_labels.name} and {test_labels.name}, "
                f"such as row {both[0, 0]}, column {both[0, 1]}. Take them out of one of the two."
            )
        self.image, codes = quick_image(image), np.where(in_train, *maps)
        in_val = held_out(codes, in_train, split_seed)
        masks = (train_labels, in_train & ~in_val), (train_labels, in_val), (test_labels, self.in_test)
        kept = (MemoryLabels.of(labels.name, np.where(mask, codes, NO_CODE)) for labels, mask in masks)
        train, val, test = self.scan(Region(self.image, labels, image.extent) for labels in kept)
        for part in (train, val, test):
            part.useful["pretrain"] = part.useful["finetune"]
        self.finish_scan([train], image.name, train_labels.name)
        self.assign({"train": [train], "val": [val], "test": [test], TRANSFER: [test]})
        self.origin: Origin = Origin(train.pixel_digest, sha256_of([test.label_digest]))

    def why_empty(self, splits: list[str]) -> str:
        if "test" in splits:
            return "The test split is empty. data.test_labels needs a labelled pixel with valid data."
        return f"The {splits[-1]} split is empty. data.train_labels needs two valid pixels of one class."

    def identity(self, stage: str) -> dict[str, Any]:
        return super().identity(stage) | {"pixels": self.origin.pixels, "masks": self.origin.split}

    def view(self) -> Region:
        return self.corner(self.regions("finetune", "test")[0])

    def leaks(self, stages: Sequence[str]) -> list[str]:
        """No label is in two splits. Inputs overlap by design, which `shown_test_fraction` measures."""
        return []

    def shown_test_fraction(self, margin: int) -> float:
        """Of the test pixels, those within `margin` of a training window, which a crop may show."""
        shown, tiles = np.zeros_like(self.in_test), self.tiles("finetune", "train")
        for _, tile in tiles.sample(len(tiles)):
            shown[tile.slices] = True
        return float(ndimage.maximum_filter(shown, 2 * margin + 1)[self.in_test].mean())


def open_masks(
    train: str | None, test: str | None, train_variable: str | None, test_variable: str | None
) -> tuple[Labels, Labels] | None:
    if train and test:
        return open_labels(train, variable=train_variable), open_labels(test, variable=test_variable)
    if train or test or train_variable or test_variable:
        raise InputError("Fixed masks need both data.train_labels and data.test_labels. Name the two files.")
    return None


def held_out(codes: np.ndarray, labelled: np.ndarray, seed: int) -> np.ndarray:
    """A random fraction of each class. A class keeps a pixel for training, and gives one if it has two."""
    random, chosen = np.random.default_rng(seed), np.zeros(codes.size, bool)
    pixels = random.permutation(np.flatnonzero(labelled))
    classes = codes.ravel()[pixels]
    for code in np.unique(classes):
        members = pixels[classes == code]
        chosen[members[: min(max(round(VALIDATION_FRACTION * len(members)), 1), len(members) - 1)]] = True
    return chosen.reshape(codes.shape)
