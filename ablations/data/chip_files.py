"""Which files make up a folder of chips, and which split the user's lists put each in."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from ablations.data.files import RASTER_SUFFIXES, read_names
from ablations.errors import InputError

ENVI_SUFFIXES = (".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin")
ENDING = re.compile(f"({'|'.join(map(re.escape, (*RASTER_SUFFIXES, *ENVI_SUFFIXES)))})+$", re.I)
LIST_NAME = re.compile(r"(train|val|test)(ing|id|idation)?\.(txt|csv|tsv)", re.I)


def chip_name(path: str) -> str:
    """A chip's path without its extension, in one Unicode form: macOS stores accents apart."""
    return ENDING.sub("", unicodedata.normalize("NFC", path))


def some(names: Collection[str] | Collection[Path]) -> str:
    return min(map(str, names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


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


def files_under(folder: Path) -> list[Path]:
    """The files beneath a folder, through links too, except hidden ones."""
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    return [file for path in visible for file in (files_under(path) if path.is_dir() else [path])]


def listed_splits(
    root: Path, splits: str | None, chips: Collection[str]
) -> tuple[Path | None, dict[str, list[str]]]:
    """The folder of the lists, if there are any, and the chips in each."""
    for folder in [Path(splits)] if splits else [root / "splits", root]:
        lists: dict[str, Path] = {}
        for path in sorted(folder.iterdir()) if folder.is_dir() else ():
            if (found := LIST_NAME.fullmatch(path.name)) and lists.setdefault(found[1].lower(), path) != path:
                raise InputError(f"{lists[found[1].lower()]} and {path} list the same split. Keep one.")
        if lists:
            return folder, read_lists(lists, chips)
        if folder != root and (splits or folder.is_dir()):
            raise InputError(
                f"{folder} holds no train.txt, val.txt or test.txt. Set data.splits to their folder."
            )
    return None, {}


def read_lists(lists: dict[str, Path], chips: Collection[str]) -> dict[str, list[str]]:
    owners: dict[str, str] = {}
    for split, path in lists.items():
        for entry in read_names(path):
            name = chip_name(entry)
            if name not in chips:  # perhaps a longer path to the image or its mask
                name = re.sub(r"^(.*/)?(images|labels)/", "", name)
            if name not in chips:
                raise InputError(
                    f"{path} lists {entry}, which is not in images/. Correct or remove that line."
                )
            if owners.setdefault(name, split) != split:
                raise InputError(f"{entry} is in both {lists[owners[name]]} and {path}. Keep it in one.")
    return {split: [name for name, owner in owners.items() if owner == split] for split in lists}
