"""The Lightning module of the video task."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ablations import kernels
from ablations.models.video.flow import flow_losses, roll_out
from ablations.models.video.memories import TileMemory
from ablations.models.video.transformer import Camera, VideoTransformer
from ablations.tasks.video.batches import VideoBatches
from ablations.tasks.video.scores import Attempt, Choices, Tally, summarise, tally_attempt
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator
from ablations.training.module import StageModule


class VideoModule(StageModule):
    network: VideoTransformer
    batches: VideoBatches

    def __init__(self, network: VideoTransformer, batches: VideoBatches, denoising_steps: int) -> None:
        super().__init__(network, batches)
        self.denoising_steps = denoising_steps

    def camera(self, batch: Batch) -> Camera:
        offsets = batch["offsets"]
        return Camera(
            batch["controls"], offsets if self.batches.footage.tells_offsets else torch.zeros_like(offsets)
        )

    def sample_losses(self, batch: Batch) -> Tensor:
        return flow_losses(self.network, batch["frames"], batch["noise"], batch["levels"], self.camera(batch))

    def loss(self, batch: Batch) -> Tensor:
        return self.sample_losses(batch).mean()

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        scores, short = self.scores(split, evaluator), self.batches.footage.short
        if short and split == "test":
            twin = VideoModule(self.network, self.batches.of(short), self.denoising_steps)
            scores |= {f"short/{name}": score for name, score in twin.scores(split, evaluator).items()}
        return {f"{split}/{name}": score for name, score in scores.items()}

    def scores(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        footage, make = self.batches.footage, partial(self.batches.evaluation, split)
        batches = evaluator.measure(split, footage.count(split), make, self.tally)
        tallies = [tally for batch in batches for tally in batch]
        return summarise(tallies, footage, isinstance(self.network.memories[0], TileMemory))

    def tally(self, batch: Batch) -> list[Tally]:
        footage = self.batches.footage
        tallies = [tally_attempt(attempt, footage) for attempt in self.attempts(batch)]
        if not footage.short:
            for tally, loss in zip(tallies, self.sample_losses(batch).tolist(), strict=True):
                tally["loss"] = loss, 1
        return tallies

    def attempts(self, batch: Batch) -> list[Attempt]:
        """Of the true frames, the model gets only the context."""
        context = self.batches.footage.context
        given, noise = batch["frames"][:, :context], batch["noise"][:, context:]
        recalls: list[Tensor] = []
        rollout = roll_out(
            self.network, given, noise, self.camera(batch), self.denoising_steps, recalls.append
        )
        choices = self.choices(rollout.chosen, recalls) if rollout.chosen else [None] * len(given)
        parts = pictures(batch["frames"]), pictures(rollout.frames), batch["offsets"].cpu().numpy(), choices
        return [Attempt(*part) for part in zip(*parts, strict=True)]

    def choices(self, chosen: list[Tensor], recalls: list[Tensor]) -> list[Choices]:
        memory, footage = self.network.memories[0], self.batches.footage
        assert isinstance(memory, TileMemory)
        grid = self.network.grid(footage.frames, footage.height, footage.width)
        tiles, longest = kernels.tile_numbers(grid, memory.tile).numpy(), chosen[-1].shape[4]
        lists = torch.cat([F.pad(part, (0, longest - part.shape[4]), value=-1) for part in chosen], dim=3)
        lists = F.pad(lists, (0, 0, int(tiles[footage.context, 0, 0]), 0), value=-1).flatten(1, 2)
        parts = lists.cpu().numpy(), torch.stack(recalls, dim=1).double().cpu().numpy()
        patch = self.network.architecture.patch_size
        return [Choices(tiles, own, patch, recall) for own, recall in zip(*parts, strict=True)]


def pictures(frames: Tensor) -> np.ndarray:
    return (frames.permute(0, 1, 3, 4, 2) / 2 + 0.5).cpu().numpy()
