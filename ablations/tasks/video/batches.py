"""Episodes as model inputs, with their noise."""

from collections.abc import Iterable

import numpy as np
import torch

from ablations.models.video.flow import shifted
from ablations.tasks.video.footage import Episode, Footage
from ablations.training.batches import Batch, Batches, stream


class VideoBatches(Batches):
    """A batch has `frames` and `noise` [B,F,3,H,W], `levels` [B,F], `controls` [B,F,C], `offsets` [B,F,2]."""

    def __init__(self, footage: Footage, stage: str, batch_size: int, seed: int, chunk: int) -> None:
        super().__init__(seed, stage, batch_size, footage.count("train"))
        self.footage, self.chunk = footage, chunk

    def of(self, footage: Footage) -> "VideoBatches":
        return VideoBatches(footage, self.stage, self.batch_size, self.seed, self.chunk)

    def training(self, step: int, positions: range) -> Batch:
        return stacked(
            self.sample(
                self.footage.training(self.sample_index(step, at), self.stream("augmentation", step, at)),
                self.stream("noise", step, at),
            )
            for at in positions
        )

    def evaluation(self, split: str, indices: list[int]) -> Batch:
        # Every run starts from the same noise, whatever its seed.
        return stacked(
            self.sample(self.footage.held_out(split, index), stream("evaluation noise", split, index))
            for index in indices
        )

    def sample(self, episode: Episode, random: np.random.Generator) -> Batch:
        frames = torch.from_numpy(episode.frames).permute(0, 3, 1, 2) / 127.5 - 1
        noise = random.standard_normal(frames.shape, np.float32)
        uniform = random.random(len(frames), np.float32)[np.arange(len(frames)) // self.chunk]
        return {
            "frames": frames,
            "noise": torch.from_numpy(noise),
            "levels": shifted(torch.from_numpy(uniform)),
            "controls": torch.from_numpy(episode.controls),
            "offsets": torch.from_numpy(episode.offsets),
        }


def stacked(samples: Iterable[Batch]) -> Batch:
    listed = list(samples)
    return {name: torch.stack([sample[name] for sample in listed]) for name in listed[0]}
