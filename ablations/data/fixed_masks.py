"""One image whose split comes as two class maps, as hyperspectral papers share it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import ndimage

from ablations.data.caching import quick_image
from ablations.data.files import check_aligned, open_labels
from ablations.data.imagery import TRANSFER, Origin, Region, corner, digest
from ablations.data.raster import NO_CODE, Image, Labels, MemoryLabels
from ablations.data.scan import Digests, ScannedImagery
from ablations.data.splits import FRACTIONS
from ablations.errors import InputError

MAX_PIXELS = 50_000_000  # the maps are held in memory
VALIDATION_FRACTION = FRACTIONS[1] / FRACTIONS[:2].sum()  # of the training map


class MaskedScene(ScannedImagery):
    """Every split is the whole image, with only its own labels. Training takes the windows that hold some."""

    def __init__(
        self,
        image: Image,
        train_labels: Labels,
        test_labels: Labels,
        *,
        window: int,
        split_seed: int = 0,
        resolution_m: float | None = None,
        unlabelled: Sequence[int] = (0,),
        class_names: Mapping[int, str] | None = None,
    ) -> None:
        super().__init__(image, window, resolution_m, unlabelled)
        if image.rows * image.columns > MAX_PIXELS:
            raise InputError(f"Fixed masks take at most {MAX_PIXELS:,} pixels. Crop {image.name}.")
        check_aligned(image, train_labels)
        check_aligned(image, test_labels)
        train, test = (labels.read(image.extent) for labels in (train_labels, test_labels))
        in_train, in_test = (~np.isin(codes, [NO_CODE, *unlabelled]) for codes in (train, test))
        if len(both := np.argwhere(in_train & in_test)):
            raise InputError(
                f"{len(both):,} pixels are labelled in both {train_labels.name} and {test_labels.name}, "
                f"such as row {both[0, 0]}, column {both[0, 1]}. Take them out of one of the two."
            )
        in_val = held_out(train, in_train, split_seed)
        kept = {"train": in_train & ~in_val, "val": in_val, "test": in_test}
        self.image, self.in_test = quick_image(image), in_test
        codes, digests = np.where(in_train, train, test), Digests()
        parts = {}
        for split, mask in kept.items():
            name = test_labels.name if split == "test" else train_labels.name
            labels = MemoryLabels.of(name, np.where(mask, codes, NO_CODE))
            digests.pixels = Digests().pixels  # each split scans the same ones
            part = self.scan(Region(self.image, labels, image.extent), digests)
            parts[split] = [replace(part, useful=dict.fromkeys(part.useful, part.useful["finetune"]))]
        self.drop_dead_bands(image.name)
        self.mask_outliers([part.region])
        self.name_classes(train_labels.name, class_names or {})
        self.assign(parts | {TRANSFER: parts["test"]})
        self.origin: Origin = Origin(digests.pixels.hexdigest(), digest([digests.labels.hexdigest()]))

    def check_trainable(self) -> None:
        if empty := self.empty_splits():
            needs = {"test": "test_labels needs a labelled pixel"}
            need = needs.get(empty[-1], "train_labels needs two pixels of one class")
            raise InputError(f"The {empty[-1]} split is empty. data.{need} with valid data.")
        super().check_trainable()

    def identity(self, stage: str) -> dict[str, Any]:
        return self.common_identity() | {"pixels": self.origin.pixels, "masks": self.origin.split}

    def view(self) -> Region:
        return corner(self.regions("finetune", "test")[0], self.window)

    def leaks(self, stages: Sequence[str]) -> list[str]:
        """No label is in two splits. Inputs overlap by design, which `shown_test_share` measures."""
        return []

    def shown_test_share(self, margin: int) -> float:
        """Of the test pixels, those within `margin` of a training window, which a crop may show."""
        shown, tiles = np.zeros_like(self.in_test), self.tiles("finetune", "train")
        for _, tile in tiles.sample(len(tiles)):
            shown[tile.slices] = True
        return float(ndimage.maximum_filter(shown, 2 * margin + 1)[self.in_test].mean())


def open_masks(
    train_labels: str | None = None,
    test_labels: str | None = None,
    train_labels_variable: str | None = None,
    test_labels_variable: str | None = None,
) -> tuple[Labels, Labels] | None:
    if not (train_labels or test_labels or train_labels_variable or test_labels_variable):
        return None
    if not (train_labels and test_labels):
        raise InputError("Fixed masks need both data.train_labels and data.test_labels. Name the two files.")
    train = open_labels(train_labels, variable=train_labels_variable)
    return train, open_labels(test_labels, variable=test_labels_variable)


def held_out(codes: np.ndarray, labelled: np.ndarray, seed: int) -> np.ndarray:
    """A random fraction of each class. A class keeps a pixel for training, and gives one if it has two."""
    random, chosen = np.random.default_rng(seed), np.zeros(codes.size, bool)
    pixels = random.permutation(np.flatnonzero(labelled))
    classes = codes.ravel()[pixels]
    for code in np.unique(classes):
        members = pixels[classes == code]
        chosen[members[: min(max(round(VALIDATION_FRACTION * len(members)), 1), len(members) - 1)]] = True
    return chosen.reshape(codes.shape)
