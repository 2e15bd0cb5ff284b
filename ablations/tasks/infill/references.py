"""Three predictions that need no network. They are fitted on the training regions, and see the same masks."""

from collections import defaultdict
from functools import cache

import numpy as np

from ablations.data.dataset import ImageDataset, TileIndex
from ablations.store.result import Scores
from ablations.task import shared
from ablations.tasks.infill.module import pooled_error
from ablations.tasks.infill.samples import ALL_GROUND, InfillBatches, standardise

RIDGE = 1e-4  # of a band's variance: enough to outweigh rounding
FITTED_PIXELS = 2**15
BLOCK_SIDE = 64
MAX_WINDOW_VALUES = 1024  # the window's equations take the cube of this in time
MAX_COVARIANCES = 2**25


def window_is_small(batches: InfillBatches) -> bool:
    """Whether the window linear reference can be had in seconds."""
    size, usable = batches.dataset.window, len(batches.dataset.bands)
    covariances = ((2 * size - 1) * usable) ** 2
    return batches.bands * size**2 <= MAX_WINDOW_VALUES and covariances <= MAX_COVARIANCES


def reference_scores(batches: InfillBatches, split: str, indices: list[int]) -> dict[str, Scores]:
    methods, reach = {"pixel mean": pixel_mean, "pixel linear": pixel_linear}, 0
    if window_is_small(batches):
        methods["window linear"], reach = window_linear, batches.dataset.window - 1
    table, totals = shared(covariances, (batches.dataset, reach)), defaultdict(list)
    for index in indices:
        _, (bands,), (pixels,), (masked,) = batches.held_out(split, [index])
        truth, masked = pixels.reshape(len(bands), -1).astype(np.float64), masked.reshape(len(bands), -1)
        shown, scored = np.isfinite(truth) & ~masked, np.isfinite(truth) & masked
        seen, of_bands = np.where(shown, truth, 0), table[bands[:, None], bands].astype(np.float64)
        for name, method in methods.items():
            errors = (method(seen, shown, of_bands) - truth)[scored]
            totals[name].append((float(np.square(errors).sum()), errors.size))
    return {name: pooled_error(split, found) for name, found in totals.items()}


def covariances(source: tuple[ImageDataset, int]) -> np.ndarray:
    """[bands,bands,2r+1,2r+1]: of a band at some pixel with another at offsets of up to r pixels from it.

    Each offset's sum is divided by all the pixels, not by its pairs. Only that keeps the covariance of
    a window positive, and its equations stable.
    """
    dataset, reach = source
    bands, tiles = np.arange(len(dataset.bands)), TileIndex(dataset.regions(ALL_GROUND, "train"), BLOCK_SIDE)
    sums = np.zeros((2 * reach + 1, 2 * reach + 1, len(bands), len(bands)), np.float32)
    counts = np.zeros(len(bands), np.float32)
    for region, window in tiles.sample(FITTED_PIXELS // (tiles[0][1].height * tiles[0][1].width) + 1):
        pixels = standardise(dataset, dataset.read(region, window, bands), bands)
        counts += np.isfinite(pixels).sum((1, 2))
        block = np.ascontiguousarray(np.where(np.isfinite(pixels), pixels, 0).transpose(1, 2, 0))
        for down in range(min(reach + 1, window.height)):
            for across in range(-reach if down else 0, reach + 1):
                left, right, width = max(-across, 0), max(across, 0), max(window.width - abs(across), 0)
                here = block[: window.height - down, left : left + width].reshape(-1, len(bands))
                there = block[down:, right : right + width].reshape(-1, len(bands))
                sums[reach + down, reach + across] += here.T @ there
    by_offset = sums.reshape(-1, len(bands), len(bands))
    by_offset[: len(by_offset) // 2] = by_offset[: len(by_offset) // 2 : -1].transpose(0, 2, 1)
    sums /= np.sqrt(np.outer(counts, counts).clip(min=1))
    return np.ascontiguousarray(sums.transpose(2, 3, 0, 1))


# Each predicts one window, [C,H*W]. `seen` is 0 where not `shown`, and `table` has the window's bands.


def pixel_mean(seen: np.ndarray, shown: np.ndarray, table: np.ndarray) -> np.ndarray:
    return np.broadcast_to(seen.sum(0) / shown.sum(0).clip(min=1), seen.shape)


def pixel_linear(seen: np.ndarray, shown: np.ndarray, table: np.ndarray) -> np.ndarray:
    reach = table.shape[-1] // 2
    covariance = table[..., reach, reach]
    # A band that is not shown has the equation RIDGE * weight = 0.
    equations = covariance * (shown.T[:, :, None] & shown.T[:, None]) + RIDGE * np.eye(len(seen))
    return covariance @ np.linalg.solve(equations, seen.T[..., None])[..., 0].T


def window_linear(seen: np.ndarray, shown: np.ndarray, table: np.ndarray) -> np.ndarray:
    rows, columns = table_indices(len(seen), table.shape[-1] // 2 + 1)
    given = shown.ravel()
    equations = table.take(rows[given, None] + columns[given]) + RIDGE * np.eye(given.sum())
    predicted = seen.flatten()
    weights = np.linalg.solve(equations, seen[shown])
    predicted[~given] = table.take(rows[~given, None] + columns[given]) @ weights
    return predicted.reshape(seen.shape)


@cache
def table_indices(bands: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The covariance of a window's values i and j lies at `rows[i] + columns[j]` in the flattened table."""
    band, row, column = np.indices((bands, size, size)).reshape(3, -1)
    offsets = 2 * size - 1
    offset = row * offsets + column
    return band * bands * offsets**2 + offsets**2 // 2 - offset, band * offsets**2 + offset
