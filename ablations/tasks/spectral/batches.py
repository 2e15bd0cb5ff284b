"""Windows of a data set as model inputs: bands, crops, mosaics, flips and masks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig

from ablations.data.dataset import UNLABELLED, Classes, ImageDataset, Region, Statistics, TileIndex
from ablations.data.files.rasters import CACHED_VALUES
from ablations.data.raster import NO_CODE, Window
from ablations.task import Batch, Batches, stream

MIN_BANDS = 3  # two stay visible in pretraining, and one is masked


class Sample(NamedTuple):
    """Where an input comes from. All of a batch are drawn before any is read, which is faster."""

    crops: list[tuple[Region, Window]]  # row by row
    side: int  # of a crop
    turns: int = 0
    flipped: int = 0


class SpectralBatches(Batches):
    """A batch has `image` [B,C,H,W] and `wavelengths_nm` [C]. Fine-tuning adds `labels` [B,H,W], or
    `present` [B,classes] if the task is multi-label. Pretraining adds `valid` [B,C,H,W],
    `visible_bands` [B,C'] and `visible_patches` [B,N']."""

    shared = ("wavelengths_nm",)

    def __init__(self, dataset: ImageDataset, stage: str, config: DictConfig, statistics: Statistics) -> None:
        settings, self.tiles = config[stage], dataset.tiles(stage, "train")
        super().__init__(config.seed, stage, settings.batch_size, len(self.tiles))
        self.dataset, self.statistics, self.scaling = dataset, statistics, config.model.input_scaling
        self.size, self.patches = dataset.sample_side(stage), (dataset.window // config.model.patch_size) ** 2
        self.random_crops, self.flips, self.mosaic = settings.random_crops, settings.flips, settings.mosaic
        self.mask_ratios = (settings.hidden_bands, settings.hidden_patches) if stage == "pretrain" else ()
        self.trained_bands = dataset.band_sets.get("id", dataset.band_sets["all"])
        count = len(self.trained_bands)
        self.band_counts = [min(count, max(MIN_BANDS, int(part * count))) for part in settings.band_share]

    def training(self, step: int, positions: range) -> Batch:
        random = self.stream("bands", step)
        count = random.integers(self.band_counts[0], self.band_counts[1] + 1)
        bands = np.sort(random.choice(self.trained_bands, count, replace=False))
        samples = [self.augmented(step, position) for position in positions]
        return self.assemble(samples, bands, [(self.seed, "masks", step, position) for position in positions])

    def evaluation(self, tiles: TileIndex, bands: np.ndarray, indices: list[int]) -> Batch:
        samples = [Sample([tiles[index]], self.size) for index in indices]
        # Every run masks the same tokens, whatever its seed.
        return self.assemble(samples, bands, [("evaluation masks", index) for index in indices])

    def augmented(self, step: int, position: int) -> Sample:
        random = self.stream("augmentation", step, position)
        side = self.mosaic or self.size
        others = random.integers(len(self.tiles), size=(self.size // side) ** 2 - 1).tolist()
        crops = [self.tiles[index] for index in (self.sample_index(step, position), *others)]
        if self.random_crops or self.mosaic:
            shifts = random.random((len(crops), 2)).tolist()
            crops = [crop_near(*tile, side, *shift) for tile, shift in zip(crops, shifts, strict=True)]
        crops = [(self.dataset.on_some_date(region, random), window) for region, window in crops]
        return Sample(crops, side, *divmod(int(random.integers(8)) if self.flips else 0, 2))

    def lay_out(
        self, sample: Sample, read: Callable[[Region, Window], np.ndarray], out: np.ndarray, padding: float
    ) -> None:
        """Fill `out` [...,H,W] with the crops. One at a region's edge is padded."""
        if sample.crops[0][1][2:] == out.shape[-2:]:
            laid = read(*sample.crops[0])
        else:
            laid = np.full_like(out, padding)
            for index, (region, window) in enumerate(sample.crops):
                row, column = (sample.side * i for i in divmod(index, self.size // sample.side))
                laid[..., *Window(row, column, *window[2:]).slices] = read(region, window)
        laid = laid[..., ::-1] if sample.flipped else laid
        out[...] = np.rot90(laid, sample.turns, (-2, -1)) if sample.turns else laid

    def pixels(self, samples: list[Sample], bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The normalised values and where they are valid, both [B,C,H,W]."""
        image = np.empty((len(samples), len(bands), self.size, self.size), np.float32)
        valid, read = np.empty(image.shape, bool), partial(self.dataset.read, bands=bands)
        mean, std = (values[bands, None, None] for values in self.statistics)
        # A few samples at a time stay in the processor's cache from their reading to the last pass.
        count = max(1, CACHED_VALUES // image[0].size)
        for few in (slice(first, first + count) for first in range(0, len(samples), count)):
            values, finite = image[few], valid[few]
            for sample, out in zip(samples[few], values, strict=True):
                self.lay_out(sample, read, out, np.nan)
            np.isfinite(values, out=finite)
            values -= mean
            values /= std
            if not finite.all():
                values[~finite] = 0
            if self.scaling == "clipped":
                values *= 0.25
                values += 0.5
                values.clip(0, 1, out=values)
        return image, valid

    def assemble(self, samples: list[Sample], bands: np.ndarray, mask_streams: list[tuple]) -> Batch:
        image, valid = self.pixels(samples, bands)
        batch = {"image": image, "wavelengths_nm": self.dataset.wavelengths_nm[bands].astype(np.float32)}
        if self.mask_ratios:
            batch["valid"], streams = valid, [stream(*path) for path in mask_streams]
            counts = {"visible_bands": len(bands), "visible_patches": self.patches}
            for (name, count), kept in zip(counts.items(), self.visible_counts(len(bands)), strict=True):
                batch[name] = np.sort([random.permutation(count)[:kept] for random in streams])
        elif classes := self.dataset.classes:
            codes = np.empty((len(samples), self.size, self.size), np.int64)
            for sample, out in zip(samples, codes, strict=True):
                self.lay_out(sample, read_codes, out, NO_CODE)
            if classes.multi_label:
                batch["present"] = present(classes, codes)
            else:
                batch["labels"] = np.where(valid.any(1), classes.indices(codes), UNLABELLED)
        return {name: torch.from_numpy(np.ascontiguousarray(values)) for name, values in batch.items()}

    def visible_counts(self, bands: int) -> tuple[int, int]:
        counts = zip((bands, self.patches), self.mask_ratios, strict=True)
        # Rounded down, but not so that 10 * (1 - 0.9) becomes 0.
        kept = [int(round(count * (1 - masked), 6)) for count, masked in counts]
        return min(bands, max(2, kept[0])), max(1, kept[1])


def read_codes(region: Region, window: Window) -> np.ndarray:
    return np.full(window[2:], NO_CODE) if region.labels is None else region.labels.read(window)


def present(classes: Classes, codes: np.ndarray) -> np.ndarray:
    """[B,H,W] -> which classes occur in each mask, as float32 [B,classes]."""
    every = np.arange(len(classes.names))
    return np.stack([np.isin(every, mask) for mask in classes.indices(codes)]).astype(np.float32)


def crop_near(region: Region, tile: Window, side: int, down: float, across: float) -> tuple[Region, Window]:
    """A square within half a side of the tile, at the given fractions of the room that it has there.

    Crops stay near their tile, since the rest of a large region may be empty or unlabelled.
    """

    def along(axis: int, fraction: float) -> tuple[int, int]:
        first = max(tile[axis] - side // 2, region.window[axis])
        end = min(tile[axis] + tile[axis + 2] + side // 2, region.window[axis] + region.window[axis + 2])
        length = min(side, end - first)
        return first + int(fraction * (end - first - length + 1)), length

    (row, height), (column, width) = along(0, down), along(1, across)
    return region, Window(row, column, height, width)


def within(outer: Window, inner: Window) -> tuple[slice, slice]:
    """The part of `inner` that lies in `outer`, as slices of an array that holds `outer`."""
    top, left = inner.row - outer.row, inner.column - outer.column
    return slice(max(top, 0), max(top + inner.height, 0)), slice(max(left, 0), max(left + inner.width, 0))
