"""What the video task asks of a data set."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ablations.errors import InputError

MAX_PIXELS = 2**28  # in one episode: 1,100 frames of 640 x 360


class Episode(NamedTuple):
    frames: np.ndarray  # uint8 [F,height,width,3]
    controls: np.ndarray  # float32 [F,C]: actions and poses
    offsets: np.ndarray  # int64 [F,2]: each frame's corner on the ground, in pixels; zeros where unknown


class Footage(ABC):
    controls: int  # C
    absence: int | None = None  # where offsets are known: the frames out of view that make a revisit
    tells_offsets = True  # to the model; scores always know them
    # Where `frames` and `context` are those of longer held-out episodes: the same data at training length.
    short: "Footage | None" = None

    def __init__(self, frames: int, context: int, height: int, width: int) -> None:
        if context >= frames:
            raise InputError(
                f"data.context={context} of data.frames={frames} leaves no frame to generate. Give fewer."
            )
        if frames * height * width > MAX_PIXELS:
            raise InputError(
                f"data.frames={frames} of {height} x {width} pixels pass the limit of {MAX_PIXELS:,} pixels "
                "in one sample. Use fewer or smaller frames."
            )
        self.frames, self.context, self.height, self.width = frames, context, height, width
        self.notices: list[str] = []

    @property
    def training_frames(self) -> int:
        return (self.short or self).frames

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
        short = self.short and self.short.identity()
        sizes = {"frames": self.frames, "context": self.context, "size": [self.height, self.width]}
        return sizes | {"short": short}


def held_out_length(
    frames: int, context: int, test_frames: int | None, test_context: int | None
) -> tuple[int, int]:
    """The frames and the context of validation and test episodes."""
    if test_frames is None:
        if test_context is not None:
            raise InputError(
                "data.test_context belongs to data.test_frames. Set that too, or set data.context."
            )
        return frames, context
    if test_frames <= frames:
        raise InputError(
            f"data.test_frames={test_frames} is not above data.frames={frames}. Raise it, or set null."
        )
    if test_context is not None and test_context >= test_frames:
        raise InputError(
            f"data.test_context={test_context} of data.test_frames={test_frames} leaves no frame to "
            "generate. Give fewer."
        )
    return test_frames, test_context or test_frames - (frames - context)
