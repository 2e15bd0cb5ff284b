"""A folder of images, with masks of the same names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ablations.data import caching
from ablations.data.files import RASTER_SUFFIXES, check_aligned, open_image, open_labels, read_wavelengths
from ablations.data.files.access import files_under, some
from ablations.data.files.alignment import overlapping
from ablations.data.imagery import SPLITS, TRANSFER, Origin, Region, corner, digest
from ablations.data.raster import Image
from ablations.data.scan import Digests, ScannedImagery, ScannedRegion
from ablations.data.splits import read_lists, split_blocks
from ablations.errors import InputError

WAVELENGTH_TOLERANCE_NM = 1.0  # a sensor's calibration drifts between acquisitions
ENVI_SUFFIXES = (".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin")
ENDING = re.compile(f"({'|'.join(map(re.escape, (*RASTER_SUFFIXES, *ENVI_SUFFIXES)))})+$", re.I)
LIST_NAME = re.compile(r"(train|val|test)(ing|id|idation)?\.(txt|csv|tsv)", re.I)


class Chips(ScannedImagery):
    is_grouped = False  # whether overlapping chips had to be kept together

    def __init__(
        self,
        *,
        root: str,
        splits: str | None = None,
        wavelengths: str | None = None,
        variable: str | None = None,
        labels_variable: str | None = None,
        band_axis: str | None = None,
        unlabelled: Sequence[int] = (0,),
        resolution_m: float | None = None,
        window: int,
        split_seed: int = 0,
        allow_leaks: bool = False,
        self_supervised: bool = False,
    ) -> None:
        """Read and split the chips.

        `self_supervised` leaves out the labels, and the chips that hold no whole window.
        """
        self.root, self.allow_leaks = Path(root), allow_leaks
        files, notices = pair_files(self.root, with_masks=not self_supervised)
        self.lists, listed = listed_splits(self.root, splits, files)
        if listed and (unlisted := files.keys() - {name for names in listed.values() for name in names}):
            notices.append(f"Chips in no list are not used: {some(unlisted)}.")
            files = {name: pair for name, pair in files.items() if name not in unlisted}

        centres = None if wavelengths is None else read_wavelengths(wavelengths)
        chips: dict[str, Region] = {}
        for name, (image_path, mask_path) in files.items():
            mask = None if mask_path is None else open_labels(mask_path, variable=labels_variable)
            image = open_image(
                image_path,
                variable=variable,
                band_axis=band_axis,
                wavelengths=centres if chips else wavelengths,  # a wrong count names the file
                label_shape=(mask.rows, mask.columns) if mask else None,
            )
            if mask:
                check_aligned(image, mask)
            chips[name] = Region(image, mask, image.extent)
        small = [name for name, chip in chips.items() if self_supervised and min(chip.window[2:]) < window]
        if len(small) == len(chips):
            raise InputError(f"Every chip in {self.root} is smaller than data.window={window}. Lower it.")
        if small:
            notices.append(f"Chips smaller than data.window={window} are not used: {some(small)}.")
            chips = {name: chips[name] for name in sorted(chips.keys() - set(small))}
        first, *others = (chip.image for chip in chips.values())
        super().__init__(first, window, resolution_m, unlabelled)
        for image in others:
            check_same_sensor(first, image)
        sizes = [image.resolution_m for image in (first, *others) if image.resolution_m]
        if not resolution_m and sizes and max(sizes) > 1.01 * min(sizes):
            notices.append(
                f"The chips have pixels of {min(sizes):g} to {max(sizes):g} m, and all are taken for "
                f"{self.resolution_m:g} m. Resample them to one size, or set data.resolution_m."
            )
        self.notices += notices
        self.choose_bands([band for image in (first, *others) for band in image.bad_bands])

        parts = self.scan_all(chips)
        self.drop_dead_bands(str(self.root / "images"))
        self.mask_outliers([part.region for part in parts.values()])
        labelled = next(iter(chips.values())).labels is not None
        self.name_classes(str(self.root / "labels") if labelled else None, {})
        self.assign(
            self.from_lists(parts, listed, split_seed)
            if listed
            else self.at_random(list(parts.values()), split_seed)
        )
        every = sorted(pixels for pixels, _ in self.digests.values())
        self.origin = Origin(digest(every), self.identity("pretrain")["chips"])

    def scan_all(self, chips: dict[str, Region]) -> dict[str, ScannedRegion]:
        small = sum(caching.float_bytes(chip.image) for chip in chips.values()) <= caching.MEMORY_BYTES
        self.digests: dict[ScannedRegion, tuple[str, str]] = {}  # of pixels and of labels
        parts = {}
        for name, chip in chips.items():
            if small:
                mask = chip.labels and caching.quick_labels(chip.labels)
                chip = Region(caching.in_memory(chip.image), mask, chip.window)
            digests = Digests()
            digests.pixels.update(str(tuple(chip.window)).encode())
            if (part := self.scan(chip, digests)).codes:
                parts[name] = part
                self.digests[part] = digests.pixels.hexdigest(), digests.labels.hexdigest()
        if empty := chips.keys() - parts.keys():
            self.notices.append(f"Chips that are all no-data are not used: {some(empty)}.")
        return parts

    def from_lists(
        self, parts: dict[str, ScannedRegion], listed: dict[str, list[str]], seed: int
    ) -> dict[str, list[ScannedRegion]]:
        # In the order of their names, so that the order of a list changes nothing.
        splits = {
            split: [parts[name] for name in sorted(parts.keys() & listed.get(split, []))] for split in SPLITS
        }
        if "val" not in listed and splits["train"]:
            drawn = self.at_random(splits["train"], seed)
            splits |= {"train": drawn["train"] + drawn["test"], "val": drawn["val"]}
            self.notices.append(f"There is no val list, so {len(drawn['val'])} training chips validate.")
        return splits | {TRANSFER: splits["test"]}

    def at_random(self, parts: list[ScannedRegion], seed: int) -> dict[str, list[ScannedRegion]]:
        """Split the chips at random, balanced by class. Copies, and chips that overlap, stay together."""
        pixels = [self.digests[part][0] for part in parts]
        places = DisjointSet(pixels)

        def divide() -> list[str]:
            members: dict[str, dict[str, ScannedRegion]] = defaultdict(dict)
            for own, part in zip(pixels, parts, strict=True):
                members[places[own]][own] = part
            counts = [self.class_counts(list(place.values())).sum(0) for place in members.values()]
            split_of = dict(zip(members, split_blocks(np.array(counts), seed), strict=True))
            return [split_of[places[own]] for own in pixels]

        chosen, pairs = (
            divide(),
            [] if self.allow_leaks else overlapping([part.region.image for part in parts]),
        )
        if any((chosen[first] == "train") != (chosen[second] == "train") for first, second in pairs):
            for first, second in pairs:
                places.merge(pixels[first], pixels[second])
            chosen, self.is_grouped = divide(), True
        return {TRANSFER: parts} | {
            split: [part for part, own in zip(parts, chosen, strict=True) if own == split] for split in SPLITS
        }

    def check_trainable(self) -> None:
        if empty := self.empty_splits():
            kind = "labelled chip" if self.classes else "chip"
            if self.is_grouped:
                raise InputError(
                    f"The chips in {self.root} overlap so much that no split keeps them apart.\n"
                    "Cut them without overlap, or use the whole image with data=scene."
                )
            if self.lists:
                raise InputError(
                    f"The lists in {self.lists} leave {empty[0]} without a {kind}. "
                    f"Add some to {empty[0]}.txt."
                )
            raise InputError(
                f"{self.root} has too few {kind}s to split into train, val and test. "
                "Add more, or use one image with data=scene."
            )
        if leaks := self.leaks(()):
            raise InputError(
                f"A chip is in two splits: {leaks[0]}. Remove one of them from the lists in {self.lists}."
            )
        if (shared := self.shared_ground()) and not self.allow_leaks:
            raise InputError(
                f"Leakage: {shared[0]}\nKeep places apart in the lists in {self.lists}, or set "
                "data.allow_leaks=true."
            )
        super().check_trainable()
        self.notices += shared

    def shared_ground(self) -> list[str]:
        """A warning, if held-out chips show places that training chips do."""
        held_out = [region.image for split in SPLITS[1:] for region in self.regions("pretrain", split)]
        trained = [region.image for region in self.regions("pretrain", "train")]
        count = len(held_out)
        crossing = (min(pair) for pair in overlapping(held_out + trained) if min(pair) < count <= max(pair))
        if not (shared := {held_out[index].name for index in crossing}):
            return []
        return [
            f"Held-out chips overlap training chips on the map, which flatters the scores: {some(shared)}."
        ]

    def leaks(self, stages: Sequence[str]) -> list[str]:
        """A message for each chip whose pixels are also in another split, under any name."""
        seen: dict[str, tuple[str, str]] = {}
        found = []
        for split in SPLITS:
            for part in self.parts["pretrain", split]:
                name = part.region.image.name
                other_split, other = seen.setdefault(self.digests[part][0], (split, name))
                if other_split != split:
                    found.append(f"{name} ({split}) has the same pixels as {other} ({other_split})")
        return found

    def identity(self, stage: str) -> dict[str, Any]:
        kept = 2 if stage == "finetune" else 1
        contents = [[self.digests[part][:kept] for part in self.parts[stage, split]] for split in SPLITS]
        return self.common_identity() | {
            "chips": digest(contents),
            "codes": self.class_codes() if stage == "finetune" else None,
            # Chips without labels train nothing in this stage, but they count in the normalisation.
            "all": digest([self.digests[part][0] for part in self.parts["pretrain", "train"]]),
        }

    def view(self) -> Region:
        stage = "finetune" if self.classes else "pretrain"
        parts = self.parts[stage, "test"] or self.parts[stage, TRANSFER]
        return corner(max(parts, key=lambda part: len(part.codes)).region, self.window)


def check_same_sensor(first: Image, image: Image) -> None:
    if image.bands != first.bands:
        raise InputError(
            f"{image.name} has {image.bands} bands, but {first.name} has {first.bands}. "
            "Keep one sensor's chips in a folder."
        )
    assert first.wavelengths_nm is not None
    if (
        image.wavelengths_nm is None
        or np.abs(image.wavelengths_nm - first.wavelengths_nm).max() > WAVELENGTH_TOLERANCE_NM
    ):
        raise InputError(
            f"{image.name} does not state the wavelengths that {first.name} does. "
            "If their bands are the same, list them for all chips: data.wavelengths=FILE."
        )


def chip_name(path: str) -> str:
    """A chip's path without its extension, in one Unicode form: macOS stores accents apart."""
    return ENDING.sub("", unicodedata.normalize("NFC", path))


