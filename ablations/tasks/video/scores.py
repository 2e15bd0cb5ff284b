"""The scores of a rollout, and of two references that need no model."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torchmetrics.functional.image import structural_similarity_index_measure as ssim

from ablations.store.result import Scores
from ablations.tasks.video.episodes import VideoDataset

MIN_ERROR = 1e-10  # a perfect frame scores 100 dB, since JSON has no infinity
SSIM_WINDOW = 11  # pixels; smaller frames get no SSIM
# From the given frames [F,height,width,3] to what stands for every generated one.
REFERENCES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "copy the last frame": lambda given: given[-1],
    "mean colour": lambda given: given.mean((0, 1, 2), dtype=np.float64),
}

Totals = dict[str, tuple[float, int]]  # each score's sum and count, which are pooled over a split


class Choices(NamedTuple):
    """The tiles that one episode's rollout chose."""

    tiles: np.ndarray  # [F,rows,columns]: the number of each token's tile
    lists: np.ndarray  # [layers * H,T,K] for all tiles; -1 fills up a list, and those of the given frames
    patch: int
    recalls: np.ndarray  # [generated chunks,layers,H]: the mass recall of those lists

    def right_tiles(self, offsets: np.ndarray, context: int, pixels: np.ndarray) -> np.ndarray:
        """For pixels [P,3] (frame, row, column), the tile that shows their ground in each given frame.

        The result is [P,context]. It is -2 where there is none, since -1 already fills up lists.
        """
        tokens = (pixels[:, None, 1:] + offsets[pixels[:, 0], None] - offsets[:context]) // self.patch
        inside = ((tokens >= 0) & (tokens < self.tiles.shape[1:])).all(2)
        tokens = np.where(inside[..., None], tokens, 0)
        return np.where(inside, self.tiles[np.arange(context), tokens[..., 0], tokens[..., 1]], -2)

    def hits(self, offsets: np.ndarray, context: int, pixels: np.ndarray) -> np.ndarray:
        """For each head of each layer and each of the pixels, whether its list held a right tile."""
        right = self.right_tiles(offsets, context, pixels)
        queries = self.tiles[pixels[:, 0], pixels[:, 1] // self.patch, pixels[:, 2] // self.patch]
        return np.stack([(lists[queries, :, None] == right[:, None]).any((1, 2)) for lists in self.lists])


class Attempt(NamedTuple):
    """One episode, and what the model made of it."""

    truth: np.ndarray  # [F,height,width,3], from 0 to 1
    rollout: np.ndarray  # the same; its given frames are the truth's
    offsets: np.ndarray
    choices: Choices | None = None


def distances(data: VideoDataset) -> dict[str, int]:
    """The scores by distance, 1, 2, 4 and so on to the last -> their index among the generated frames."""
    generated = data.frames - data.context
    gaps = sorted({*(2**power for power in range(generated.bit_length())), generated})
    return {f"distance/{gap}/": gap - 1 for gap in gaps}


def measures(data: VideoDataset) -> list[str]:
    return ["psnr", "ssim"] if min(data.height, data.width) >= SSIM_WINDOW else ["psnr"]


def metric_names(data: VideoDataset, selects_tiles: bool) -> list[str]:
    """The scores that any split gives, the main one first. Those of `absences` may lack pixels."""
    if data.absence is None:
        parts, of_tiles = ["", *distances(data)], ["mass_recall"]
    else:
        parts = ["revisit/", ""] if data.short else ["revisit/", "first_visit/", ""]
        of_tiles = ["revisit/hit_rate", "mass_recall"]
    names = [part + measure for measure in measures(data) for part in parts]
    # On long episodes, the pass for the loss would cost more than the rollout.
    return names + (of_tiles if selects_tiles else []) + ([] if data.short else ["loss"])


def absences(data: VideoDataset) -> dict[int, str]:
    """The scores of long flights by absence: N -> that of absences above N / 2 and up to N frames."""
    if data.absence is None or not data.short:
        return {}
    powers = range(data.absence.bit_length(), (data.frames - 2).bit_length() + 1)
    return {2**power: f"revisit/absence/{2**power}/psnr" for power in powers}


def totals_of(attempt: Attempt, data: VideoDataset) -> Totals:
    context, choices = data.context, attempt.choices
    generated, truth = attempt.rollout[context:], attempt.truth[context:]
    pixels = {"psnr": np.square(generated - truth, dtype=np.float64).mean(3)}  # [F,height,width]
    if "ssim" in measures(data):
        ours, theirs = (torch.from_numpy(x).permute(0, 3, 1, 2).float() for x in (generated, truth))
        with torch.autocast("cpu", enabled=False):
            _, around_each_pixel = ssim(ours, theirs, data_range=1.0, return_full_image=True)
        pixels["ssim"] = around_each_pixel.mean(1, dtype=torch.float64).numpy()
    parts: dict[str, slice | int | np.ndarray] = {"": slice(None)}
    scored = {"mass_recall": choices.recalls} if choices else {}
    if data.absence is None:
        parts |= distances(data)
    else:
        revisit, first_visit, away = data.visits(attempt.offsets)
        parts |= {"revisit/": revisit[context:], "first_visit/": first_visit[context:]}
        for longest, name in absences(data).items():
            scored[name] = pixels["psnr"][(longest // 2 < away[context:]) & (away[context:] <= longest)]
        if choices:
            scored["revisit/hit_rate"] = choices.hits(attempt.offsets, context, np.argwhere(revisit))
    scored |= {part + name: values[where] for name, values in pixels.items() for part, where in parts.items()}
    return {name: (float(values.sum()), values.size) for name, values in scored.items()}


def pooled_scores(episodes: list[Totals], data: VideoDataset, prefix: str) -> Scores:
    """Every score that has pixels behind it."""
    scores = {}
    for name in (*metric_names(data, selects_tiles=True), *absences(data).values()):
        total, count = map(sum, zip(*(totals.get(name, (0, 0)) for totals in episodes), strict=True))
        if count:
            mean = total / count
            scores[prefix + name] = -10 * math.log10(max(mean, MIN_ERROR)) if name.endswith("psnr") else mean
    return scores


@lru_cache(maxsize=8)  # the runs of a study share them
def reference_scores(data: VideoDataset, split: str, samples: tuple[int, ...]) -> dict[str, Scores]:
    totals: dict[str, list[Totals]] = {name: [] for name in REFERENCES}
    for index in samples:
        episode = data.held_out(split, index)
        truth = episode.frames / np.float32(255)
        for name, guess in REFERENCES.items():
            rollout = truth.copy()
            rollout[data.context :] = guess(truth[: data.context])
            totals[name].append(totals_of(Attempt(truth, rollout, episode.offsets), data))
    return {name: pooled_scores(episodes, data, f"{split}/") for name, episodes in totals.items()}
