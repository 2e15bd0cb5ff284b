"""A rollout beside its truth, as a strip and as an animation, and the past tiles that it chose."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image, ImageDraw

from ablations.store.files import atomically
from ablations.tasks.video.episodes import VideoDataset
from ablations.tasks.video.scores import Attempt, Choices

MAX_COLUMNS, MAX_ROWS = 16, 8
REVISIT, QUERY, CHOSEN = "#ffd400", "#0072ff", "#ff00b4"
VEIL = 0.65  # of white, over a tile that no head chose
ANIMATION_HEIGHT, CAPTION_HEIGHT, GAP = 192, 24, 8  # pixels
FRAME_MS, CONTEXT_MS, SHORTEST_MS = 400, 4000, 40  # a long context plays faster


def draw_attempt(attempt: Attempt, data: VideoDataset, folder: Path) -> None:
    revisit = data.visits(attempt.offsets).revisit
    figures = {"prediction.png": strip(attempt, data.context, revisit)}
    if attempt.choices is not None:
        figures["tiles.png"] = chosen_tiles(attempt, attempt.choices, data.context, revisit)
    for name, figure in figures.items():
        with atomically(folder / name) as temporary:
            figure.savefig(temporary, dpi=110)
    first, *others = (side_by_side(attempt, frame, data.context) for frame in range(data.frames))
    given = min(max(CONTEXT_MS // data.context, SHORTEST_MS), FRAME_MS)
    durations = [given if frame < data.context else FRAME_MS for frame in range(data.frames)]
    with atomically(folder / "rollout.gif") as temporary:
        first.save(temporary, save_all=True, append_images=others, duration=durations, loop=0)


def spaced(start: int, stop: int, limit: int) -> list[int]:
    return np.linspace(start, stop - 1, min(limit, stop - start)).round().astype(int).tolist()


class Sheet:
    """Rows of frames on one pair of axes, which is far quicker to draw than axes for each frame."""

    def __init__(self, title: str, rows: list[str], frames: list[int], size: tuple[int, ...]) -> None:
        self.size = np.array(size)
        self.pitch = self.size + -(-self.size.max() // 16)
        self.canvas = np.ones((*self.pitch * (len(rows), len(frames)), 3))
        self.figure = Figure(figsize=(12, 0.95 + 11 * min(len(self.canvas) / self.canvas.shape[1], 0.7)))
        self.edges: dict[tuple[str, float], list] = defaultdict(list)  # by colour and width
        self.axes = self.figure.subplots()
        self.axes.set_title(title, fontsize=10, loc="left")
        self.axes.set_yticks(np.arange(len(rows)) * self.pitch[0] + size[0] / 2, rows)
        self.axes.set_xticks(np.arange(len(frames)) * self.pitch[1] + size[1] / 2, map(str, frames))
        self.axes.set_xlabel("Frame", fontsize=9)
        self.axes.tick_params(length=0, labelsize=9)
        self.axes.spines[:].set_visible(False)

    def put(self, row: int, column: int, picture: np.ndarray) -> None:
        top, left = self.pitch * (row, column)
        self.canvas[top : top + self.size[0], left : left + self.size[1]] = picture.clip(0, 1)

    def outline(self, row: int, column: int, mask: np.ndarray, colour: str, width: float = 1.5) -> None:
        if not mask.any():
            return
        top, left = self.pitch * (row, column)
        across = np.argwhere(np.diff(mask, axis=0, prepend=False, append=False)) + np.array([top, left])
        down = np.argwhere(np.diff(mask, axis=1, prepend=False, append=False)) + np.array([top, left])
        edges = [[(x, y), (x + 1, y)] for y, x in across] + [[(x, y), (x, y + 1)] for y, x in down]
        self.edges[colour, width] += edges

    def finished(self) -> Figure:
        height, width = self.canvas.shape[:2]
        self.axes.imshow(self.canvas, extent=(0, width, height, 0), interpolation="nearest")
        ConstrainedLayoutEngine().execute(self.figure)  # as the figure's engine, it would draw twice
        for (colour, thickness), edges in sorted(self.edges.items(), key=lambda item: -item[0][1]):
            lines = LineCollection(edges, colors=colour, linewidths=thickness, clip_on=False)
            self.axes.add_collection(lines, autolim=False)
        return self.figure


def strip(attempt: Attempt, context: int, revisit: np.ndarray) -> Figure:
    frames = spaced(0, context, MAX_COLUMNS // 2) + spaced(context, len(revisit), MAX_COLUMNS // 2)
    title = f"Frames before {context} are given."
    if revisit.any():
        title += " Revisited ground is outlined."
    sheet = Sheet(title, ["Truth", "Rollout"], frames, revisit.shape[1:])
    for column, frame in enumerate(frames):
        sheet.put(0, column, attempt.truth[frame])
        sheet.put(1, column, attempt.rollout[frame] if frame >= context else np.array(0.93))
        for row in (0, 1):
            sheet.outline(row, column, revisit[frame], REVISIT)
    return sheet.finished()


def chosen_tiles(attempt: Attempt, choices: Choices, context: int, revisit: np.ndarray) -> Figure:
    """Some generated frames, each by its tile with the most revisited pixels, or else the middle one."""
    tiles = choices.tiles.repeat(choices.patch, axis=1).repeat(choices.patch, axis=2)  # of each pixel
    queries = spaced(context, len(tiles), MAX_ROWS)
    middle = tiles[:, tiles.shape[1] // 2, tiles.shape[2] // 2]
    query_tiles = [
        np.bincount(tiles[frame][revisit[frame]]).argmax() if revisit[frame].any() else middle[frame]
        for frame in queries
    ]
    counts = [np.bincount(choices.lists[:, at].ravel() + 1, minlength=tiles.max() + 2) for at in query_tiles]
    fractions = np.array(counts)[:, 1:] / len(choices.lists)  # of the heads that chose each tile
    # A long episode shows the frames that were chosen from most.
    use = fractions.sum(0)[choices.tiles].sum((1, 2))
    use[queries] = np.inf
    frames = sorted(np.argsort(-use, kind="stable")[: MAX_COLUMNS + MAX_ROWS].tolist())
    title = "The blue tile chose the pink ones: the more heads did, the clearer they are."
    if revisit.any():
        title += " Yellow marks the given tiles that show its revisited ground."
    sheet = Sheet(title, [f"Frame {frame}" for frame in queries], frames, tiles.shape[1:])
    for row, (query, query_tile, fraction) in enumerate(zip(queries, query_tiles, fractions, strict=True)):
        pixels = np.argwhere(revisit & (tiles == query_tile))
        right = choices.right_tiles(attempt.offsets, context, pixels)
        for column, frame in enumerate(frames):
            if frame <= query or fraction[choices.tiles[frame]].any():
                # Pale and not dark: most tiles go unchosen, and a video may be dark already.
                veil = VEIL * (1 - np.sqrt(fraction[tiles[frame], None] / fraction.max()))
                sheet.put(row, column, veil + (1 - veil) * attempt.rollout[frame])
                sheet.outline(row, column, np.isin(tiles[frame], right), REVISIT, width=3)
                sheet.outline(row, column, tiles[frame] == query_tile, QUERY, width=3)
                sheet.outline(row, column, fraction[tiles[frame]] > 0, CHOSEN, width=1)
    return sheet.finished()


def side_by_side(attempt: Attempt, frame: int, context: int) -> Image.Image:
    height, width = attempt.truth.shape[1:3]
    zoom = -(-ANIMATION_HEIGHT // height)
    page = Image.new("RGB", (2 * zoom * width + GAP, zoom * height + CAPTION_HEIGHT), "white")
    captions = f"Truth, frame {frame}", "Given" if frame < context else "Generated"
    for side, (frames, caption) in enumerate(zip((attempt.truth, attempt.rollout), captions, strict=True)):
        pixels = np.rint(255 * frames[frame]).astype(np.uint8).repeat(zoom, axis=0).repeat(zoom, axis=1)
        left = side * (zoom * width + GAP)
        page.paste(Image.fromarray(pixels), (left, CAPTION_HEIGHT))
        ImageDraw.Draw(page).text((left + 2, 4), caption, fill="black", font_size=14)
    return page
