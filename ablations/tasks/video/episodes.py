"""What the video task asks of a data set: episodes, and which of their pixels show ground seen before."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ablations.errors import InputError

MAX_PIXELS = 2**28  # in one episode: 1,100 frames of 640 x 360


class Episode(NamedTuple):
    frames: np.ndarray  # uint8 [F,height,width,3]
    controls: np.ndarray  # float32 [F,C]: actions and poses
    offsets: np.ndarray  # int64 [F,2]: each frame's corner on the ground, in pixels; zeros where unknown


class Visits(NamedTuple):
    """Each is [F,height,width], and false or 0 in the given frames."""

    revisit: np.ndarray  # a given frame showed this ground, and none of the last `absence` frames did
    first_visit: np.ndarray  # no earlier frame showed it
    absence: np.ndarray  # of a revisit: how many frames ago its ground was last in view


class VideoDataset(ABC):
    controls: int  # C
    absence: int | None = None  # where offsets are known: the frames out of view that make a revisit
    tells_offsets = True  # to the model; scores always know them
    # Where `frames` and `context` are those of longer held-out episodes: the same data at training length.
    short: "VideoDataset | None" = None

    def __init__(
        self,
        frame_shape: tuple[int, int],
        frames: int,
        context: int,
        test_frames: int | None = None,
        test_context: int | None = None,
    ) -> None:
        self.frames, self.context, (self.height, self.width) = frames, context, frame_shape
        self.notices: list[str] = []
        self.lengths = {"data.": (frames, context)}  # all and given frames, by the prefix of their settings
        if test_frames is not None:
            if test_frames <= frames:
                raise InputError(f"data.test_frames={test_frames} must be above data.frames={frames}.")
            self.lengths["data.test_"] = test_frames, test_context or test_frames - (frames - context)
        elif test_context is not None:
            raise InputError("data.test_context belongs to data.test_frames. Set both, or set data.context.")
        for prefix, (length, given) in self.lengths.items():
            if given >= length:
                raise InputError(
                    f"{prefix}context={given} leaves no frame to generate. Set it below {length}."
                )
            if length * self.height * self.width > MAX_PIXELS:
                raise InputError(
                    f"{prefix}frames={length} of {self.height} x {self.width} pixels pass the limit of "
                    f"{MAX_PIXELS:,} pixels in one sample. Use fewer or smaller frames."
                )

    def lengthen(self) -> None:
        """Take the length of `test_frames`, if that is set, and keep the data as it was in `short`."""
        if held_out := self.lengths.get("data.test_"):
            self.short = copy.copy(self)
            self.frames, self.context = held_out

    @abstractmethod
    def count(self, split: str) -> int: ...

    @abstractmethod
    def training(self, index: int, random: np.random.Generator) -> Episode: ...

    @abstractmethod
    def held_out(self, split: str, index: int) -> Episode:
        """The same in every run."""

    @abstractmethod
    def leaks(self) -> list[str]: ...

    def identity(self) -> dict[str, Any]:
        sizes = {"frames": self.frames, "context": self.context, "size": [self.height, self.width]}
        return sizes | {"short": self.short and self.short.identity()}

    def visits(self, offsets: np.ndarray, scale: int = 1) -> Visits:
        """There are none without `absence`. The offsets and the result count in units of `scale` pixels."""
        corners, never = offsets - offsets.min(0), len(offsets)
        shape = self.height // scale, self.width // scale
        first_seen, last_seen = np.full((2, *corners.max(0) + shape), never)
        visits = Visits(*(np.zeros((len(offsets), *shape), kind) for kind in (bool, bool, np.int32)))
        for frame, (row, column) in enumerate(corners.tolist() if self.absence else ()):
            view = np.s_[row : row + shape[0], column : column + shape[1]]
            if frame >= self.context:
                away = frame - last_seen[view]
                visits.revisit[frame] = (first_seen[view] < self.context) & (away > self.absence)
                visits.first_visit[frame] = first_seen[view] == never
                visits.absence[frame] = np.where(visits.revisit[frame], away, 0)
            first_seen[view], last_seen[view] = np.minimum(first_seen[view], frame), frame
        return visits
