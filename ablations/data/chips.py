"""A folder of images, with masks of the same names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ablations.console import listing
from ablations.data import caching
from ablations.data.dataset import SPLITS, TRANSFER, Origin, Region, sha256_of
from ablations.data.files.access import files_under
from ablations.data.files.alignment import check_aligned, overlapping
from ablations.data.files.opening import RASTER_SUFFIXES, open_image, open_labels
from ablations.data.files.tables import read_wavelengths
from ablations.data.raster import Image
from ablations.data.scan import ScannedDataset, ScannedRegion
from ablations.data.splits import by_split, read_lists, split_blocks
from ablations.errors import InputError

WAVELENGTH_TOLERANCE_NM = 1.0  # a sensor's calibration drifts between acquisitions
ENVI_SUFFIXES = (".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin")
ENDING = re.compile(f"({'|'.join(map(re.escape, (*RASTER_SUFFIXES, *ENVI_SUFFIXES)))})+$", re.I)
LIST_NAME = re.compile(r"(train|val|test)(ing|id|idation)?\.(txt|csv|tsv)", re.I)


class Chips(ScannedDataset):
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
        """`self_supervised` leaves out the labels, and the chips that hold no full window."""
        self.root, self.split_seed, self.allow_leaks, self.notices = Path(root), split_seed, allow_leaks, []
        images, masks = self.pair_files(with_masks=not self_supervised)
        self.lists, listed = listed_splits(self.root, splits, images)
        if listed:
            self.leave_out(images, images.keys() - set().union(*listed.values()), "in no list")

        centres = None if wavelengths is None else read_wavelengths(wavelengths)
        chips: dict[str, Region] = {}
        for name, path in images.items():
            mask = open_labels(masks[name], variable=labels_variable) if masks else None
            given = centres if chips else wavelengths  # the first time by its path, for a message to name it
            image = open_image(path, variable, band_axis, given, (mask.rows, mask.columns) if mask else None)
            if mask:
                check_aligned(image, mask)
            chips[name] = Region(image, mask, image.extent)
        small = [name for name, chip in chips.items() if self_supervised and min(chip.window[2:]) < window]
        self.leave_out(chips, small, f"smaller than data.window={window}")
        if not chips:
            raise InputError(f"Every chip in {self.root} is smaller than data.window={window}. Lower it.")
        cubes, notices = [chip.image for chip in chips.values()], self.notices
        super().__init__(cubes[0], window=window, resolution_m=resolution_m, unlabelled=unlabelled)
        self.notices += notices
        for cube in cubes:
            check_same_sensor(cubes[0], cube)
        self.drop_bands([band for cube in cubes for band in cube.bad_bands])
        sizes = [cube.resolution_m for cube in cubes if cube.resolution_m]
        if not resolution_m and sizes and max(sizes) > 1.01 * min(sizes):
            self.notices.append(
                f"The chips have pixels of {min(sizes):g} to {max(sizes):g} m, and all are taken for "
                f"{self.resolution_m:g} m. Resample them to one size, or set data.resolution_m."
            )

        parts, fit_in_memory = {}, sum(map(caching.float_bytes, cubes)) <= caching.MEMORY_BYTES
        for name, chip in chips.items():
            if fit_in_memory:
                mask = chip.labels and caching.quick_labels(chip.labels)
                chip = Region(caching.in_memory(chip.image), mask, chip.window)
            (parts[name],) = self.scan([chip], salt=str(tuple(chip.window)))
        self.leave_out(parts, [name for name in parts if not parts[name].codes], "that are all no-data")
        scanned, labels_name = list(parts.values()), str(self.root / "labels") if masks else None
        self.finish_scan(scanned, str(self.root / "images"), labels_name)
        self.assign(self.from_lists(parts, listed) if listed else self.at_random(scanned))
        pixels = sha256_of(sorted(part.pixel_digest for part in scanned))
        self.origin = Origin(pixels, self.identity("pretrain")["chips"])

    def leave_out(self, chips: dict[str, Any], names: Collection[str], reason: str) -> None:
        for name in names:
            del chips[name]
        if names:
            self.notices.append(f"Chips {reason} are not used: {listing(sorted(names), 2)}.")

    def pair_files(self, with_masks: bool) -> tuple[dict[str, Path], dict[str, Path]]:
        """The images and the masks, if there are any, by the names of their chips."""
        if not (self.root / "images").is_dir():
            raise InputError(f"{self.root} has no folder images/. Set data.root to the folder that holds it.")
        images, has_masks = self.rasters_in(self.root / "images"), (self.root / "labels").is_dir()
        if has_masks and not with_masks:
            self.notices.append(f"{self.root / 'labels'} is not read: this task needs no labels.")
        if with_masks and not has_masks:
            self.notices.append(f"{self.root} has no folder labels/, so there is only pretraining.")
        if not (with_masks and has_masks):
            return images, {}
        masks = self.rasters_in(self.root / "labels")
        for files, others, kind, folder in (
            (images, masks, "mask", "labels"),
            (masks, images, "image", "images"),
        ):
            if alone := [files[name] for name in files.keys() - others.keys()]:
                fault = f"{self.root / folder} has no {kind} of the same name as {listing(sorted(alone), 2)}"
                raise InputError(f"{fault}. Add the {kind}, or move the file away.")
        return images, masks

    def rasters_in(self, folder: Path) -> dict[str, Path]:
        found: dict[str, Path] = {}
        # Headers come last, since one beside a GeoTIFF only describes it.
        paths = sorted(files_under(folder), key=lambda path: (path.suffix.lower() == ".hdr", path))
        for path in paths:
            name, suffix = chip_name(path.relative_to(folder).as_posix()), path.suffix.lower()
            if suffix in RASTER_SUFFIXES and found.setdefault(name, path) != path and suffix != ".hdr":
                raise InputError(f"{found[name]} and {path} are both the chip {name}. Keep one.")
        if not found:
            raise InputError(f"{folder} holds no raster. Its files must end in {', '.join(RASTER_SUFFIXES)}.")
        # ENVI's data, world files and the like carry the name of their raster.
        stems = {path.with_name(path.name.partition(".")[0]) for path in found.values()}
        if stray := [path for path in paths if path.with_name(path.name.partition(".")[0]) not in stems]:
            self.notices.append(f"Files in no known format are not used: {listing(sorted(stray), 2)}.")
        return dict(sorted(found.items()))

    def from_lists(self, parts: dict[str, ScannedRegion], listed: dict[str, list[str]]) -> dict[str, list]:
        splits = {split: [parts[name] for name in listed.get(split, []) if name in parts] for split in SPLITS}
        if "val" not in listed and splits["train"]:
            drawn = self.at_random(splits["train"])
            splits |= {"train": drawn["train"] + drawn["test"], "val": drawn["val"]}
            self.notices.append(f"There is no val list, so {len(drawn['val'])} training chips validate.")
        return splits | {TRANSFER: splits["test"]}

    def at_random(self, parts: list[ScannedRegion]) -> dict[str, list]:
        """Split the chips at random, balanced by class. Copies, and chips that overlap, stay together."""
        digests = [part.pixel_digest for part in parts]
        groups = DisjointSet(digests)

        def divide() -> list[str]:
            members: dict[str, dict[str, ScannedRegion]] = defaultdict(dict)  # without copies
            for part in parts:
                members[groups[part.pixel_digest]][part.pixel_digest] = part
            counts = [self.class_counts(group.values()).sum(0) for group in members.values()]
            split_of = dict(zip(members, split_blocks(np.array(counts), self.split_seed), strict=True))
            return [split_of[groups[pixels]] for pixels in digests]

        chosen = divide()
        pairs = [] if self.allow_leaks else overlapping([part.region.image for part in parts])
        if any((chosen[first] == "train") != (chosen[second] == "train") for first, second in pairs):
            for first, second in pairs:
                groups.merge(digests[first], digests[second])
            chosen, self.is_grouped = divide(), True
        return by_split(parts, chosen)

    def why_empty(self, splits: list[str]) -> str:
        kind = "labelled chip" if self.classes else "chip"
        if self.is_grouped:
            return (
                f"The chips in {self.root} overlap so much that no split keeps them apart.\n"
                "Cut them without overlap, or use the entire image with data=scene."
            )
        if self.lists:
            return f"The lists in {self.lists} leave {splits[0]} without a {kind}. Add some to its list."
        return f"{self.root} has too few {kind}s for three splits. Add more, or use an image with data=scene."

    def check_trainable(self) -> None:
        super().check_trainable()
        lists = f"the lists in {self.lists}"
        if leaks := self.leaks(()):
            raise InputError(f"A chip is in two splits: {leaks[0]}. Remove one of them from {lists}.")
        if (shared := self.shared_ground()) and not self.allow_leaks:
            raise InputError(f"Leakage: {shared[0]}\nSeparate them in {lists}, or set data.allow_leaks=true.")
        self.notices += shared

    def shared_ground(self) -> list[str]:
        """A warning, if held-out chips show ground that training chips do."""
        held_out = [region.image for split in SPLITS[1:] for region in self.regions("pretrain", split)]
        trained = [region.image for region in self.regions("pretrain", "train")]
        pairs = overlapping(held_out + trained)
        shared = {held_out[min(pair)].name for pair in pairs if min(pair) < len(held_out) <= max(pair)}
        warning = "Held-out chips overlap training chips on the map, which flatters the scores"
        return [f"{warning}: {listing(sorted(shared), 2)}."] if shared else []

    def leaks(self, stages: Sequence[str]) -> list[str]:
        """A message for each chip whose pixels are also in another split, under any name."""
        seen: dict[str, tuple[str, str]] = {}
        found = []
        for split in SPLITS:
            for part in self.parts["pretrain", split]:
                name = part.region.image.name
                other_split, other = seen.setdefault(part.pixel_digest, (split, name))
                if other_split != split:
                    found.append(f"{name} ({split}) has the same pixels as {other} ({other_split})")
        return found

    def identity(self, stage: str) -> dict[str, Any]:
        def digests(part: ScannedRegion) -> tuple[str, ...]:
            return (part.pixel_digest, part.label_digest) if stage == "finetune" else (part.pixel_digest,)

        return super().identity(stage) | {
            "chips": sha256_of([list(map(digests, self.parts[stage, split])) for split in SPLITS]),
            "codes": self.class_codes() if stage == "finetune" else None,
            # Chips without labels train nothing in this stage, but they count in the normalisation.
            "all": sha256_of([part.pixel_digest for part in self.parts["pretrain", "train"]]),
        }

    def view(self) -> Region:
        parts = self.parts[self.last_stage, "test"] or self.parts[self.last_stage, TRANSFER]
        return self.corner(max(parts, key=lambda part: len(part.codes)).region)


def check_same_sensor(first: Image, image: Image) -> None:
    if image.bands != first.bands:
        fault = f"{image.name} has {image.bands} bands, but {first.name} has {first.bands}"
        raise InputError(f"{fault}. Keep one sensor's chips in a folder.")
    stated, expected = image.wavelengths_nm, first.wavelengths_nm
    if stated is None or np.abs(stated - expected).max() > WAVELENGTH_TOLERANCE_NM:
        raise InputError(
            f"{image.name} does not state the wavelengths that {first.name} does. "
            "If their bands are the same, list them for all chips: data.wavelengths=FILE."
        )


def chip_name(path: str) -> str:
    """A chip's path without its extension, in one Unicode form: macOS stores accents apart."""
    return ENDING.sub("", unicodedata.normalize("NFC", path))


def listed_splits(root: Path, splits: str | None, chips: Collection[str]) -> tuple[Path | None, dict]:
    """The folder of the lists, if there are any, and the sorted names of the chips in each split."""

    def resolve(entry: str, path: Path) -> str:
        name = chip_name(entry)
        if name not in chips:  # perhaps a longer path to the image or its mask
            name = re.sub(r"^(.*/)?(images|labels)/", "", name)
        if name not in chips:
            raise InputError(f"{path} lists {entry}, which is not in images/. Correct or remove that line.")
        return name

    folder = Path(splits) if splits else root / "splits" if (root / "splits").is_dir() else root
    lists: dict[str, Path] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if (found := LIST_NAME.fullmatch(path.name)) and lists.setdefault(found[1].lower(), path) != path:
            raise InputError(f"{lists[found[1].lower()]} and {path} list the same split. Keep one.")
    if not lists and folder != root:
        raise InputError(f"{folder} has no train.txt, val.txt or test.txt. Set data.splits to their folder.")
    return folder if lists else None, read_lists(lists, resolve)
