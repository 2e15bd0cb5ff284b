"""A user's folder of mp4 files, split by clip, with the actions and poses that lie beside them."""

import hashlib
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ablations.data.dataset import SPLITS
from ablations.data.files import Video, open_video, read_minecraft, read_real_estate
from ablations.data.files.access import Stamp, files_under, reading, unchanged
from ablations.data.splits import FRACTIONS, read_lists
from ablations.errors import InputError
from ablations.models.initialisation import derive_seed
from ablations.tasks.video.episodes import Episode, VideoDataset

MINECRAFT, REAL_ESTATE = ".npz", ".txt"
SPLIT_FOLDERS = {"train": "train", "training": "train", "val": "val", "validation": "val", "test": "test"}
SAMPLED_BYTES = 2**16  # from the start, the middle and the end of a video, for its digest
MINECRAFT_SKIP = 100  # as in WorldMem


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


class Clips(VideoDataset):
    def __init__(
        self,
        root: str,
        splits: str | None,
        split_seed: int,
        skip: int | None,
        height: int,
        width: int,
        **lengths: Any,
    ) -> None:
        super().__init__((height, width), **lengths)
        if not root:
            raise InputError("data.root is empty. Set it to a folder of clips.")
        found, kind = find_clips(Path(root))
        self.skip = (MINECRAFT_SKIP if kind == MINECRAFT else 0) if skip is None else skip
        # Split first, so that no clip changes sides when data.frames does.
        assigned = split_clips(found, Path(splits) if splits else None, split_seed)
        if not all(assigned.values()):
            raise InputError(f"{root} has too few clips for training, validation and testing. Add more.")
        self.clips = {split: self.long_enough(split, assigned[split]) for split in SPLITS}
        self.reader = Controls([clip for split in SPLITS for clip in self.clips[split]], kind)
        self.controls = self.reader.width
        if unlisted := len(found) - sum(map(len, assigned.values())):
            self.notices.append(f"{unlisted:,} of {len(found):,} clips are in no list, and are left out.")
        counts = ", ".join(f"{self.count(split):,} {split}" for split in SPLITS)
        self.notices.append(f"Clips: {counts}" + (f", with their {kind} files." if kind else "."))
        contents = [[(clip.pixels_digest, clip.sidecar_digest) for clip in self.clips[s]] for s in SPLITS]
        self.digest = hashlib.sha256(str(contents).encode()).hexdigest()
        self.lengthen()  # on the same clips, so that scores compare

    def long_enough(self, split: str, clips: list[Clip]) -> list[Clip]:
        prefix = "data.test_" if split != "train" and "data.test_" in self.lengths else "data."
        frames = self.lengths[prefix][0]
        needed = self.skip + frames
        wanted = f"data.skip={self.skip} and {prefix}frames={frames} need {needed} frames"
        short = [clip.video for clip in clips if clip.video.frames < needed]
        if len(short) == len(clips):
            longest = max(short, key=lambda video: video.frames)
            raise InputError(
                f"{wanted}, but the longest {split} clip, {longest.path}, has {longest.frames}. Lower them."
            )
        if short:
            self.notices.append(
                f"{wanted}: {len(short):,} of {len(clips):,} {split} clips are shorter and left out, "
                f"such as {short[0].path}."
            )
        return [clip for clip in clips if clip.video.frames >= needed]

    def count(self, split: str) -> int:
        return len(self.clips[split])

    def training(self, index: int, random: np.random.Generator) -> Episode:
        if self.short:
            return self.short.training(index, random)
        clip = self.clips["train"][index]
        return self.episode(clip, int(random.integers(self.skip, clip.video.frames - self.frames + 1)))

    def held_out(self, split: str, index: int) -> Episode:
        return self.episode(self.clips[split][index], self.skip)

    def episode(self, clip: Clip, start: int) -> Episode:
        frames = range(start, start + self.frames)
        pixels, controls = clip.video.read(frames, self.height, self.width), self.reader.read(clip, frames)
        return Episode(pixels, controls.astype(np.float32), np.zeros((self.frames, 2), np.int64))

    def leaks(self) -> list[str]:
        trained = {clip.pixels_digest: clip.video.path for clip in self.clips["train"]}
        return [
            f"{clip.video.path}, a copy of {trained[clip.pixels_digest]}"
            for split in SPLITS[1:]
            for clip in self.clips[split]
            if clip.pixels_digest in trained
        ]

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"clips": self.digest, "skip": self.skip}
