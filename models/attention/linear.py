"""Kernelised attention over the whole grid (Katharopoulos et al., arXiv 2006.16236), linear in tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ablations.models.attention.base import PatchGrid, Rope, refuse_attn_drop, refuse_mask, rotate
from ablations.models.attention.full import FullAttention, grid_angles


class LinearAttention(FullAttention):
    """The weights of `full`, with the features elu + 1 in place of the softmax.

    Only the numerator is rotated, as in RoFormer (arXiv 2104.09864), so the denominator stays positive.
    """

    def __init__(self, dim: int, num_heads: int, **options: Any) -> None:
        super().__init__(dim, num_heads, **options)
        refuse_attn_drop(self.attn_drop, "linear attention, which forms no weights")

    def forward(
        self,
        x: Tensor,
        spatial_mask: Tensor | None = None,
        rope: Rope | None = None,
        patch_grid: PatchGrid | None = None,
    ) -> Tensor:
        refuse_mask(spatial_mask)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).unbind(3)  # [B,C,N,h,e] each
        q, k = F.elu(self.q_norm(q)) + 1, F.elu(self.k_norm(k)) + 1
        total = torch.einsum("bcnhe,bhe->bcnh", q, k.sum((1, 2)))
        if rope is not None:
            q, k = (rotate(u.unflatten(-1, (2, -1)), *grid_angles(rope)).flatten(-2) for u in (q, k))
        summary = torch.einsum("bcnhe,bcnhf->bhef", k, v)
        attended = torch.einsum("bcnhe,bhef->bcnhf", q, summary) / (total[..., None] + 1e-6)
        return self.proj_drop(self.proj(attended.flatten(3)))

    def flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> int:
        return 2 * (bands + 1) * (patches + 1) * self.dim * (4 * self.dim + 2 * self.head_dim + 1)
