"""Camera flights over Indian Pines in false colour, which leave a place and return to it."""

import hashlib
import math
from typing import Any

import numpy as np
from einops import rearrange

from ablations.data.dataset import SPLITS
from ablations.data.indian_pines import load_rasters
from ablations.data.preview import COLOUR_INFRARED_NM
from ablations.data.raster import Window
from ablations.task import InputError, stream
from ablations.tasks.video.episodes import Episode, VideoDataset

REGIONS = {"train": Window(68, 0, 77, 145), "val": Window(0, 81, 64, 64), "test": Window(0, 0, 64, 77)}
FLIGHTS = {"train": 512, "val": 32, "test": 128}
ROOM = 64  # a path over the scene fits a square of this side, and so every region
MIN_REVISITS, MIN_FIRST_VISITS = 0.2, 0.05  # fractions of a flight's generated pixels
ATTEMPTS = 20  # for each flight, on average
Position = list[int]  # row and column, from 0 to `room`, in steps of the camera


class Flights(VideoDataset):
    """The camera sees `size` x `size` pixels, and moves by multiples of `stride` pixels."""

    controls = 2  # the move that led to the frame
    absence: int

    def __init__(
        self,
        size: int,
        stride: int,
        absence: int,
        positions: str = "ground",
        pieces: int | None = None,
        **lengths: Any,
    ) -> None:
        super().__init__((size, size), **lengths)
        if size % stride or size > ROOM // 2:
            raise InputError(
                f"data.size={size} must be a multiple of data.stride={stride}, and at most {ROOM // 2} "
                "so that the camera can leave a place. Change it."
            )
        self.stride, self.absence, self.pieces = stride, absence, pieces
        self.tells_offsets, self.room, self.scene = positions == "ground", ROOM, false_colour_scene()
        self.paths = {split: self.draw_paths(split) for split in SPLITS}
        self.lengthen()
        if self.short:
            # Ground that is laid has no edge, so a longer flight gets as much of it for each frame.
            self.room = round(ROOM * math.sqrt(self.frames / self.short.frames)) if pieces else ROOM
            self.paths = self.paths | {split: self.draw_paths(split) for split in SPLITS[1:]}

    def draw_paths(self, split: str) -> list[np.ndarray]:
        """Offsets [F,2] in pixels. Only paths with enough of both kinds of visit are kept."""
        random, paths = stream("paths", split), []
        view, room = self.height // self.stride, (self.room - self.height) // self.stride
        course = random, self.frames, self.context, room, max(1, 3 * view // 4)
        for attempt in range(ATTEMPTS * FLIGHTS[split]):
            path = stay_away(*course, view) if self.short else wander(*course)
            revisits, first_visits = (x[self.context :].mean() for x in self.visits(path, self.stride)[:2])
            # A long flight may leave no ground unseen.
            if revisits >= MIN_REVISITS and (self.short or first_visits >= MIN_FIRST_VISITS):
                paths.append((path - path.min(0)) * self.stride)
            if len(paths) == FLIGHTS[split]:
                return paths
            if attempt > ATTEMPTS * (len(paths) + 25):
                break
        if self.short:
            raise InputError(
                f"Too few flights of data.test_frames={self.frames} with {self.context} given frames return "
                "to ground that they left.\nGenerate about 8 frames (data.test_context), or lower data.size."
            )
        raise InputError(
            f"Too few flights of data.frames={self.frames} with data.context={self.context} find both new "
            f"ground and ground left more than data.absence={self.absence} frames ago.\n"
            "Give about half of 12 to 32 frames as context, or lower data.absence or data.size."
        )

    def count(self, split: str) -> int:
        return len(self.paths[split])

    def training(self, index: int, random: np.random.Generator) -> Episode:
        turns, flipped = divmod(int(random.integers(8)), 2)
        ground = self.scene[REGIONS["train"].slices]
        return self.fly(np.rot90(ground[::-1] if flipped else ground, turns), "train", index, random)

    def held_out(self, split: str, index: int, scene: np.ndarray | None = None) -> Episode:
        ground = (self.scene if scene is None else scene)[REGIONS[split].slices]
        return self.fly(ground, split, index, stream("start", split, index))

    def fly(self, ground: np.ndarray, split: str, index: int, random: np.random.Generator) -> Episode:
        """Offsets count from the first frame, so they do not tell where in the scene a flight is."""
        path, size = self.paths[split][index], self.height
        if self.pieces:
            ground = self.patchwork(ground, self.pieces, random)
        corners = path + random.integers(ground.shape[:2] - path.max(0) - size + 1)
        moves = np.diff(path, axis=0, prepend=path[:1]) / size
        return Episode(cut(ground, corners, size), moves.astype(np.float32), path - path[0])

    def patchwork(self, ground: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
        """A square of at least `room` pixels, laid at random from so many squares of the ground."""
        side = max(self.height // 2, 1)
        squares = cut(ground, random.integers(np.array(ground.shape[:2]) - side + 1, size=(count, 2)), side)
        laid = squares[random.integers(count, size=(-(-self.room // side),) * 2)]
        return rearrange(laid, "rows columns y x ... -> (rows y) (columns x) ...")

    def leaks(self) -> list[str]:
        """Flies the held-out flights over a scene in which each pixel holds its number."""
        numbers = np.arange(self.scene[..., 0].size).reshape(self.scene.shape[:2])
        seen, found = {"train": numbers[REGIONS["train"].slices].ravel()}, []
        for split in SPLITS[1:]:
            flown = [self.held_out(split, index, numbers).frames for index in range(self.count(split))]
            for other, pixels in seen.items():
                crossing = np.flatnonzero(np.isin(flown, pixels).any((1, 2, 3)))
                found += [f"{split} flight {index}, which crosses {other} ground" for index in crossing]
            seen[split] = np.unique(flown)
        return found + (self.short.leaks() if self.short else [])

    def identity(self) -> dict[str, Any]:
        paths = np.concatenate([path for split in SPLITS for path in self.paths[split]])
        return super().identity() | {
            "flights": hashlib.sha256(self.scene.tobytes() + paths.tobytes()).hexdigest(),
            "regions": REGIONS,
            "absence": self.absence,
            "pieces": self.pieces,
            "positions": None if self.tells_offsets else "frame",
        }


def false_colour_scene() -> np.ndarray:
    """uint8 [rows,columns,3], stretched from the 2nd to the 98th percentile of the training ground."""
    image = load_rasters()[0]
    assert image.wavelengths_nm is not None
    bands = np.abs(image.wavelengths_nm - np.array(COLOUR_INFRARED_NM)[:, None]).argmin(1)
    scene = np.moveaxis(image.read(image.extent, bands), 0, -1)
    low, high = np.percentile(scene[REGIONS["train"].slices], [2, 98], axis=(0, 1))
    return np.rint(255 * ((scene - low) / (high - low)).clip(0, 1)).astype(np.uint8)


def cut(ground: np.ndarray, corners: np.ndarray, side: int) -> np.ndarray:
    return np.stack([ground[row : row + side, column : column + side] for row, column in corners])


def towards(goal: Position, position: Position, speed: int) -> Position:
    way = [to - at for at, to in zip(position, goal, strict=True)]
    fraction = speed / max(*map(abs, way), speed)
    return [at + round(fraction * length) for at, length in zip(position, way, strict=True)]


def wander(random: np.random.Generator, frames: int, context: int, room: int, fastest: int) -> np.ndarray:
    """A path [F,2] within 0 to `room`, from goal to goal at a changing speed.

    Once the given frames are over, the first goal and most later ones are places that they showed.
    """
    positions = random.integers(room + 1, size=(frames + 1, 2)).tolist()
    speeds = random.integers((fastest + 1) // 2, fastest + 1, size=frames).tolist()
    returning, earlier = random.random(frames) < 0.7, random.integers((context + 1) // 2, size=frames)
    path, goal = [positions[-1]], positions[0]
    for frame in range(1, frames):
        if frame == context or path[-1] == goal:
            back = frame == context or (frame > context and returning[frame])
            goal = path[earlier[frame]] if back else positions[frame]
        path.append(towards(goal, path[-1], speeds[frame]))
    return np.array(path, np.int64)


def stay_away(
    random: np.random.Generator, frames: int, context: int, room: int, fastest: int, view: int
) -> np.ndarray:
    """A path [F,2] that leaves its home in a random given frame, and returns only once those are over.

    It ends the given frames near home, and from there flies back the way it first came.
    """
    slowest = (fastest + 1) // 2

    def anywhere() -> Position:
        return random.integers(room + 1, size=2).tolist()

    def from_home(position: Position) -> int:
        return max(abs(position[0] - home[0]), abs(position[1] - home[1]))

    def fly(start: Position, goals: list[Position], length: int, absent: bool = False) -> list[Position]:
        path, goal = [start], goals.pop(0)
        while len(path) <= length:
            away = from_home(path[-1])
            late = absent and away - slowest * (length - len(path)) > view + fastest
            position = towards(home if late else goal, path[-1], int(random.integers(slowest, fastest + 1)))
            blocked = absent and from_home(position) < min(view, away)
            if not blocked:
                path.append(position)
            if blocked or position == goal:
                goal = goals.pop(0) if goals else anywhere()
        return path

    home, leaving = anywhere(), int(random.integers(context))
    before = fly(home, [anywhere()], leaving)
    path = before[::-1] + fly(home, [anywhere()], context - 1 - leaving, absent=True)[1:]
    return np.array(path + fly(path[-1], before[::view], frames - context)[1:], np.int64)
