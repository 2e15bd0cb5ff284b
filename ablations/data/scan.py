"""Users' data is read once before training: to validate and fingerprint it, and to learn what lies where."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ablations.data.imagery import MEASURED_SIDE, SPLITS, Classes, Imagery, Region, Tiling, occupied
from ablations.data.outliers import DEVIATIONS, outlier_limits
from ablations.data.raster import NO_CODE, Image
from ablations.errors import InputError

ASSUMED_RESOLUTION_M = 30.0
FLAT_BELOW = 1e-7  # of the mean, a standard deviation is only rounding
MAX_CLASSES = 1000
READ_SIDE = 128


class Digests:
    def __init__(self) -> None:
        self.pixels, self.labels = hashlib.sha256(), hashlib.sha256()


@dataclass(frozen=True, eq=False)
class ScannedRegion:
    """A block of a scene, or a chip."""

    region: Region
    codes: Counter  # how many of its valid pixels have each code
    useful: dict[str, np.ndarray]  # for each stage, which of its tiles have something to learn from


class ScannedImagery(Imagery):
    """Imagery of which every pixel has been seen, so that no step is spent on an empty tile."""

    parts: dict[tuple[str, str], list[ScannedRegion]]  # by stage and split

    def __init__(
        self, image: Image, window: int, resolution_m: float | None, unlabelled: Sequence[int]
    ) -> None:
        """`image` stands for all the images."""
        if image.wavelengths_nm is None:
            # Wavelengths would not help an empty file, so that is said first.
            blocks = image.extent.tiles(READ_SIDE, READ_SIDE)
            if not any(np.isfinite(image.read(block, np.arange(image.bands))).any() for block in blocks):
                raise no_valid_pixel(image.name)
            raise InputError(
                f"{image.name} states no wavelengths. List them in a file: data.wavelengths=FILE."
            )
        self.window, self.unlabelled, self.notices = window, unlabelled, []
        self.resolution_m = resolution_m or image.resolution_m or ASSUMED_RESOLUTION_M
        if not (resolution_m or image.resolution_m):
            self.notices.append(
                f"The data states no pixel size in metres, so {ASSUMED_RESOLUTION_M:g} m is assumed. "
                "data.resolution_m sets it."
            )
        self.stated_nm = image.wavelengths_nm
        self.ranges = np.full((2, image.bands), np.nan)  # each stored band's least and greatest value
        self.code_counts: Counter = Counter()
        self.choose_bands(image.bad_bands)

    def choose_bands(self, dropped: Sequence[int]) -> None:
        order = np.argsort(self.stated_nm, kind="stable")
        self.bands = order[~np.isin(order, dropped)]
        self.wavelengths_nm = self.stated_nm[self.bands].round(3)  # the same in nanometres and micrometres

    def scan(self, region: Region, digests: Digests) -> ScannedRegion:
        size, (top, left, height, width) = self.window, region.window
        useful = np.zeros((2, -(-height // size), -(-width // size)), dtype=bool)
        counts: Counter = Counter()
        side = size * -(-READ_SIDE // size)
        for block in region.window.tiles(side, side):
            pixels = region.image.read(block, self.bands)
            for extremes, pick in zip(self.ranges, (np.fmin, np.fmax), strict=True):
                extremes[self.bands] = pick(extremes[self.bands], pick.reduce(pixels, axis=(1, 2)))
            missing = np.isnan(pixels)
            digests.pixels.update(np.where(missing, np.float32(np.inf), pixels).tobytes())  # NaNs differ
            valid = ~missing.all(0)
            codes = np.full(valid.shape, NO_CODE) if region.labels is None else region.labels.read(block)
            digests.labels.update(codes.tobytes())
            found, sizes = np.unique(codes[valid], return_counts=True)
            counts.update(dict(zip(found.tolist(), sizes.tolist(), strict=True)))
            tiles = occupied(np.stack([valid, valid & ~np.isin(codes, [NO_CODE, *self.unlabelled])]), size)
            row, column = (block.row - top) // size, (block.column - left) // size
            useful[:, row : row + tiles.shape[1], column : column + tiles.shape[2]] = tiles
        self.code_counts.update(counts)
        if region.labels is not None and len(self.class_codes()) > MAX_CLASSES:
            raise InputError(
                f"{region.labels.name} brings the classes over the limit of {MAX_CLASSES:,}. "
                "Check that it is a class map."
            )
        return ScannedRegion(region, counts, {"pretrain": useful[0].ravel(), "finetune": useful[1].ravel()})

    def class_codes(self) -> list[int]:
        return sorted(self.code_counts.keys() - {NO_CODE, *self.unlabelled})

    def drop_dead_bands(self, name: str) -> None:
        if not len(self.bands):
            raise InputError(f"{name} marks every band as bad. Correct its bad-band list.")
        if not self.code_counts:
            raise no_valid_pixel(name)
        dropped = np.flatnonzero(~(self.ranges[1] > self.ranges[0])).tolist()
        self.choose_bands(dropped)
        if not len(self.bands):
            raise InputError(
                f"All valid pixels of {name} are equal: there is nothing to learn. Use a larger scene."
            )
        if dropped:
            self.notices.append(f"Dropped {len(dropped)} bad or empty bands (counted from 0): {dropped}.")

    def drop_bands_flat_in_training(self) -> None:
        """Drop the bands that are constant in training.

        They have no scale, so their errors would drown all others.
        """
        mean, std = self.moments(Tiling(self.regions("pretrain", "train"), MEASURED_SIDE))
        varies = std > FLAT_BELOW * np.abs(mean)
        if not varies.any():
            raise InputError(
                "All valid training pixels are equal: there is nothing to learn. "
                "Use a larger scene, or another data.split_seed."
            )
        if flat := sorted(self.bands[~varies].tolist()):
            self.notices.append(
                f"Dropped {len(flat)} bands that are constant or empty in training (counted from 0): {flat}."
            )
        self.bands, self.wavelengths_nm = self.bands[varies], self.wavelengths_nm[varies]
        self.statistics = mean[varies], std[varies]

    def name_classes(self, source: str | None, names: Mapping[int, str]) -> None:
        """Find the classes and name them.

        `source` is what messages call the labels, or None if there are none.
        """
        self.classes, self.labels_name, codes = None, source, self.class_codes()
        if source is None:
            return
        if not codes:
            raise InputError(
                f"{source} labels no valid pixel: it holds only no-data and the codes in data.unlabelled. "
                "Check the labels and that setting."
            )
        self.classes = Classes(
            tuple(names.get(code, str(code)) for code in codes),
            {code: index for index, code in enumerate(codes)},
        )
        if not names and (ignored := [code for code in self.unlabelled if code in self.code_counts]):
            fraction = sum(self.code_counts[code] for code in ignored) / self.code_counts.total()
            self.notices.append(
                f"Pixels with code {' or '.join(map(str, ignored))} ({fraction:.1%}) are treated as "
                "unlabelled. data.unlabelled=[] makes every code a class."
            )

    def class_counts(self, parts: Sequence[ScannedRegion]) -> np.ndarray:
        """[parts, classes]."""
        codes = self.class_codes()
        counts = [[part.codes[code] for code in codes] for part in parts]
        return np.array(counts, dtype=np.int64).reshape(len(parts), len(codes))

    def assign(self, splits: Mapping[str, Sequence[ScannedRegion]]) -> None:
        self.parts = {
            (stage, split): [part for part in parts if part.useful[stage].any()]
            for stage in ("pretrain", "finetune")
            for split, parts in splits.items()
        }

    def mask_outliers(self, regions: Sequence[Region]) -> None:
        """Take a few wild values for no-data, so that they stay out of the normalisation and the scores."""
        self.limits = np.zeros_like(self.ranges)
        self.limits[:, self.bands], self.outliers = outlier_limits(
            regions, self.bands, self.ranges[:, self.bands]
        )
        if self.outliers:
            self.notices.append(
                f"Pixels with values over {DEVIATIONS} standard deviations out: {self.outliers:,}. "
                "Those values count as no-data."
            )

    def empty_splits(self) -> list[str]:
        return [
            split for split in SPLITS if not self.parts["finetune" if self.classes else "pretrain", split]
        ]

    def check_trainable(self) -> None:
        if self.classes is None:
            return
        if len(self.classes.names) < 2:
            raise InputError(
                f"{self.labels_name} holds one class, {self.classes.names[0]}, and two are needed. "
                "If 0 is a class too, set data.unlabelled=[]."
            )
        for split in SPLITS:
            lacking = np.flatnonzero(self.class_counts(self.parts["finetune", split]).sum(0) == 0)
            if names := ", ".join(self.classes.names[index] for index in lacking):
                self.notices.append(f"The {split} split lacks {names}.")

    def regions(self, stage: str, split: str) -> list[Region]:
        return [part.region for part in self.parts[stage, split]]

    def tiles(self, stage: str, split: str) -> Tiling:
        useful = np.concatenate([part.useful[stage] for part in self.parts[stage, split]])
        return Tiling(self.regions(stage, split), self.window, useful)

    def common_identity(self) -> dict[str, Any]:
        return {
            "wavelengths_nm": hashlib.sha256(self.wavelengths_nm.astype("<f8").tobytes()).hexdigest(),
            "window": self.window,
            **({"outliers": self.outliers} if self.outliers else {}),
            "resolution_m": self.resolution_m,
        }


def no_valid_pixel(name: str) -> InputError:
    return InputError(
        f"{name} has no valid pixel: all of it is no-data. Check the file and its no-data value."
    )
