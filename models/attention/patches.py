"""Softmax attention among the patches of each band. No band sees another."""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ablations.models.attention.base import PatchGrid
from ablations.models.attention.full import FullAttention


class PatchAttention(FullAttention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, patch_grid: PatchGrid | None) -> Tensor:
        q, k, v = (rearrange(x, "b c n h e -> b (c h) n e") for x in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.attn_drop if self.training else 0.0)
        return rearrange(attended, "b (c h) n e -> b c n h e", h=self.num_heads)

    def attended_pairs(self, bands: int, patches: int, patch_grid: PatchGrid | None) -> int:
        return (bands + 1) * (patches + 1) ** 2
