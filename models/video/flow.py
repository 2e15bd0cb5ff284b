"""Flow matching: the training loss, and generation chunk by chunk. Level 0 is clean and 1 is pure noise."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ablations.models.video.memories import TileCache
from ablations.models.video.transformer import Camera, VideoTransformer

SHIFT = 5.0


class Rollout(NamedTuple):
    frames: Tensor  # [B,F,3,height,width]: the given ones, then the generated ones
    chosen: list[Tensor]  # for each generated chunk, the tiles [B,layers,H,T,K] of its first step, if any


def shifted(share: Tensor) -> Tensor:
    """Turn even shares into levels that crowd towards noise, where only memory can say what a frame shows."""
    return SHIFT * share / (1 + (SHIFT - 1) * share)


def flow_losses(
    model: VideoTransformer, clean: Tensor, noise: Tensor, levels: Tensor, camera: Camera
) -> Tensor:
    """Each sample's squared error [B] in the clean frames, from frames noised to `levels` [B,F]."""
    noisy = clean.lerp(noise, levels[:, :, None, None, None])
    return (model(clean, noisy, levels, camera) - clean).square().flatten(1).mean(1)


@torch.no_grad()
def roll_out(
    model: VideoTransformer,
    given: Tensor,
    noise: Tensor,
    camera: Camera,
    steps: int,
    on_recall: Callable[[Tensor], object] | None = None,
) -> Rollout:
    """Continue the given frames by one for each frame of noise. Each generated chunk joins the past.

    `on_recall` is called with the mass recall [B,layers,H] of each entry of `chosen`.
    """
    chunk, context = model.architecture.chunk, given.shape[1]
    if context % chunk:
        raise ValueError(f"{context} given frames are not whole chunks of chunk={chunk}. Give a multiple.")
    past, frames, chosen = model.new_past(*noise.shape[3:]), torch.cat([given, noise], dim=1), []
    selecting = [layer.long for layer in past.layers if isinstance(layer.long, TileCache)]
    levels = shifted(torch.linspace(1, 0, steps + 1)).tolist()
    for start in range(0, frames.shape[1], chunk):
        now = slice(start, start + chunk)
        x, view = frames[:, now], camera.during(now)
        if start >= context:
            for step, (level, lower) in enumerate(pairwise(levels)):
                for cache in selecting:
                    cache.measuring = on_recall is not None and not step
                clean = model.denoise(x, level, view, past).clamp(-1, 1)
                x = clean.lerp(x, lower / level)  # an Euler step along (x - clean) / level
                if selecting and not step:
                    chosen.append(torch.stack([cache.chosen for cache in selecting], dim=1))
                    if on_recall is not None:
                        on_recall(torch.stack([cache.recall for cache in selecting], dim=1))
            frames[:, now] = x
        model.commit(x, view, past)
    return Rollout(frames, chosen)
