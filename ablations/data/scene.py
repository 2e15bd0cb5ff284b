"""One image, with or without labels, split by blocks."""

import math
from collections.abc import Sequence
from typing import Any

from ablations.data.caching import quick_image, quick_labels
from ablations.data.dataset import SPLITS, TRANSFER, Origin, Region, sha256_of
from ablations.data.files.alignment import check_aligned
from ablations.data.files.opening import open_image, open_labels
from ablations.data.fixed_masks import MaskedScene, open_masks
from ablations.data.raster import Image, Labels, Window
from ablations.data.scan import ScannedDataset
from ablations.data.splits import by_split, split_blocks
from ablations.errors import InputError

AUTOMATIC_BLOCKS = 2500  # about the most that `block=null` makes
MIN_AUTOMATIC_BLOCK = 8


class Scene(ScannedDataset):
    def __init__(
        self,
        image: Image,
        labels: Labels | None,
        block: int | None = None,
        gap: int = 0,
        split_seed: int = 0,
        self_supervised: bool = False,
        **options: Any,
    ) -> None:
        """`self_supervised` leaves out the labels, and the blocks at the edges that hold no full window."""
        super().__init__(image, **options)
        window = self.window
        labels, min_side = (None, window) if self_supervised else (labels, 1)
        if labels is not None:
            check_aligned(image, labels)
        side = max(MIN_AUTOMATIC_BLOCK, math.sqrt(image.rows * image.columns / AUTOMATIC_BLOCKS))
        self.block = window * math.ceil(side / window) if block is None else block
        if self.block < window:
            raise InputError(f"data.block={block} cannot hold an input of data.window={window}. Enlarge it.")
        if min(image.rows, image.columns) < min_side:
            raise InputError(
                f"{image.name} is too small for three regions: its {image.rows} x {image.columns} pixels "
                f"hold no input of data.window={window}. Lower that, or use a larger scene."
            )
        self.image, self.labels = quick_image(image), labels and quick_labels(labels)

        spaced = image.extent.tiles(self.block + gap, self.block + gap)
        blocks = (next(tile.tiles(self.block, self.block)) for tile in spaced if min(tile[2:]) >= min_side)
        scanned = list(self.scan(Region(self.image, self.labels, block) for block in blocks))
        parts = [part for part in scanned if part.codes]
        self.finish_scan(parts, image.name, labels.name if labels else None)
        self.assign(by_split(parts, split_blocks(self.class_counts(parts), split_seed)))
        self.label_digest = scanned[-1].label_digest
        self.split_digests = {
            stage: sha256_of(
                [[tuple(block.window) for block in self.regions(stage, split)] for split in SPLITS]
            )
            for stage in ("pretrain", "finetune")
        }
        self.origin: Origin = Origin(scanned[-1].pixel_digest, self.split_digests["pretrain"])

    def why_empty(self, splits: list[str]) -> str:
        kind = "labelled blocks" if self.labels else "blocks with data"
        return (
            f"{(self.labels or self.image).name} has too few {kind} to split into train, val and test: "
            f"{len(self.parts[self.last_stage, TRANSFER])} of {self.block} x {self.block} pixels. "
            "Lower data.block and data.window, or use a larger scene."
        )

    def identity(self, stage: str) -> dict[str, Any]:
        labelled = stage == "finetune" and self.classes
        return super().identity(stage) | {
            "pixels": self.origin.pixels,
            "labels": [self.label_digest, self.class_codes()] if labelled else None,
            "blocks": self.split_digests[stage],
        }

    def view(self) -> Region:
        """The entire scene if it is small, else the surroundings of a test block."""
        blocks = self.regions("finetune", "test") or self.regions("pretrain", "test")
        blocks = blocks or self.regions("pretrain", TRANSFER)
        block, rows, columns = blocks[len(blocks) // 2].window, self.image.rows, self.image.columns
        _, _, height, width = self.corner(Region(self.image, None, self.image.extent)).window
        row, column = block.row if rows > height else 0, block.column if columns > width else 0
        return self.corner(Region(self.image, self.labels, Window(row, column, rows - row, columns - column)))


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
        raise InputError("data.train_labels and data.test_labels take the place of data.labels. Drop it.")
    if labels is None and labels_variable is not None:
        raise InputError("data.labels_variable needs data.labels. Name the file, even if it is the image's.")
    label_map = None if labels is None else open_labels(labels, variable=labels_variable)
    shape = (known.rows, known.columns) if (known := masks[0] if masks else label_map) else None
    cube = open_image(image, variable, band_axis, wavelengths, shape)
    options: dict[str, Any] = {"window": window, "resolution_m": resolution_m, "unlabelled": unlabelled}
    if masks:
        return MaskedScene(cube, *masks, split_seed, **options)
    return Scene(cube, label_map, block, gap, split_seed, self_supervised, **options)
