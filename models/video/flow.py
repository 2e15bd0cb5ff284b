"""Flow matching: the training loss, and generation chunk by chunk. Level 0 is clean and 1 is pure noise."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ablations.models.video.memories import RecordingCache
from ablations.models.video.transformer import Camera, VideoTransformer

SHIFT = 5.0


class Rollout(NamedTuple):
    frames: Tensor  # [B,F,3,height,width]: the given ones, then the generated ones
    # For each generated chunk's first denoising step, if the memory selects tiles:
    chosen: list[Tensor]  # the lists of tiles [B,layers,H,T,K]
    recalls: list[Tensor]  # their mass recall [B,layers,H]


def shifted(uniform: Tensor) -> Tensor:
    """Turn uniform fractions into levels that crowd towards noise, where only memory tells a frame."""
    return SHIFT * uniform / (1 + (SHIFT - 1) * uniform)


def flow_losses(
    model: VideoTransformer, clean: Tensor, noise: Tensor, levels: Tensor, camera: Camera
) -> Tensor:
    """Each sample's squared error [B] in the clean frames, from frames noised to `levels` [B,F]."""
    noisy = clean.lerp(noise, levels[:, :, None, None, None])
    return (model(clean, noisy, levels, camera) - clean).square().flatten(1).mean(1)


@torch.no_grad()
def roll_out(model: VideoTransformer, given: Tensor, noise: Tensor, camera: Camera, steps: int) -> Rollout:
    """Continue the given frames by one for each frame of noise. Each generated chunk joins the past."""
    chunk, context = model.architecture.chunk, given.shape[1]
    if context % chunk:
        raise ValueError(f"{context} given frames are not whole chunks of chunk={chunk}. Give a multiple.")
    past, frames = model.new_past(*noise.shape[3:]), torch.cat([given, noise], dim=1)
    selecting = [cache for layer in past.layers for cache in layer if isinstance(cache, RecordingCache)]
    levels = shifted(torch.linspace(1, 0, steps + 1)).tolist()
    for start in range(0, frames.shape[1], chunk):
        now = slice(start, start + chunk)
        x, view = frames[:, now], camera.during(now)
        if start >= context:
            for cache in selecting:
                cache.record_next = True
            for level, lower in pairwise(levels):
                clean = model.denoise(x, level, view, past).clamp(-1, 1)
                x = clean.lerp(x, lower / level)  # an Euler step along (x - clean) / level
            frames[:, now] = x
        model.commit(x, view, past)
    chosen = [torch.stack(layers, 1) for layers in zip(*(cache.chosen for cache in selecting), strict=True)]
    recalls = [torch.stack(layers, 1) for layers in zip(*(cache.recalls for cache in selecting), strict=True)]
    return Rollout(frames, chosen, recalls)
