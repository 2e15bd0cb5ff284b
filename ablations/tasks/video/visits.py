"""Which pixels of a flight show ground that the camera has seen before, and in which tiles it saw it."""

from typing import NamedTuple

import numpy as np


class Visits(NamedTuple):
    """Each is [F,height,width], and false or 0 in the given frames."""

    revisit: np.ndarray  # a given frame showed this ground, and none of the last `absence` frames did
    first_visit: np.ndarray  # no earlier frame showed it
    absence: np.ndarray  # of a revisit: how many frames ago its ground was last in view


def find_visits(offsets: np.ndarray, height: int, width: int, context: int, absence: int) -> Visits:
    corners = offsets - offsets.min(0)
    never = len(offsets)
    first_seen = np.full(corners.max(0) + np.array([height, width]), never)
    last_seen = first_seen.copy()
    visits = Visits(*(np.zeros((len(offsets), height, width), kind) for kind in (bool, bool, np.int32)))
    for frame, (row, column) in enumerate(corners.tolist()):
        view = np.s_[row : row + height, column : column + width]
        if frame >= context:
            visits.revisit[frame] = (first_seen[view] < context) & (frame - last_seen[view] > absence)
            visits.first_visit[frame] = first_seen[view] == never
            visits.absence[frame] = np.where(visits.revisit[frame], frame - last_seen[view], 0)
        first_seen[view], last_seen[view] = np.minimum(first_seen[view], frame), frame
    return visits


def right_tiles(
    offsets: np.ndarray, tiles: np.ndarray, patch: int, context: int, pixels: np.ndarray
) -> np.ndarray:
    """For pixels [P,3] (frame, row, column), the tile that shows their ground in each given frame, or -2.

    `tiles` [F,rows,columns] numbers each token's tile. The result is [P,context]; -1 already fills up lists.
    """
    tokens = (pixels[:, None, 1:] + offsets[pixels[:, 0], None] - offsets[:context]) // patch
    inside = ((tokens >= 0) & (tokens < tiles.shape[1:])).all(2)
    tokens = np.where(inside[..., None], tokens, 0)
    return np.where(inside, tiles[np.arange(context), tokens[..., 0], tokens[..., 1]], -2)
