"""`less`: Kronecker fusion, as in LESSViT (Si et al., arXiv 2605.18541)."""

from typing import Any

import torch
from torch import Tensor

from ablations.models.attention.factorised import FactorisedAttention


class LessAttention(FactorisedAttention):
    def __init__(self, dim: int, num_heads: int, **options: Any) -> None:
        super().__init__(dim, num_heads, **options)
        if self.channel_head_dim * self.spatial_head_dim != self.head_dim:
            raise ValueError(
                f"Kronecker fusion needs channel_head_dim x spatial_head_dim ({self.channel_head_dim} x "
                f"{self.spatial_head_dim}) to equal dim/num_heads ({self.head_dim}). Change one of them."
            )

    def fuse(self, u: Tensor, v: Tensor) -> Tensor:
        return torch.einsum("zhrca,zhrnb->zcnhab", u, v).flatten(3) / self.rank

    def fuse_and_project(self, u: Tensor, v: Tensor) -> Tensor:
        (batch, _, _, rows, a), columns = u.shape, v.shape[3]
        weight = self.proj.weight.view(self.dim, self.num_heads, a, -1)  # [D,h,a,b]
        if self.rank > 1:
            u = u / self.rank
        patches_first, bands_first = self.contraction_costs(rows, columns)
        if patches_first <= bands_first:
            per_patch = torch.einsum("zhrnb,dhab->zhrand", v, weight).reshape(batch, -1, columns * self.dim)
            fused = torch.baddbmm(self.proj.bias.repeat(columns), u.movedim(3, 1).flatten(2), per_patch)
            return fused.view(batch, rows, columns, self.dim)
        per_band = torch.einsum("zhrca,dhab->zchrbd", u, weight).flatten(2, 4)  # [B,C,h*r*b,D]
        fused = v.movedim(3, 1).flatten(2)[:, None] @ per_band
        return fused + self.proj.bias.to(fused.dtype)

    def contraction_costs(self, rows: int, columns: int) -> tuple[int, int]:
        """Multiplications, over r*D, when `proj`'s weight meets V first and when it meets U first."""
        per_feature = rows * columns * self.num_heads
        return (
            columns * self.dim + per_feature * self.channel_head_dim,
            rows * self.dim + per_feature * self.spatial_head_dim,
        )

    def fusion_flops(self, rows: int, columns: int) -> int:
        return 2 * self.rank * self.dim * min(self.contraction_costs(rows, columns))
