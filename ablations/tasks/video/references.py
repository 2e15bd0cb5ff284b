"""What a rollout scores without a model."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ablations.store.result import Scores
from ablations.tasks.video.footage import Footage
from ablations.tasks.video.scores import Attempt, Tally, summarise, tally_attempt

# From the given frames [F,height,width,3] to what stands for every generated one.
REFERENCES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "copy the last frame": lambda given: given[-1],
    "mean colour": lambda given: given.mean((0, 1, 2), dtype=np.float64),
}


@lru_cache(maxsize=8)  # the runs of a study share them
def reference_scores(footage: Footage, split: str, samples: tuple[int, ...]) -> dict[str, Scores]:
    tallies: dict[str, list[Tally]] = {name: [] for name in REFERENCES}
    for index in samples:
        episode = footage.held_out(split, index)
        truth = episode.frames / np.float32(255)
        for name, guess in REFERENCES.items():
            rollout = truth.copy()
            rollout[footage.context :] = guess(truth[: footage.context])
            tallies[name].append(tally_attempt(Attempt(truth, rollout, episode.offsets, None), footage))
    scores = {name: summarise(totals, footage, selects_tiles=False) for name, totals in tallies.items()}
    return {name: {f"{split}/{key}": value for key, value in scores[name].items()} for name in scores}
