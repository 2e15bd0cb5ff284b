"""The ways to compute block-sparse attention.

Each offers `attention(q, k, v, indices, kv_sizes)` for valid lists and contiguous tensors of one type.
One with limits also offers `obstacle`, which says why it cannot run, or gives None.
"""

import torch
from torch import Tensor


def tile_map(indices: Tensor, key_tiles: int) -> Tensor:
    """Turn lists into a boolean map: [B,H,Tq,K] -> [B,H,Tq,Tk]."""
    # Column 0 takes the -1 entries.
    listed = indices.new_zeros(*indices.shape[:3], 1 + key_tiles, dtype=torch.bool)
    return listed.scatter_(3, indices.long() + 1, True)[..., 1:].contiguous()


def listed_sizes(indices: Tensor, kv_sizes: Tensor) -> Tensor:
    """The real tokens of each listed tile, and 0 for -1: [B,H,Tq,K]."""
    return kv_sizes[indices].masked_fill_(indices < 0, 0)
