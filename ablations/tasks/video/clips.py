"""A user's folder of mp4 files, split by clip."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ablations.data.imagery import SPLITS
from ablations.errors import InputError
from ablations.tasks.video.clip_files import MINECRAFT, Clip, Controls, find_clips, split_clips
from ablations.tasks.video.episodes import Episode, VideoDataset

MINECRAFT_SKIP = 100  # as in WorldMem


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
