"""What the spectral task asks of an image data set: regions of images, assigned to splits."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ablations.data.raster import Image, Labels, Window

SPLITS = ("train", "val", "test")
TRANSFER = "transfer"  # in place of a split: what a model from other data is scored on
UNLABELLED = -1
STATISTICS_PIXELS = 1_000_000
MEASURED_SIDE = 64
VIEW_SIDE = 256

Statistics = tuple[np.ndarray, np.ndarray]  # each usable band's mean and standard deviation
SWIR_FROM_NM = 1000
MIN_TO_SPLIT = 6


class Origin(NamedTuple):
    """Digests by which a stored model recognises its training images, even when they are split anew."""

    pixels: str
    split: str


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    index_of_code: dict[int, int]  # several codes may share a class; any other code is unlabelled
    multi_label: bool = False  # a region is scored on which classes it holds, not on where they lie

    def indices(self, codes: np.ndarray) -> np.ndarray:
        known, classes = self.lookup
        nearest = np.searchsorted(known, codes).clip(max=len(known) - 1)
        return np.where(known[nearest] == codes, classes[nearest], UNLABELLED)

    @cached_property
    def lookup(self) -> np.ndarray:
        return np.array(sorted(self.index_of_code.items()), dtype=np.int64).T


@dataclass(frozen=True)
class Region:
    """A part of an image that lies wholly in one split. No input reaches outside its region."""

    image: Image
    labels: Labels | None
    window: Window


class TileIndex:
    """The windows of one size that cover some regions, numbered without being listed."""

    def __init__(self, regions: Sequence[Region], size: int, kept: np.ndarray | None = None) -> None:
        """`kept` has a flag for each window, region by region and row by row."""
        self.regions, self.size = regions, size
        self.kept = None if kept is None or kept.all() else np.flatnonzero(kept)
        counts = [-(-region.window.height // size) * -(-region.window.width // size) for region in regions]
        self.starts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self.starts[-1]) if self.kept is None else len(self.kept)

    def __getitem__(self, index: int) -> tuple[Region, Window]:
        index = index if self.kept is None else int(self.kept[index])
        owner = int(self.starts.searchsorted(index, side="right")) - 1
        region, size = self.regions[owner], self.size
        top, left, height, width = region.window
        row, column = (size * i for i in divmod(index - int(self.starts[owner]), -(-width // size)))
        return region, Window(top + row, left + column, min(size, height - row), min(size, width - column))

    def sample(self, limit: int) -> list[tuple[Region, Window]]:
        return [self[index] for index in evenly(len(self), limit)]


class ImageDataset(ABC):
    window: int  # the side of a model input, in pixels
    resolution_m: float
    bands: np.ndarray  # the usable bands' indices in the files, by ascending wavelength
    wavelengths_nm: np.ndarray  # of those bands
    classes: Classes | None
    notices: list[str]  # what users should know about how their data was read
    origin: Origin | None = None
    outliers = 0  # pixels with a value beyond its band's `limits`, which is read as no-data
    limits: np.ndarray  # [2, stored bands]

    @abstractmethod
    def regions(self, stage: str, split: str) -> Sequence[Region]: ...

    @abstractmethod
    def identity(self, stage: str) -> dict[str, Any]:
        """All about the data that can change that stage's result: contents and settings, but no paths."""

    @abstractmethod
    def view(self) -> Region:
        """What a picture of the predictions shows."""

    @abstractmethod
    def tiles(self, stage: str, split: str) -> TileIndex:
        """The samples of a split."""

    @property
    def last_stage(self) -> str:
        return "finetune" if self.classes else "pretrain"

    def corner(self, region: Region) -> Region:
        """The top left corner of a region, as large as a picture shows."""
        side = max(VIEW_SIDE, 2 * self.window)
        return replace(region, window=next(region.window.tiles(side, side)))

    def check_trainable(self) -> None:  # noqa: B027
        """Refuse splits that cannot serve, and add notices about them. Mere scoring needs no splits."""

    def sample_side(self, stage: str) -> int:
        """A sample's side: a multiple of the window, as a region with one set of labels is one sample."""
        return self.window

    def on_some_date(self, region: Region, random: np.random.Generator) -> Region:
        """The region on one of its dates, drawn at random, if its location was imaged several times."""
        return region

    def read(self, region: Region, window: Window, bands: np.ndarray) -> np.ndarray:
        """[len(bands), height, width], NaN where there is no data. `bands` index `wavelengths_nm`."""
        return self.read_stored(region, window, self.bands[bands])

    def read_stored(self, region: Region, window: Window, bands: np.ndarray) -> np.ndarray:
        """The same past any cache, where `bands` index those of the files."""
        pixels = region.image.read(window, bands)
        if not self.outliers:
            return pixels
        low, high = self.limits[:, bands, None, None]
        return np.where((pixels < low) | (pixels > high), np.float32(np.nan), pixels)

    @cached_property
    def band_sets(self) -> dict[str, np.ndarray]:
        return band_sets(self.wavelengths_nm)

    def normalisation(self, stages: Sequence[str], stored: Statistics | None = None) -> Statistics:
        """The band statistics for a run of these stages. `stored` is from `init_from`, on these bands."""
        return self.statistics

    def statistics_identity(self, stages: Sequence[str], stored: Statistics | None) -> Any:
        """What `normalisation` depends on, beyond the identities of those stages."""
        return None

    @cached_property
    def statistics(self) -> Statistics:
        """Each band's mean and standard deviation over the training regions."""
        return self.measure(TileIndex(self.regions("pretrain", "train"), MEASURED_SIDE))

    def measure(self, tiles: TileIndex, flat: float = 1) -> Statistics:
        """`flat` stands for the standard deviation of a band that is constant there, or has no data."""
        count, total, squares = np.zeros((3, len(self.bands)))
        typical = max(tiles[0][1].height * tiles[0][1].width, self.window**2)
        for region, window in tiles.sample(STATISTICS_PIXELS // typical + 1):
            pixels = self.read_stored(region, window, self.bands).astype(np.float64)
            count += np.isfinite(pixels).sum((1, 2))
            total += np.nansum(pixels, (1, 2))
            squares += np.nansum(pixels**2, (1, 2))
        mean = total / count.clip(min=1)
        std = np.sqrt((squares / count.clip(min=1) - mean**2).clip(min=0)).astype(np.float32)
        return mean.astype(np.float32), np.where(std > 0, std, np.float32(flat))

    def leaks(self, stages: Sequence[str]) -> list[str]:
        """Held-out regions that share a pixel with a training region of these stages, in a single image."""
        trained = np.array([region.window for stage in stages for region in self.regions(stage, "train")])
        return [
            f"{split} pixels at row {region.window.row}, column {region.window.column} of {region.image.name}"
            for stage in stages
            for split in SPLITS[1:]
            for region in self.regions(stage, split)
            if len(trained) and overlaps(region.window, trained)
        ]


def overlaps(window: Window, others: np.ndarray) -> bool:
    """Whether the window overlaps any of `others`, [n,4], which are laid out like a window."""
    start, stop = np.array(window[:2]), np.add(window[:2], window[2:])
    return bool(((others[:, :2] < stop) & (others[:, :2] + others[:, 2:] > start)).all(1).any())


def occupied(mask: np.ndarray, size: int) -> np.ndarray:
    """[...,H,W] -> whether each tile of that size holds a true pixel."""
    for axis in (-2, -1):
        mask = np.logical_or.reduceat(mask, np.arange(0, mask.shape[axis], size), axis=axis)
    return mask


def sha256_of(contents: list) -> str:
    return hashlib.sha256(str(contents).encode()).hexdigest()


def evenly(count: int, limit: int | None) -> list[int]:
    """At most that many of the indices below `count`, evenly spaced."""
    kept = count if limit is None else min(count, limit)
    return [index * count // kept for index in range(kept)]


def band_sets(wavelengths_nm: np.ndarray) -> dict[str, np.ndarray]:
    """Ascending indices into the sorted wavelengths. `id` leans to short waves, `shift` to long ones."""
    every = np.arange(len(wavelengths_nm))
    if len(every) < MIN_TO_SPLIT:
        return {"id": every, "all": every}
    cut = int(np.searchsorted(wavelengths_nm, SWIR_FROM_NM))
    if min(cut, len(every) - cut) < max(3, len(every) // 5):
        cut = len(every) // 2  # the sensor covers (nearly) one side only
    short, long = every[:cut], every[cut:]
    seen, shift = np.r_[fifths(short, 4), fifths(long, 2)], np.r_[fifths(short, 2), fifths(long, 4)]
    return {"id": seen, "shift": shift, "unseen": np.setdiff1d(every, seen), "all": every}


def fifths(indices: np.ndarray, count: int) -> np.ndarray:
    """That many fifths of a run of indices, evenly spaced."""
    return np.linspace(indices[0], indices[-1], len(indices) * count // 5).round().astype(np.int64)
