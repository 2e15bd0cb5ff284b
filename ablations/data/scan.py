"""Users' data is read once before training: to validate and fingerprint it, and to learn what lies where."""

import hashlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ablations.data.dataset import MEASURED_SIDE, SPLITS, Classes, ImageDataset, Region, TileIndex, occupied
from ablations.data.raster import NO_CODE, Image
from ablations.errors import InputError

ASSUMED_RESOLUTION_M = 30.0
FLAT_BELOW = 1e-7  # of the mean, a standard deviation is only rounding
MAX_CLASSES = 1000
READ_SIDE = 128
OUTLIER_STDS = 50  # from a band's mean
FEW, FEW_FRACTION = 8, 1e-3  # of the pixels, whichever is more. Any more outliers are a part of the scene
SAMPLED_TILES, SAMPLED_SIDE = 256, 4
NO_VALID_PIXEL = "has no valid pixel: all of it is no-data. Check the file and its no-data value."


class ScannedRegion(NamedTuple):
    """A block of a scene, or a chip."""

    region: Region
    codes: Counter  # how many of its valid pixels have each code
    useful: dict[str, np.ndarray]  # for each stage, which of its tiles have something to learn from
    pixel_digest: str  # both also cover the regions that the same scan read before it
    label_digest: str


class ScannedDataset(ImageDataset):
    """An image data set of which every pixel has been seen, so that no step is spent on an empty tile."""

    parts: dict[tuple[str, str], list[ScannedRegion]]  # by stage and split

    def __init__(
        self,
        image: Image,
        *,
        window: int,
        resolution_m: float | None = None,
        unlabelled: Sequence[int] = (0,),
        class_names: Sequence[str] = (),
    ) -> None:
        """`image` stands for all the images. `class_names` are those of the codes from 1 up."""
        if image.wavelengths_nm is None:
            # Wavelengths would not help an empty file, so that is said first.
            blocks = image.extent.tiles(READ_SIDE, READ_SIDE)
            if not any(np.isfinite(image.read(block, np.arange(image.bands))).any() for block in blocks):
                raise InputError(f"{image.name} {NO_VALID_PIXEL}")
            raise InputError(f"{image.name} states no wavelengths. List them with data.wavelengths=FILE.")
        self.window, self.unlabelled, self.class_names, self.notices = window, unlabelled, class_names, []
        self.resolution_m = resolution_m or image.resolution_m or ASSUMED_RESOLUTION_M
        if not (resolution_m or image.resolution_m):
            self.notices.append(
                f"The data states no pixel size in metres, so {ASSUMED_RESOLUTION_M:g} m is assumed. "
                "data.resolution_m sets it."
            )
        self.ranges = np.full((2, image.bands), np.nan)  # each stored band's least and greatest value
        self.code_counts: Counter = Counter()
        self.bands = np.argsort(image.wavelengths_nm, kind="stable")
        self.wavelengths_nm = image.wavelengths_nm[self.bands].round(3)  # the same in nm and micrometres
        self.drop_bands(image.bad_bands)

    def drop_bands(self, dropped: Sequence[int]) -> None:
        kept = ~np.isin(self.bands, dropped)
        self.bands, self.wavelengths_nm = self.bands[kept], self.wavelengths_nm[kept]

    def scan(self, regions: Iterable[Region], salt: str = "") -> Iterator[ScannedRegion]:
        pixel_hash, label_hash, size = hashlib.sha256(salt.encode()), hashlib.sha256(), self.window
        side = size * -(-READ_SIDE // size)
        for region in regions:
            top, left, height, width = region.window
            useful, counts = np.zeros((2, -(-height // size), -(-width // size)), bool), Counter[int]()
            for block in region.window.tiles(side, side):
                pixels = region.image.read(block, self.bands)
                for extremes, pick in zip(self.ranges, (np.fmin, np.fmax), strict=True):
                    extremes[self.bands] = pick(extremes[self.bands], pick.reduce(pixels, axis=(1, 2)))
                missing = np.isnan(pixels)
                pixel_hash.update(np.where(missing, np.float32(np.inf), pixels).tobytes())  # NaNs differ
                valid = ~missing.all(0)
                codes = np.full(valid.shape, NO_CODE) if region.labels is None else region.labels.read(block)
                label_hash.update(codes.tobytes())
                found, sizes = np.unique(codes[valid], return_counts=True)
                counts.update(dict(zip(found.tolist(), sizes.tolist(), strict=True)))
                labelled = valid & ~np.isin(codes, [NO_CODE, *self.unlabelled])
                tiles = occupied(np.stack([valid, labelled]), size)
                row, column = (block.row - top) // size, (block.column - left) // size
                useful[:, row : row + tiles.shape[1], column : column + tiles.shape[2]] = tiles
            self.code_counts.update(counts)
            if region.labels is not None and len(self.class_codes()) > MAX_CLASSES:
                fault = f"brings the classes over the limit of {MAX_CLASSES:,}"
                raise InputError(f"{region.labels.name} {fault}. Check that it is a class map.")
            by_stage = {"pretrain": useful[0].ravel(), "finetune": useful[1].ravel()}
            yield ScannedRegion(region, counts, by_stage, pixel_hash.hexdigest(), label_hash.hexdigest())

    def finish_scan(self, parts: Iterable[ScannedRegion], name: str, labels_name: str | None) -> None:
        """Drop the dead bands, mask the outliers and name the classes. The names are for messages."""
        if not len(self.bands):
            raise InputError(f"{name} marks every band as bad. Correct its bad-band list.")
        if not self.code_counts:
            raise InputError(f"{name} {NO_VALID_PIXEL}")
        self.drop_bands(dead := np.flatnonzero(~(self.ranges[1] > self.ranges[0])).tolist())
        if not len(self.bands):
            raise InputError(f"All valid pixels of {name} are equal: there is nothing to learn. Check it.")
        if dead:
            self.notices.append(f"Dropped {len(dead)} bad or empty bands (counted from 0): {dead}.")
        self.mask_outliers([part.region for part in parts])
        self.labels_name = labels_name
        self.classes = self.named_classes() if labels_name else None

    def mask_outliers(self, regions: Sequence[Region]) -> None:
        """Take a few wild values, such as a glint, for no-data: they alone would decide a squared error."""
        tiles, bands = TileIndex(regions, SAMPLED_SIDE).sample(SAMPLED_TILES), self.bands
        sample = np.hstack([region.image.read(tile, bands).reshape(len(bands), -1) for region, tile in tiles])
        low, high = self.limits = np.zeros_like(self.ranges)
        low[bands], high[bands] = zip(*map(plausible_range, sample), strict=True)
        suspects = bands[((self.ranges[0] < low) | (self.ranges[1] > high))[bands]]
        if not suspects.size:
            return
        found, total = [], 0
        for region in regions:
            for tile in region.window.tiles(MEASURED_SIDE, MEASURED_SIDE):
                values = region.image.read(tile, suspects).reshape(len(suspects), -1).T
                beyond = (values < low[suspects]) | (values > high[suspects])
                found.append(beyond[beyond.any(1)])
                total += len(values)
        beyond = np.concatenate(found)  # [pixels, suspects]
        are_few = beyond.sum(0) <= max(FEW, FEW_FRACTION * total)
        low[suspects[~are_few]], high[suspects[~are_few]] = -np.inf, np.inf
        self.outliers = int(beyond[:, are_few].any(1).sum())
        if self.outliers:
            self.notices.append(
                f"Pixels with values over {OUTLIER_STDS} standard deviations out: {self.outliers:,}. "
                "Those values count as no-data."
            )

    def named_classes(self) -> Classes:
        codes, names = self.class_codes(), dict(enumerate(self.class_names, 1))
        if not codes:
            raise InputError(
                f"{self.labels_name} labels no valid pixel: it holds only no-data and the codes in "
                "data.unlabelled. Check the labels and that setting."
            )
        if not names and (ignored := [code for code in self.unlabelled if code in self.code_counts]):
            fraction = sum(self.code_counts[code] for code in ignored) / self.code_counts.total()
            self.notices.append(
                f"Pixels with code {' or '.join(map(str, ignored))} ({fraction:.1%}) are treated as "
                "unlabelled. data.unlabelled=[] makes every code a class."
            )
        index_of_code = {code: index for index, code in enumerate(codes)}
        return Classes(tuple(names.get(code, str(code)) for code in codes), index_of_code)

    def drop_bands_flat_in_training(self) -> None:
        """Bands that are constant in training have no scale, so their errors would drown all others."""
        mean, std = self.measure(TileIndex(self.regions("pretrain", "train"), MEASURED_SIDE), flat=0)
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
        self.drop_bands(flat)
        self.statistics = mean[varies], std[varies]

    def class_codes(self) -> list[int]:
        return sorted(self.code_counts.keys() - {NO_CODE, *self.unlabelled})

    def class_counts(self, parts: Collection[ScannedRegion]) -> np.ndarray:
        """The number of pixels, as [parts, classes]."""
        codes = self.class_codes()
        counts = [[part.codes[code] for code in codes] for part in parts]
        return np.array(counts, dtype=np.int64).reshape(len(parts), len(codes))

    def assign(self, splits: dict[str, list[ScannedRegion]]) -> None:
        self.parts = {
            (stage, split): [part for part in parts if part.useful[stage].any()]
            for stage in ("pretrain", "finetune")
            for split, parts in splits.items()
        }

    @abstractmethod
    def why_empty(self, splits: list[str]) -> str:
        """The message for these splits having no sample."""

    def check_trainable(self) -> None:
        if empty := [split for split in SPLITS if not self.parts[self.last_stage, split]]:
            raise InputError(self.why_empty(empty))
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

    def tiles(self, stage: str, split: str) -> TileIndex:
        useful = np.concatenate([part.useful[stage] for part in self.parts[stage, split]])
        return TileIndex(self.regions(stage, split), self.window, useful)

    def identity(self, stage: str) -> dict[str, Any]:
        return {
            "wavelengths_nm": hashlib.sha256(self.wavelengths_nm.astype("<f8").tobytes()).hexdigest(),
            "window": self.window,
            **({"outliers": self.outliers} if self.outliers else {}),
            "resolution_m": self.resolution_m,
        }


def plausible_range(values: np.ndarray) -> tuple[float, float]:
    """From the mean and the standard deviation of all but the most extreme values."""
    kept = np.sort(values[np.isfinite(values)])[FEW:-FEW].astype(np.float64)
    if len(kept) < 10 * FEW or kept[0] == kept[-1]:
        return -np.inf, np.inf
    return kept.mean() - OUTLIER_STDS * kept.std(), kept.mean() + OUTLIER_STDS * kept.std()