def pair_files(root: Path, with_masks: bool = True) -> tuple[dict[str, tuple[Path, Path | None]], list[str]]:
    """Each chip's image and mask by its name, in order, and notices."""
    if not (root / "images").is_dir():
        raise InputError(
            f"{root} has no folder images/. Set data.root to the folder that holds images/ and labels/."
        )
    images, notices = rasters_in(root / "images")
    has_masks = (root / "labels").is_dir()
    if has_masks and not with_masks:
        notices.append(f"{root / 'labels'} is not read: this task needs no labels.")
    if with_masks and not has_masks:
        notices.append(f"{root} has no folder labels/, so there is only pretraining.")
    if not (with_masks and has_masks):
        return {name: (path, None) for name, path in images.items()}, notices
    masks, more = rasters_in(root / "labels")
    for ours, theirs, kind, folder in ((images, masks, "mask", "labels"), (masks, images, "image", "images")):
        if alone := ours.keys() - theirs.keys():
            raise InputError(
                f"{root / folder} has no {kind} of the same name as {some([ours[name] for name in alone])}. "
                f"Add the {kind}, or move the file away."
            )
    return {name: (path, masks[name]) for name, path in images.items()}, notices + more


def rasters_in(folder: Path) -> tuple[dict[str, Path], list[str]]:
    found: dict[str, Path] = {}
    others = []
    # Headers come last, since one beside a GeoTIFF only describes it.
    for path in sorted(files_under(folder), key=lambda path: (path.suffix.lower() == ".hdr", path)):
        name, suffix = chip_name(path.relative_to(folder).as_posix()), path.suffix.lower()
        if suffix not in RASTER_SUFFIXES:
            others.append(path)
        elif found.setdefault(name, path) != path and suffix != ".hdr":
            raise InputError(f"{found[name]} and {path} are both the chip {name}. Keep one.")
    if not found:
        raise InputError(f"{folder} holds no raster. Its files must end in {', '.join(RASTER_SUFFIXES)}.")
    # ENVI's data, world files and the like carry the name of their raster.
    stems = {path.with_name(path.name.partition(".")[0]) for path in found.values()}
    stray = [path for path in others if path.with_name(path.name.partition(".")[0]) not in stems]
    notices = [f"Files in no known format are not used: {some(stray)}."] if stray else []
    return dict(sorted(found.items())), notices


def listed_splits(
    root: Path, splits: str | None, chips: Collection[str]
) -> tuple[Path | None, dict[str, list[str]]]:
    """The folder of the lists, if there are any, and the chips in each."""

    def resolve(entry: str, path: Path) -> str:
        name = chip_name(entry)
        if name not in chips:  # perhaps a longer path to the image or its mask
            name = re.sub(r"^(.*/)?(images|labels)/", "", name)
        if name not in chips:
            raise InputError(f"{path} lists {entry}, which is not in images/. Correct or remove that line.")
        return name

    for folder in [Path(splits)] if splits else [root / "splits", root]:
        lists: dict[str, Path] = {}
        for path in sorted(folder.iterdir()) if folder.is_dir() else ():
            if (found := LIST_NAME.fullmatch(path.name)) and lists.setdefault(found[1].lower(), path) != path:
                raise InputError(f"{lists[found[1].lower()]} and {path} list the same split. Keep one.")
        if lists:
            return folder, read_lists(lists, resolve)
        if folder != root and (splits or folder.is_dir()):
            raise InputError(
                f"{folder} holds no train.txt, val.txt or test.txt. Set data.splits to their folder."
            )
    return None, {}
