"""One image, with or without labels, split by blocks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ablations.data.caching import quick_image, quick_labels
from ablations.data.files import check_aligned, open_image, open_labels
from ablations.data.fixed_masks import MaskedScene, open_masks
from ablations.data.imagery import SPLITS, TRANSFER, VIEW_SIDE, Origin, Region, digest
from ablations.data.raster import Image, Labels, Window
from ablations.data.scan import Digests, ScannedImagery
from ablations.data.splits import split_blocks
from ablations.errors import InputError

AUTOMATIC_BLOCKS = 2500  # about the most that `block=null` makes
MIN_AUTOMATIC_BLOCK = 8


class Scene(ScannedImagery):
    def __init__(
        self,
        image: Image,
        labels: Labels | None,
        *,
        window: int,
        block: int | None = None,
        gap: int = 0,
        split_seed: int = 0,
        resolution_m: float | None = None,
        unlabelled: Sequence[int] = (0,),
        class_names: Mapping[int, str] | None = None,
        self_supervised: bool = False,
    ) -> None:
        """Cut the scene into blocks, and split those.

        `self_supervised` leaves out the labels, and the blocks at the edges that hold no whole window.
        """
        labels, min_side = (None, window) if self_supervised else (labels, 1)
        super().__init__(image, window, resolution_m, unlabelled)
        if labels is not None:
            check_aligned(image, labels)
        if block is None:
            side = max(MIN_AUTOMATIC_BLOCK, math.sqrt(image.rows * image.columns / AUTOMATIC_BLOCKS))
            block = window * math.ceil(side / window)
        if block < window:
            raise InputError(f"data.block={block} cannot hold an input of data.window={window}. Enlarge it.")
        if min(image.rows, image.columns) < min_side:
            raise InputError(
                f"{image.name} is too small for three regions: its {image.rows} x {image.columns} pixels "
                f"hold no input of data.window={window}. Lower that, or use a larger scene."
            )
        self.image, self.labels, self.block = quick_image(image), labels and quick_labels(labels), block

        digests = Digests()
        blocks = (
            Window(row, column, min(block, height), min(block, width))
            for row, column, height, width in image.extent.tiles(block + gap, block + gap)
            if min(height, width) >= min_side
        )
        scanned = (self.scan(Region(self.image, self.labels, block), digests) for block in blocks)
        parts = [part for part in scanned if part.codes]
        self.drop_dead_bands(image.name)
        self.mask_outliers([part.region for part in parts])
        self.name_classes(labels.name if labels else None, class_names or {})
        chosen = split_blocks(self.class_counts(parts), split_seed)
        splits = {
            split: [part for part, at in zip(parts, chosen, strict=True) if at == split] for split in SPLITS
        }
        self.assign(splits | {TRANSFER: parts})
        self.label_digest = digests.labels.hexdigest()
        self.split_digests = {stage: self.split_digest(stage) for stage in ("pretrain", "finetune")}
        self.origin: Origin = Origin(digests.pixels.hexdigest(), self.split_digests["pretrain"])

    def check_trainable(self) -> None:
        if self.empty_splits():
            stage, kind = ("finetune", "labelled blocks") if self.labels else ("pretrain", "blocks with data")
            raise InputError(
                f"{(self.labels or self.image).name} has too few {kind} to split into train, val and test: "
                f"{len(self.parts[stage, TRANSFER])} of {self.block} x {self.block} pixels. "
                "Lower data.block and data.window, or use a larger scene."
            )
        super().check_trainable()

    def split_digest(self, stage: str) -> str:
        return digest([[tuple(region.window) for region in self.regions(stage, split)] for split in SPLITS])

    def identity(self, stage: str) -> dict[str, Any]:
        labelled = stage == "finetune" and self.classes
        return self.common_identity() | {
            "pixels": self.origin.pixels,
            "labels": [self.label_digest, self.class_codes()] if labelled else None,
            "blocks": self.split_digests[stage],
        }

    def view(self) -> Region:
        """The whole scene if it is small, else the surroundings of a test block."""
        candidates = ("finetune", "test"), ("pretrain", "test"), ("pretrain", TRANSFER)
        parts = next(filter(None, map(self.parts.get, candidates)))
        block = parts[len(parts) // 2].region.window
        side = max(VIEW_SIDE, 2 * self.window)
        row = 0 if self.image.rows <= side else block.row
        column = 0 if self.image.columns <= side else block.column
        window = Window(row, column, min(side, self.image.rows - row), min(side, self.image.columns - column))
        return Region(self.image, self.labels, window)


def scene_from_files(
    *,
    image: str,
    labels: str | None = None,
    wavelengths: str | None = None,
    variable: str | None = None,
    labels_variable: str | None = None,
    band_axis: str | None = None,
    unlabelled: Sequence[int] = (0,),
    resolution_m: float | None = None,
    window: int,
    block: int | None = None,
    gap: int = 0,
    split_seed: int = 0,
    train_labels: str | None = None,
    test_labels: str | None = None,
    train_labels_variable: str | None = None,
    test_labels_variable: str | None = None,
    self_supervised: bool = False,
) -> Scene | MaskedScene:
    masks = open_masks(train_labels, test_labels, train_labels_variable, test_labels_variable)
    if masks and labels:
        raise InputError(
            "data.train_labels and data.test_labels take the place of data.labels. Leave it out."
        )
    if labels is None and labels_variable is not None:
        raise InputError("data.labels_variable needs data.labels. Name the file, even if it is the image's.")
    label_map = None if labels is None else open_labels(labels, variable=labels_variable)
    shape = (known.rows, known.columns) if (known := masks[0] if masks else label_map) else None
    cube = open_image(
        image, variable=variable, band_axis=band_axis, wavelengths=wavelengths, label_shape=shape
    )
    common: dict[str, Any] = {"window": window, "resolution_m": resolution_m, "unlabelled": unlabelled}
    if masks:
        return MaskedScene(cube, *masks, split_seed=split_seed, **common)
    return Scene(
        cube,
        label_map,
        block=block,
        gap=gap,
        split_seed=split_seed,
        self_supervised=self_supervised,
        **common,
    )
