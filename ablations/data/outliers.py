"""Find the few values, such as a glint or a dead detector, that would decide a mean squared error alone."""

from collections.abc import Sequence

import numpy as np

from ablations.data.imagery import MEASURED_SIDE, Region, Tiling

DEVIATIONS = 50  # from a band's mean
FEW, FEW_FRACTION = 8, 1e-3  # of the pixels, whichever is more. Any more are a part of the scene
SAMPLED_TILES, SAMPLED_SIDE = 256, 4


def outlier_limits(
    regions: Sequence[Region], bands: np.ndarray, ranges: np.ndarray
) -> tuple[np.ndarray, int]:
    """Each band's least and greatest plausible value [2,bands], and the number of pixels beyond them.

    `ranges` [2,bands] has the least and greatest value that occurs.
    """
    tiles = Tiling(regions, SAMPLED_SIDE).sample(SAMPLED_TILES)
    sample = np.hstack([region.image.read(tile, bands).reshape(len(bands), -1) for region, tile in tiles])
    limits = np.array([plausible_range(values[np.isfinite(values)]) for values in sample]).T
    suspects = np.flatnonzero((ranges[0] < limits[0]) | (ranges[1] > limits[1]))
    by_band, pixels, total = np.zeros(len(suspects), int), list[np.ndarray](), 0
    for region in regions if len(suspects) else ():
        for tile in region.window.tiles(MEASURED_SIDE, MEASURED_SIDE):
            values = region.image.read(tile, bands[suspects]).reshape(len(suspects), -1)
            beyond = (values < limits[0, suspects, None]) | (values > limits[1, suspects, None])
            by_band, total = by_band + beyond.sum(1), total + values.shape[1]
            pixels.append(beyond[:, beyond.any(0)])
    are_few = by_band <= max(FEW, FEW_FRACTION * total)
    limits[:, suspects[~are_few]] = [[-np.inf], [np.inf]]
    return limits, sum(int(beyond[are_few].any(0).sum()) for beyond in pixels)


def plausible_range(values: np.ndarray) -> tuple[float, float]:
    """From the mean and the standard deviation of all but the most extreme values."""
    kept = np.sort(values)[FEW:-FEW].astype(np.float64)
    if len(kept) < 10 * FEW or kept[0] == kept[-1]:
        return -np.inf, np.inf
    return kept.mean() - DEVIATIONS * kept.std(), kept.mean() + DEVIATIONS * kept.std()
