"""The mp4 files under a folder, their splits, and the actions and poses that lie beside them."""

import hashlib
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ablations.data.files import Video, open_video, read_minecraft, read_real_estate
from ablations.data.files.access import Stamp, files_under, reading, unchanged
from ablations.data.imagery import SPLITS
from ablations.data.splits import FRACTIONS, read_lists
from ablations.errors import InputError
from ablations.models.initialisation import derive_seed

MINECRAFT, REAL_ESTATE = ".npz", ".txt"
SPLIT_FOLDERS = {"train": "train", "training": "train", "val": "val", "validation": "val", "test": "test"}
SAMPLED_BYTES = 2**16  # from the start, the middle and the end of a video, for its digest


class Clip(NamedTuple):
    name: str  # its path under the root, without the extension
    video: Video
    sidecar: Path | None
    pixels_digest: str
    sidecar_digest: str | None


def find_clips(root: Path) -> tuple[list[Clip], str | None]:
    """The clips in order of name, and the extension of the files beside them, if there are any."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Set data.root to a folder of clips.")
    files: dict[tuple[str, str], Path] = {}  # by name and lower-case extension
    for path in files_under(root):
        key = path.relative_to(root).with_suffix("").as_posix(), path.suffix.lower()
        if key[1] in (".mp4", MINECRAFT, REAL_ESTATE) and files.setdefault(key, path) != path:
            raise InputError(f"{files[key]} and {path.name} differ only in case. Keep one.")
    names = sorted(name for name, extension in files if extension == ".mp4")
    if not names:
        raise InputError(f"{root} holds no mp4 file. Set data.root to a folder of clips.")
    kind = next((kind for kind in (MINECRAFT, REAL_ESTATE) if any((n, kind) in files for n in names)), None)
    if kind and (lacking := [name for name in names if (name, kind) not in files]):
        raise InputError(
            f"{files[lacking[0], '.mp4']} has no {kind} file beside it, but {len(names) - len(lacking)} of "
            f"the {len(names)} clips do. Add it, or remove the clip."
        )
    clips = []
    for name in names:
        video, sidecar = open_video(files[name, ".mp4"]), files[name, kind] if kind else None
        pixels = sampled_digest(video.path) + video.corrections
        clips.append(Clip(name, video, sidecar, pixels, full_digest(sidecar) if sidecar else None))
    return clips, kind


def sampled_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        for start in (0, size // 2, max(size - SAMPLED_BYTES, 0)):
            file.seek(start)
            digest.update(file.read(SAMPLED_BYTES))
    return digest.hexdigest()


def full_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def split_clips(clips: list[Clip], lists: Path | None, seed: int) -> dict[str, list[Clip]]:
    """By the user's lists, else by top folders. What those leave open is drawn from the training clips."""
    split_of = by_lists(clips, lists) if lists else by_folders(clips)
    drawn = sorted((name for name in split_of if split_of[name] == "train"), key=partial(derive_seed, seed))
    unused = iter(drawn)
    for split, fraction in zip(SPLITS[1:], FRACTIONS[1:], strict=True):
        if split not in split_of.values():
            split_of |= dict.fromkeys(islice(unused, max(1, round(fraction * len(drawn)))), split)
    return {split: [clip for clip in clips if split_of.get(clip.name) == split] for split in SPLITS}


def by_folders(clips: list[Clip]) -> dict[str, str]:
    tops = {clip.name: clip.name.partition("/")[0].lower() for clip in clips if "/" in clip.name}
    split_of = {name: SPLIT_FOLDERS[top] for name, top in tops.items() if top in SPLIT_FOLDERS}
    if split_of and (outside := [clip for clip in clips if clip.name not in split_of]):
        raise InputError(
            f"{outside[0].video.path} lies outside the folders of the splits "
            f"({', '.join(SPLIT_FOLDERS)}), which other clips are in. Move it into one, or set data.splits."
        )
    return split_of or {clip.name: "train" for clip in clips}


def by_lists(clips: list[Clip], folder: Path) -> dict[str, str]:
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Set data.splits to one with train.txt, val.txt, test.txt."
        )
    known = {clip.name for clip in clips}

    def resolve(entry: str, path: Path) -> str:
        if (name := entry[:-4] if entry.lower().endswith(".mp4") else entry) not in known:
            raise InputError(
                f"{path} lists {entry}, which is no clip under data.root. "
                f"Write each clip's path from there, such as {clips[0].name}.mp4."
            )
        return name

    listed = read_lists({split: folder / f"{split}.txt" for split in SPLITS}, resolve)
    return {name: split for split, names in listed.items() for name in names}


class Controls:
    """Turns the files beside the clips into numbers for each frame. Reads, and so checks, every one."""

    MAX_CATEGORIES = 256
    WAVELENGTHS = 4.0 ** np.arange(1, 6)  # of the position code, in blocks

    def __init__(self, clips: list[Clip], kind: str | None) -> None:
        self.kind, self.categories = kind, [np.empty(0, np.int64)] * 8
        self.stamps = {clip.sidecar: Stamp.of(clip.sidecar) for clip in clips if clip.sidecar}
        posed = {}
        for clip in clips:
            play = self.load(clip)
            if kind == MINECRAFT:
                posed[play.poses is not None] = clip.sidecar
                self.categories = list(map(np.union1d, self.categories, play.actions.T))
                if max(map(len, self.categories)) > self.MAX_CATEGORIES:
                    raise InputError(
                        f"With {clip.sidecar}, a column of actions has over {self.MAX_CATEGORIES} different "
                        "values. Save actions as categories."
                    )
        if len(posed) > 1:
            raise InputError(f"{posed[True]} has poses but {posed[False]} has none. Make all clips alike.")
        self.width = self.read(clips[0], range(1)).shape[1]

    def load(self, clip: Clip) -> Any:
        if clip.sidecar:
            with unchanged(self.stamps.get(clip.sidecar)):
                read = read_minecraft if self.kind == MINECRAFT else read_real_estate
                return read(clip.sidecar, clip.video.frames)

    def read(self, clip: Clip, frames: range) -> np.ndarray:
        """[F,C]. Positions count from the first of these frames, since each clip has a different origin."""
        if clip.sidecar is None:
            return np.empty((len(frames), 0))
        if self.kind == REAL_ESTATE:
            cameras = self.load(clip)
            rotations, shifts = np.split(cameras.world_to_camera[frames], [3], axis=2)
            turns = rotations @ rotations[0].T
            relative = np.concatenate([turns, shifts - turns @ shifts[0]], axis=2)
            return np.hstack([relative.reshape(-1, 12), cameras.intrinsics[frames]])
        play = self.load(clip)
        parts = [play.actions[frames, index, None] == values for index, values in enumerate(self.categories)]
        if play.poses is not None:
            positions, directions = np.split(play.poses[frames], [3], axis=1)
            phases = 2 * np.pi * (positions - positions[0])[..., None] / self.WAVELENGTHS
            angles = np.hstack([phases.reshape(len(frames), -1), np.radians(directions)])
            parts += [np.sin(angles), np.cos(angles)]
        return np.hstack(parts)
