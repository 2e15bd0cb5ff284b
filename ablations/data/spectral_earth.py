"""SpectralEarth (Braham et al., 2024, arXiv:2408.08447): EnMAP tiles for pretraining, and five tasks.

The pretraining tiles are too many to look through, so each is opened only when it is drawn.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ablations.console import listing
from ablations.data.dataset import (
    SPLITS,
    TRANSFER,
    Classes,
    ImageDataset,
    Region,
    Statistics,
    TileIndex,
    sha256_of,
)
from ablations.data.files.access import reading, version
from ablations.data.files.alignment import check_aligned
from ablations.data.files.opening import open_image, open_labels
from ablations.data.files.plain_tiff import open_plain_tiff
from ablations.data.files.tables import read_names, read_statistics, read_wavelengths
from ablations.data.raster import Image, Window
from ablations.data.splits import read_lists
from ablations.data.tile_cache import TileCache
from ablations.errors import InputError

# Each task's classes in order. A plus joins the codes that make up one class.
TASKS = {
    "enmap_cdl": "1 2 3 4 5 6 45 54 69 72 75 76 204 210",
    "enmap_bdforet": "1 2 3 4 5 7 9 10 11 12 14 16",
    "enmap_bnetd": "1 2 3 6 9 10 13 15 16 21",
    "enmap_eurocrops": "3301090205 3301010600 3301090303 3301010800 3301090301 3303060000 3303030600 "
    "3303050000 3303030100 3301060500 3301060300 3303010000 3301020000 3301160000 3301029900",
    "enmap_corine": "111+112 121 211+212+213 221+222+223+241 231 242 243 244 311 312 313 321+333 322+323 "
    "324 331 411+412 421+422 511+512 521+522+523",
}
MULTI_LABEL = ("enmap_corine",)
ENMAP_NM = read_wavelengths(Path(__file__).parent / "bands/enmap.csv")
PRETRAINING = "pretraining"  # as `statistics`, in place of a file
HELD_OUT_EVERY = 200  # one pretraining location in so many validates, and one tests
FINGERPRINTED = 16  # files of each split whose pixels enter its identity


@lru_cache(maxsize=64)
def open_tile(path: Path, _version: object) -> Image:
    plain = open_plain_tiff(path)
    return plain if plain and plain.bands == len(ENMAP_NM) else open_image(path, wavelengths=ENMAP_NM)


@dataclass(kw_only=True, eq=False)
class Tile(Image):
    """A file, or a location's folder, which stands for its first date."""

    image: Image | None = None  # a task's tile is opened once, before training

    def opened(self) -> Image:
        path = dates_of(self.name)[0]
        with reading(path):
            image = self.image or open_tile(path, version(path))
        if image.extent != self.extent:
            sizes = f"{image.rows} x {image.columns} pixels, but other tiles are {self.rows} x {self.columns}"
            raise InputError(f"{path} is {sizes}. Download it again.")
        return image

    def read(self, window: Window, bands: np.ndarray) -> np.ndarray:
        return self.opened().read(window, bands)


class Locations(Sequence[Region]):
    """Regions that are made on demand, since there are hundreds of thousands."""

    def __init__(self, folder: Path, names: np.ndarray, like: Tile) -> None:
        self.folder, self.names, self.like = folder, names, like

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        return Region(replace(self.like, name=str(self.folder / self.names[index])), None, self.like.extent)


