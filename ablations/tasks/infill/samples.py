"""Windows of a cube, each with a separate draw of bands and of masked cells."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from omegaconf import DictConfig

from ablations.data.dataset import SPLITS, ImageDataset, Region, evenly
from ablations.data.raster import Window
from ablations.task import Batch, Batches, InputError, stream

HELD_OUT = {"val": 512, "test": 1024}  # samples, the same for every seed
USUAL_BANDS = 16
ALL_GROUND = "pretrain"  # the stage whose regions do not depend on labels


class Draws(NamedTuple):
    """What chance decides about some samples. No pixel has been read yet."""

    tiles: np.ndarray  # [B]
    shifts: np.ndarray  # [B,2]: from the tile to the window, down and across
    bands: np.ndarray  # [B,C], ascending
    masks: np.ndarray  # [B,*mask_shape], true where masked


class Samples(NamedTuple):
    crops: list[Region]  # each is one sample's window
    bands: np.ndarray  # [B,C]
    pixels: np.ndarray  # [B,C,H,W], standardised; NaN where there is no data
    masked: np.ndarray  # [B,C,H,W]


class InfillBatches(Batches):
    def __init__(self, dataset: ImageDataset, stage: str, config: DictConfig) -> None:
        self.tiles = {split: dataset.tiles(ALL_GROUND, split) for split in SPLITS}  # those that hold data
        super().__init__(config.seed, stage, config[stage].batch_size, len(self.tiles["train"]))
        infill, self.dataset, self.patch_size = config.infill, dataset, config.model.patch_size
        self.side = dataset.window // self.patch_size
        self.hide, self.fraction, usable = infill.hide, infill.share, len(dataset.bands)
        self.bands = min(USUAL_BANDS, usable) if infill.bands == "auto" else infill.bands  # in one sample
        if self.bands > usable:
            raise InputError(f"infill.bands={self.bands}, but the data has {usable} usable bands. Lower it.")
        side = 1 if self.hide == "bands" else self.side
        # Bands, rows and columns of the things that are masked or shown as a whole.
        self.mask_shape = 1 if self.hide == "patches" else self.bands, side, side
        if math.prod(self.mask_shape) < 2:
            fix = "Use more bands" if self.hide == "bands" else "Raise data.window"
            raise InputError(
                f"infill.hide={self.hide} needs two {self.hide} in a sample: one to mask, one to show. "
                f"{fix}, or mask something else."
            )
        self.held_out_draws: dict[str, Draws] = {}

    def training(self, step: int, positions: range) -> Batch:
        return self.batch(self.trained(step, positions))

    def evaluation(self, split: str, indices: list[int]) -> Batch:
        return self.batch(self.held_out(split, indices))

    def draw(self, tiles: np.ndarray, random: np.random.Generator) -> Draws:
        """Draw a window, bands and a mask for each tile.

        A window lies up to half a side from its tile. Something is always masked, and something shown.
        """
        count, size, parts = len(tiles), self.dataset.window, math.prod(self.mask_shape)
        shifts = random.integers(size, size=(count, 2)) - size // 2
        keys = random.random((count, len(self.dataset.bands)))
        bands = np.sort(keys.argpartition(self.bands - 1)[:, : self.bands])
        masked = np.arange(parts) < min(max(round(self.fraction * parts), 1), parts - 1)
        masks = random.permuted(np.tile(masked, (count, 1)), axis=1)
        return Draws(tiles, shifts, bands, masks.reshape(count, *self.mask_shape))

    def trained(self, step: int, positions: range) -> Samples:
        random = self.stream("samples", step)
        # Tiles are drawn too, since an epoch's order would take memory for each tile of the scene.
        draws = self.draw(random.integers(self.epoch_size, size=self.batch_size), random)
        return self.samples("train", draws, positions)

    def held_out(self, split: str, indices: Sequence[int]) -> Samples:
        """The samples of a split are spread evenly over its ground."""
        if split not in self.held_out_draws:
            tiles = np.arange(HELD_OUT[split]) * len(self.tiles[split]) // HELD_OUT[split]
            self.held_out_draws[split] = self.draw(tiles, stream("infill", split))
        return self.samples(split, self.held_out_draws[split], indices)

    def adjoining(self, limit: int) -> Samples:
        """A square of test windows, up to that many a side, row by row and all with the same bands."""
        size, tiles, usable = self.dataset.window, self.tiles["test"], len(self.dataset.bands)
        region, tile = tiles[len(tiles) // 2]
        across = min(limit, region.window.height // size, region.window.width // size)
        ground = inside(region, tile.row, tile.column, across * size).window
        crops = [Region(region.image, None, window) for window in ground.tiles(size, size)]
        bands = np.array(evenly(usable, self.bands)) + usable // (2 * self.bands)
        pixels = [self.dataset.read(crop, crop.window, bands) for crop in crops]
        masks = self.draw(np.zeros(len(crops)), stream("infill", "picture")).masks
        return self.assemble(crops, np.tile(bands, (len(crops), 1)), pixels, masks)

    def samples(self, split: str, draws: Draws, indices: Sequence[int]) -> Samples:
        tiles, shifts, bands, masks = (values[list(indices)] for values in draws)
        crops, pixels = [], []
        for index, shift, sample_bands in zip(tiles.tolist(), shifts.tolist(), bands, strict=True):
            region, tile = self.tiles[split][index]
            for down, across in (shift, (0, 0)):  # a shift may leave all of the tile's data behind
                crop = inside(region, tile.row + down, tile.column + across, self.dataset.window)
                values = self.dataset.read(crop, crop.window, sample_bands)
                if not np.isnan(values).all():
                    break
            crops.append(crop)
            pixels.append(values)
        return self.assemble(crops, bands, pixels, masks)

    def assemble(
        self, crops: list[Region], bands: np.ndarray, pixels: list[np.ndarray], masks: np.ndarray
    ) -> Samples:
        standard = standardise(self.dataset, np.stack(pixels), bands)
        for axis in (3, 2, 1):
            masks = masks.repeat(standard.shape[axis] // masks.shape[axis], axis)
        return Samples(crops, bands, standard, masks)

    def batch(self, samples: Samples) -> Batch:
        """The model's batch.

        `cells` [B,C,N,P*P+1] is all that it sees: the shown pixels, and the masked fraction. `targets` and
        `scored` are [B,C,N,P*P], and `wavelengths_nm` is [B,C].
        """
        size = self.patch_size
        pixels, masked = (
            rearrange(windows, "b c (h p) (w q) -> b c (h w) (p q)", p=size, q=size)
            for windows in (samples.pixels, samples.masked)
        )
        valid = np.isfinite(pixels)
        shown, scored = valid & ~masked, valid & masked
        flag = np.einsum("bcnp->bcn", (~shown).astype(np.float32)) / size**2  # `mean` is slow on a short axis
        arrays = {
            "cells": np.concatenate([np.where(shown, pixels, 0), flag[..., None]], -1),
            "wavelengths_nm": self.dataset.wavelengths_nm[samples.bands].astype(np.float32),
            "targets": np.where(scored, pixels, 0),
            "scored": scored,
        }
        return {name: torch.from_numpy(values) for name, values in arrays.items()}


def standardise(dataset: ImageDataset, pixels: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """Standardise pixels [...,C,H,W] of the bands [...,C] with the training regions' statistics."""
    mean, std = (values[bands][..., None, None] for values in dataset.statistics)
    return (pixels - mean) / std


def inside(region: Region, row: int, column: int, size: int) -> Region:
    """The square of that size which is nearest to this corner and lies wholly in the region."""
    top, left, height, width = region.window
    row, column = max(top, min(row, top + height - size)), max(left, min(column, left + width - size))
    return Region(region.image, None, Window(row, column, size, size))
