"""The `reference` back end: dense attention under a mask, which the others are checked against."""

import torch
from torch import Tensor

from ablations.kernels.backends import tile_map


def attention(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, kv_sizes: Tensor) -> Tensor:
    slots = k.shape[2] // len(kv_sizes)
    listed = tile_map(indices, len(kv_sizes)).repeat_interleave(slots, 2).repeat_interleave(slots, 3)
    real = (torch.arange(slots, device=k.device) < kv_sizes[:, None]).flatten()
    visible = listed & real  # [B,H,Tq*S,Tk*S]

    precise = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(precise) @ k.to(precise).mT * q.shape[3] ** -0.5
    # The fill is finite and the weights are masked again, so an empty row gives zeros and not NaN.
    weights = scores.masked_fill(~visible, torch.finfo(precise).min).softmax(3) * visible
    return (weights @ v.to(precise)).to(q.dtype)
