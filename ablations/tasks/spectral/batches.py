"""Windows of imagery as model inputs: bands, crops, mosaics, flips and masks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig

from ablations.data.files.rasters import CACHED_VALUES
from ablations.data.imagery import UNLABELLED, Classes, Imagery, Region, Statistics, Tiling
from ablations.data.raster import NO_CODE, Window
from ablations.training.batches import Batch, Batches, stream

MIN_BANDS = 3  # two stay visible in pretraining, and one is masked


class Sample(NamedTuple):
    """Where an input comes from. All of a batch are drawn before any is read, which is faster."""

    crops: list[tuple[Region, Window]]  # row by row
    side: int  # of a crop
    turns: int = 0
    flipped: int = 0

    def oriented(self, values: np.ndarray) -> np.ndarray:
        values = values[..., ::-1] if self.flipped else values
        return np.rot90(values, self.turns, (-2, -1)) if self.turns else values


class SpectralBatches(Batches):
    """A batch has `image` [B,C,H,W] and `wavelengths_nm` [C]. Fine-tuning adds `labels` [B,H,W], or
    `present` [B,classes] if the task is multi-label. Pretraining adds `valid` [B,C,H,W],
    `visible_bands` [B,C'] and `visible_patches` [B,N']."""

    shared = ("wavelengths_nm",)

    def __init__(
        self,
        imagery: Imagery,
        stage: str,
        settings: DictConfig,
        seed: int,
        patch_size: int,
        scaling: str,
        statistics: Statistics | None = None,
    ) -> None:
        self.tiles = imagery.tiles(stage, "train")
        super().__init__(seed, stage, settings.batch_size, len(self.tiles))
        self.imagery, self.scaling, self.size = imagery, scaling, imagery.sample_side(stage)
        self.statistics = statistics or imagery.normalisation([stage])
        self.patches = (imagery.window // patch_size) ** 2
        self.band_sets = imagery.band_sets
        self.random_crops, self.flips, self.mosaic = settings.random_crops, settings.flips, settings.mosaic
        self.mask_ratios = (settings.hidden_bands, settings.hidden_patches) if stage == "pretrain" else None
        self.trained_bands = self.band_sets.get("id", self.band_sets["all"])
        trained = len(self.trained_bands)
        self.band_counts = [
            min(trained, max(MIN_BANDS, int(fraction * trained))) for fraction in settings.band_share
        ]

    def training(self, step: int, positions: range) -> Batch:
        random = self.stream("bands", step)
        count = random.integers(self.band_counts[0], self.band_counts[1] + 1)
        bands = np.sort(random.choice(self.trained_bands, count, replace=False))
        samples = [self.augmented(step, position) for position in positions]
        return self.assemble(samples, bands, [(self.seed, "masks", step, position) for position in positions])

    def evaluation(self, tiles: Tiling, bands: np.ndarray, indices: list[int]) -> Batch:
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
            crops = [
                (region, crop(around(tile, side // 2, region.window), side, *shift))
                for (region, tile), shift in zip(crops, shifts, strict=True)
            ]
        crops = [(self.imagery.on_some_date(region, random), window) for region, window in crops]
        return Sample(crops, side, *divmod(int(random.integers(8)) if self.flips else 0, 2))

    def lay_out(
        self, sample: Sample, read: Callable[[Region, Window], np.ndarray], out: np.ndarray, padding: float
    ) -> None:
        """Fill `out` [...,H,W] with the crops. One at a region's edge is padded."""
        if sample.crops[0][1][2:] == out.shape[-2:]:
            whole = read(*sample.crops[0])
        else:
            whole = np.full_like(out, padding)
            for index, (region, window) in enumerate(sample.crops):
                row, column = (sample.side * i for i in divmod(index, self.size // sample.side))
                whole[..., *Window(row, column, *window[2:]).slices] = read(region, window)
        out[...] = sample.oriented(whole)

    def pixels(self, samples: list[Sample], bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The normalised values and where they are valid, both [B,C,H,W]."""
        image = np.empty((len(samples), len(bands), self.size, self.size), np.float32)
        valid, read = np.empty(image.shape, bool), partial(self.imagery.read, bands=bands)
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

    def codes(self, samples: list[Sample]) -> np.ndarray:
        """[B,H,W]."""
        codes = np.empty((len(samples), self.size, self.size), np.int64)
        for sample, out in zip(samples, codes, strict=True):
            self.lay_out(sample, read_codes, out, NO_CODE)
        return codes

    def assemble(self, samples: list[Sample], bands: np.ndarray, mask_streams: list[tuple]) -> Batch:
        image, valid = self.pixels(samples, bands)
        batch = {"image": image, "wavelengths_nm": self.imagery.wavelengths_nm[bands].astype(np.float32)}
        if self.mask_ratios is not None:
            masks = [self.visible(stream(*path), len(bands)) for path in mask_streams]
            visible_bands, visible_patches = (np.stack(part) for part in zip(*masks, strict=True))
            batch |= {"valid": valid, "visible_bands": visible_bands, "visible_patches": visible_patches}
        elif classes := self.imagery.classes:
            codes = self.codes(samples)
            if classes.multi_label:
                batch["present"] = present(classes, codes)
            else:
                batch["labels"] = np.where(valid.any(1), classes.indices(codes), UNLABELLED)
        return {name: torch.from_numpy(np.ascontiguousarray(values)) for name, values in batch.items()}

    def visible_counts(self, bands: int) -> tuple[int, int]:
        assert self.mask_ratios is not None
        # Rounded down, but not so that 10 * (1 - 0.9) becomes 0.
        kept = [
            int(round(n * (1 - fraction), 6))
            for n, fraction in zip((bands, self.patches), self.mask_ratios, strict=True)
        ]
        return min(bands, max(2, kept[0])), max(1, kept[1])

    def visible(self, random: np.random.Generator, bands: int) -> list[np.ndarray]:
        counts = zip((bands, self.patches), self.visible_counts(bands), strict=True)
        return [np.sort(random.permutation(count)[:kept]) for count, kept in counts]


def read_codes(region: Region, window: Window) -> np.ndarray:
    return np.full(window[2:], NO_CODE) if region.labels is None else region.labels.read(window)


def present(classes: Classes, codes: np.ndarray) -> np.ndarray:
    """[B,H,W] -> which classes occur in each mask, as float32 [B,classes]."""
    every = np.arange(len(classes.names))
    return np.stack([np.isin(every, mask) for mask in classes.indices(codes)]).astype(np.float32)


def around(tile: Window, margin: int, bounds: Window) -> Window:
    """Crops stay near their tile, since the rest of a large region may be empty or unlabelled."""
    top, left = max(tile.row - margin, bounds.row), max(tile.column - margin, bounds.column)
    bottom = min(tile.row + tile.height + margin, bounds.row + bounds.height)
    right = min(tile.column + tile.width + margin, bounds.column + bounds.width)
    return Window(top, left, bottom - top, right - left)


def crop(area: Window, side: int, down: float, across: float) -> Window:
    """A square inside the area, at the given fractions of the room that it leaves."""
    row, column, height, width = area
    tall, wide = min(side, height), min(side, width)
    return Window(
        row + int(down * (height - tall + 1)), column + int(across * (width - wide + 1)), tall, wide
    )
