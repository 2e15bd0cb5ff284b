"""The video task's batches, and its Lightning module."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from ablations import kernels
from ablations.models.video.flow import Rollout, flow_losses, roll_out, shifted
from ablations.models.video.memories import TileMemory
from ablations.models.video.transformer import Camera, VideoTransformer
from ablations.task import Batch, Batches, Evaluator, StageModule, stream
from ablations.tasks.video.episodes import Episode, VideoDataset
from ablations.tasks.video.scores import Attempt, Choices, Totals, pooled_scores, totals_of


class VideoBatches(Batches):
    """A batch has `frames` and `noise` [B,F,3,H,W], `levels` [B,F], `controls` [B,F,C], `offsets` [B,F,2]."""

    def __init__(self, data: VideoDataset, stage: str, batch_size: int, seed: int, chunk: int) -> None:
        super().__init__(seed, stage, batch_size, data.count("train"))
        self.data, self.chunk = data, chunk

    def training(self, step: int, positions: range) -> Batch:
        samples = []
        for at in positions:
            episode = self.data.training(self.sample_index(step, at), self.stream("augmentation", step, at))
            samples.append(self.sample(episode, self.stream("noise", step, at)))
        return default_collate(samples)

    def evaluation(self, data: VideoDataset, split: str, indices: list[int]) -> Batch:
        # Every run starts from the same noise, whatever its seed.
        noise = partial(stream, "evaluation noise", split)
        return default_collate([self.sample(data.held_out(split, index), noise(index)) for index in indices])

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


class VideoModule(StageModule):
    network: VideoTransformer
    batches: VideoBatches

    def __init__(self, network: VideoTransformer, batches: VideoBatches, denoising_steps: int) -> None:
        super().__init__(network, batches)
        self.denoising_steps = denoising_steps

    def camera(self, batch: Batch) -> Camera:
        offsets = batch["offsets"] if self.batches.data.tells_offsets else torch.zeros_like(batch["offsets"])
        return Camera(batch["controls"], offsets)

    def sample_losses(self, batch: Batch) -> Tensor:
        return flow_losses(self.network, batch["frames"], batch["noise"], batch["levels"], self.camera(batch))

    def loss(self, batch: Batch) -> Tensor:
        return self.sample_losses(batch).mean()

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        scores: dict[str, float] = {}
        lengths = {f"{split}/": self.batches.data}
        if split == "test" and self.batches.data.short:
            lengths["test/short/"] = self.batches.data.short
        for prefix, data in lengths.items():
            make = partial(self.batches.evaluation, data, split)
            batches = evaluator.measure(split, data.count(split), make, partial(self.totals, data))
            scores |= pooled_scores([totals for batch in batches for totals in batch], data, prefix)
        return scores

    def totals(self, data: VideoDataset, batch: Batch) -> list[Totals]:
        episodes = [totals_of(attempt, data) for attempt in self.attempts(data, batch)]
        if not data.short:
            for totals, loss in zip(episodes, self.sample_losses(batch).tolist(), strict=True):
                totals["loss"] = loss, 1
        return episodes

    def attempts(self, data: VideoDataset, batch: Batch) -> list[Attempt]:
        """Of the true frames, the model gets only the context."""
        given, noise = batch["frames"][:, : data.context], batch["noise"][:, data.context :]
        rollout = roll_out(self.network, given, noise, self.camera(batch), self.denoising_steps)
        pictures = [(x.movedim(2, -1) / 2 + 0.5).cpu().numpy() for x in (batch["frames"], rollout.frames)]
        choices = self.choices(data, rollout) if rollout.chosen else [None] * len(given)
        return list(map(Attempt, *pictures, batch["offsets"].cpu().numpy(), choices))

    def choices(self, data: VideoDataset, rollout: Rollout) -> list[Choices]:
        memory, chosen = self.network.layers[0].memory, rollout.chosen
        assert isinstance(memory, TileMemory)
        grid = self.network.grid(data.frames, data.height, data.width)
        tiles, longest = kernels.tile_numbers(grid, memory.tile).numpy(), chosen[-1].shape[4]
        lists = torch.cat([F.pad(part, (0, longest - part.shape[4]), value=-1) for part in chosen], dim=3)
        lists = F.pad(lists, (0, 0, int(tiles[data.context, 0, 0]), 0), value=-1).flatten(1, 2)
        parts = lists.cpu().numpy(), torch.stack(rollout.recalls, dim=1).double().cpu().numpy()
        patch = self.network.architecture.patch_size
        return [Choices(tiles, listed, patch, recall) for listed, recall in zip(*parts, strict=True)]