class Centres(TileIndex):
    """One window for each region, so that an epoch crops each location once."""

    def __init__(self, regions: Sequence[Region], size: int) -> None:
        self.regions, self.size = regions, size

    def __len__(self) -> int:
        return len(self.regions)

    def __getitem__(self, index: int) -> tuple[Region, Window]:
        region = self.regions[index]
        rows, columns = region.window[2:]
        height, width = min(self.size, rows), min(self.size, columns)
        return region, Window((rows - height) // 2, (columns - width) // 2, height, width)


class SpectralEarth(ImageDataset):
    def __init__(
        self,
        *,
        root: str,
        task: str | None,
        window: int,
        quadrants: bool | None = None,
        statistics: str | None = None,
        cache: str | None = None,
        cache_gb: float | None = None,
    ) -> None:
        self.root, self.task, self.window = Path(root), task, window
        if task not in (None, *TASKS):
            raise InputError(f"data.task={task} is unknown. Use {', '.join(TASKS)}, or null to pretrain.")
        if not self.root.is_dir():
            raise InputError(f"{root} is not a folder. Set data.root to the one with enmap/ and splits/.")
        if (cache is None) != (cache_gb is None):
            raise InputError("data.cache names a folder, and data.cache_gb bounds it. Set both, or neither.")
        self.quadrants, self.statistics_from = bool(quadrants) and task in MULTI_LABEL, statistics
        self.cache = TileCache(Path(cache), int(cache_gb * 1e9)) if cache and cache_gb else None
        self.resolution_m, self.notices, self.classes = 30.0, [], None
        self.bands = np.argsort(ENMAP_NM, kind="stable")
        self.wavelengths_nm = ENMAP_NM[self.bands].round(3)
        self.identities: dict[str, dict[str, Any]] = {}
        self.statistics_of = lru_cache(lambda stage: self.measure(Centres(self.regions(stage, "train"), 64)))
        if task is not None:
            self.open_task(task)

    def open_task(self, task: str) -> None:
        names = tuple(TASKS[task].split())
        codes = {int(code): index for index, name in enumerate(names) for code in name.split("+")}
        self.classes = Classes(names, codes, multi_label=task in MULTI_LABEL)
        lists = {split: self.root / f"splits/{task}/{split}.txt" for split in SPLITS}
        self.ids = read_lists(lists)
        # The lists are the benchmark, so they stand as they are.
        if shared := locations_of(self.ids["train"]) & locations_of(self.ids["val"] + self.ids["test"]):
            warning = "training shares locations with val or test, which may flatter the scores"
            self.notices.append(f"In {task}, {warning}: {listing(sorted(shared), 2)}.")
        images, masks = self.root / task / "enmap", self.root / task / task.removeprefix("enmap_")
        for split, ids in self.ids.items():
            for path in (folder / name for name in ids for folder in (images, masks)):
                if not path.is_file():
                    raise InputError(f"{path} is missing, but {lists[split]} lists it. Download it.")
        like = tile_like(images / self.ids["train"][0])

        def region(name: str) -> Region:
            image, mask = open_image(images / name, wavelengths=ENMAP_NM), open_labels(masks / name)
            tile = replace(like, name=str(images / name), image=image)
            check_aligned(tile.opened(), mask)  # now, not hours into training
            return Region(tile, mask, like.extent)

        self.labelled = {split: [region(name) for name in ids] for split, ids in self.ids.items()}

    @cached_property
    def unlabelled(self) -> dict[str, Locations]:
        """Without the val and test locations of any task, so that one pretraining serves them all."""
        folder = self.root / "enmap"
        present = {name for name in next(os.walk(folder), ("", [], []))[1] if not name.startswith(".")}
        lists = [self.root / f"splits/{task}/{split}.txt" for task in TASKS for split in SPLITS[1:]]
        held_out = locations_of(name for path in lists if path.exists() for name in read_names(path))
        names = np.array(sorted(present - held_out))
        if len(names) < len(SPLITS):
            raise InputError(
                f"{folder} holds {len(names)} locations that no task tests on, too few to pretrain. "
                "Download the pretraining tiles, or set init_from or pretrain.steps=0"
                f"{', and data.statistics to a file or null' if self.statistics_from == PRETRAINING else ''}."
            )
        like, position = tile_like(folder / names[0]), np.arange(len(names)) % HELD_OUT_EVERY
        chosen = {"train": (position != 1) & (position != 2), "val": position == 1, "test": position == 2}
        return {split: Locations(folder, names[mask], like) for split, mask in chosen.items()}

    def regions(self, stage: str, split: str) -> Sequence[Region]:
        splits = self.unlabelled if stage == "pretrain" else self.labelled
        return splits["test" if split == TRANSFER else split]

    def sample_side(self, stage: str) -> int:
        if stage == "finetune" and self.task in MULTI_LABEL and not self.quadrants:
            return self.window * -(-max(self.labelled["train"][0].window) // self.window)
        return self.window

    def tiles(self, stage: str, split: str) -> TileIndex:
        tiling = Centres if stage == "pretrain" else TileIndex
        return tiling(self.regions(stage, split), self.sample_side(stage))

    def on_some_date(self, region: Region, random: np.random.Generator) -> Region:
        if region.labels is not None:
            return region
        dates = dates_of(region.image.name)
        return replace(region, image=replace(region.image, name=str(dates[random.integers(len(dates))])))

    def read(self, region: Region, window: Window, bands: np.ndarray) -> np.ndarray:
        """Only batches use the cache. Fingerprints and statistics come from the tiles themselves."""
        tile = region.image
        if self.cache is None or not isinstance(tile, Tile):
            return super().read(region, window, bands)
        return self.cache.read(dates_of(tile.name)[0], tile.opened, window, self.bands[bands])

    def normalisation(self, stages: Sequence[str], stored: Statistics | None = None) -> Statistics:
        """By default that of the pretraining, here or in `init_from`. Without one, the task's tiles serve."""
        if self.statistics_from not in (None, PRETRAINING):
            return self.listed_statistics
        return stored or self.statistics_of("pretrain" if self.statistics_from else stages[0])

    @cached_property
    def listed_statistics(self) -> Statistics:
        mean, std = read_statistics(str(self.statistics_from), len(ENMAP_NM))
        return mean[self.bands], std[self.bands]

    def statistics_identity(self, stages: Sequence[str], stored: Statistics | None) -> Any:
        if self.statistics_from not in (None, PRETRAINING):
            return sha256_of([values.tolist() for values in self.listed_statistics])
        borrowed = self.statistics_from and not stored and "pretrain" not in stages
        return self.identity("pretrain") if borrowed else None

    def identity(self, stage: str) -> dict[str, Any]:
        """Every name, and the contents of a few files."""
        if stage in self.identities:
            return self.identities[stage]
        is_task, contents = stage == "finetune", hashlib.sha256()
        for split in SPLITS:
            for region, _ in Centres(self.regions(stage, split), self.window).sample(FINGERPRINTED):
                for date in dates_of(region.image.name):
                    pixels = replace(region.image, name=str(date)).read(region.window, self.bands[::8])
                    contents.update(np.nan_to_num(pixels, nan=np.inf).tobytes())
                if region.labels is not None:
                    contents.update(region.labels.read(region.window).tobytes())
        names = [self.ids[split] if is_task else self.unlabelled[split].names.tolist() for split in SPLITS]
        self.identities[stage] = {
            "spectral_earth": self.task if is_task else "pretraining",
            "names": sha256_of(names),
            "contents": contents.hexdigest(),
            "window": self.window,
            "quadrants": True if self.quadrants and is_task else None,
        }
        return self.identities[stage]

    def leaks(self, stages: Sequence[str]) -> list[str]:
        """By location: another date of a test tile shows the same ground. `open_task` checks the lists."""
        if not {"pretrain", "finetune"} <= set(stages):
            return []
        trained = set(self.unlabelled["train"].names.tolist())
        shared = {split: sorted(locations_of(self.ids[split]) & trained) for split in SPLITS[1:]}
        return [f"{split} location {name}" for split, names in shared.items() for name in names]

    def view(self) -> Region:
        regions = self.regions(self.last_stage, "test")
        return self.corner(regions[len(regions) // 2])


def locations_of(ids: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in ids}


def dates_of(tile: str | Path) -> list[Path]:
    """The files in a location's folder, or the file itself."""
    if not (location := Path(tile)).is_dir():
        return [location]
    with reading(location):
        names = os.listdir(location)  # noqa: PTH208 (this runs for every sample, and pathlib is slow)
    if dates := sorted(name for name in names if name.lower().endswith(".tif") and name[0] != "."):
        return [location / name for name in dates]
    raise InputError(f"{location} holds no .tif file. Download that location again, or remove it.")


def tile_like(path: Path) -> Tile:
    image = open_image(dates_of(path)[0], wavelengths=ENMAP_NM)
    return Tile(name=image.name, rows=image.rows, columns=image.columns, bands=image.bands, dtype=image.dtype)
