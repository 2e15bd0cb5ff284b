"""The mp4 files under a folder, their splits, and the actions and poses that lie beside them."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ablations.data.files import Video, open_video, read_minecraft, read_names, read_real_estate
from ablations.data.files.access import Stamp, reading, unchanged
from ablations.data.splits import SHARES
from ablations.errors import InputError
from ablations.models.initialisation import derive_seed
from ablations.tasks.video.footage import SPLITS

MINECRAFT, REAL_ESTATE = ".npz", ".txt"
SPLIT_FOLDERS = {"train": "train", "training": "train", "val": "val", "validation": "val", "test": "test"}
SAMPLED_BYTES = 2**16  # from the start, the middle and the end of a video, for its digest


@dataclass(frozen=True)
class Clip:
    name: str  # its path under the root, without the extension
    video: Video
    sidecar: Path | None
    pixels_digest: str
    sidecar_digest: str | None


def find_clips(root: Path) -> tuple[list[Clip], str | None]:
    """The clips in order of name, and the extension of the files beside them, if there are any."""
    files = files_under(root)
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
        clips.append(Clip(name, video, sidecar, pixels, whole_digest(sidecar) if sidecar else None))
    return clips, kind


def files_under(root: Path) -> dict[tuple[str, str], Path]:
    """By name and lower-case extension. Hidden files, such as macOS's `._` twins, are not data."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Set data.root to a folder of clips.")

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    files: dict[tuple[str, str], Path] = {}
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        if any(here.samefile(above) for above in here.parents):
            raise InputError(f"{here} links to a folder that holds it. Remove the link.")
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (here / name for name in sorted(names) if not name.startswith(".")):
            key = path.relative_to(root).with_suffix("").as_posix(), path.suffix.lower()
            if key[1] in (".mp4", MINECRAFT, REAL_ESTATE) and files.setdefault(key, path) != path:
                raise InputError(f"{files[key]} and {path.name} differ only in case. Keep one.")
    return files


def sampled_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        for start in (0, size // 2, max(size - SAMPLED_BYTES, 0)):
            file.seek(start)
            digest.update(file.read(SAMPLED_BYTES))
    return digest.hexdigest()


def whole_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def split_clips(clips: list[Clip], lists: Path | None, seed: int) -> dict[str, list[Clip]]:
    """By the user's lists, else by top folders. What those leave open is drawn from the training clips."""
    splits = by_lists(clips, lists) if lists else by_folders(clips)
    drawn = sorted(splits["train"], key=lambda clip: derive_seed(seed, clip.name))
    total = len(drawn)
    for split, share in zip(SPLITS[1:], SHARES[1:], strict=True):
        if not splits[split]:
            count = max(1, round(share * total))
            splits[split], drawn = drawn[:count], drawn[count:]
    return {
        split: sorted(found, key=lambda clip: clip.name)
        for split, found in (splits | {"train": drawn}).items()
    }


def by_folders(clips: list[Clip]) -> dict[str, list[Clip]]:
    places = [
        SPLIT_FOLDERS.get(clip.name.partition("/")[0].lower()) if "/" in clip.name else None for clip in clips
    ]
    if any(places) and not all(places):
        raise InputError(
            f"{clips[places.index(None)].video.path} lies outside the folders of the splits "
            f"({', '.join(SPLIT_FOLDERS)}), which other clips are in. Move it into one, or set data.splits."
        )
    return {
        split: [clip for clip, place in zip(clips, places, strict=True) if (place or "train") == split]
        for split in SPLITS
    }


def by_lists(clips: list[Clip], folder: Path) -> dict[str, list[Clip]]:
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Set data.splits to one with train.txt, val.txt and test.txt."
        )
    known = {clip.name: clip for clip in clips}
    splits: dict[str, list[Clip]] = {split: [] for split in SPLITS}
    listed: dict[str, Path] = {}
    for split in SPLITS:
        path = folder / f"{split}.txt"
        for entry in read_names(path):
            name = entry[:-4] if entry.lower().endswith(".mp4") else entry
            if name not in known:
                raise InputError(
                    f"{path} lists {entry}, which is no clip under data.root. "
                    f"Write each clip's path from there, such as {clips[0].name}.mp4."
                )
            if name in listed:
                raise InputError(f"{entry} is listed in {listed[name]} and again in {path}. Keep one.")
            listed[name] = path
            splits[split].append(known[name])
    return splits


class Controls:
    """Turns the files beside the clips into numbers for each frame. Reads, and so checks, every one."""

    MOST_CATEGORIES = 256
    WAVELENGTHS = 4.0 ** np.arange(1, 6)  # of the position code, in blocks

    def __init__(self, clips: list[Clip], kind: str | None) -> None:
        self.kind, self.categories = kind, [np.empty(0, np.int64)] * 8
        self.stamps = {clip.sidecar: Stamp.of(clip.sidecar) for clip in clips if clip.sidecar}
        posed = {}
        for clip in clips:
            if kind == REAL_ESTATE and clip.sidecar:
                read_real_estate(clip.sidecar, clip.video.frames)
            if kind == MINECRAFT and clip.sidecar:
                play = read_minecraft(clip.sidecar, clip.video.frames)
                posed[play.poses is not None] = clip.sidecar
                self.categories = list(map(np.union1d, self.categories, play.actions.T))
                if max(map(len, self.categories)) > self.MOST_CATEGORIES:
                    raise InputError(
                        f"With {clip.sidecar}, a column of actions has over {self.MOST_CATEGORIES} different "
                        "values. Save actions as categories."
                    )
        if len(posed) > 1:
            raise InputError(
                f"{posed[True]} has poses but {posed[False]} has none. Give them to all, or to none."
            )
        self.width = self.read(clips[0], range(1)).shape[1]

    def read(self, clip: Clip, frames: range) -> np.ndarray:
        """[F,C]. Positions count from the first of these frames, since each clip has an origin of its own."""
        if clip.sidecar is None:
            return np.empty((len(frames), 0))
        if self.kind == REAL_ESTATE:
            with unchanged(self.stamps.get(clip.sidecar)):
                cameras = read_real_estate(clip.sidecar, clip.video.frames)
            rotations, shifts = np.split(cameras.world_to_camera[frames], [3], axis=2)
            turns = rotations @ rotations[0].T
            relative = np.concatenate([turns, shifts - turns @ shifts[0]], axis=2)
            return np.hstack([relative.reshape(-1, 12), cameras.intrinsics[frames]])
        with unchanged(self.stamps.get(clip.sidecar)):
            play = read_minecraft(clip.sidecar, clip.video.frames)
        parts = [
            play.actions[frames, column, None] == values for column, values in enumerate(self.categories)
        ]
        if play.poses is not None:
            places, directions = np.split(play.poses[frames], [3], axis=1)
            phases = 2 * np.pi * (places - places[0])[..., None] / self.WAVELENGTHS
            angles = np.hstack([phases.reshape(len(frames), -1), np.radians(directions)])
            parts += [np.sin(angles), np.cos(angles)]
        return np.hstack(parts)
