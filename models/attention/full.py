"""`full`: one softmax over the whole grid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.models.attention.base import (
    GridAttention,
    PatchGrid,
    Rope,
    head_norm,
    refuse_mask,
    rotate,
    with_cls,
)


class FullAttention(GridAttention):
    takes_spatial_mask = False

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__(dim, num_heads)
        self.attn_drop = attn_drop
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.q_norm = head_norm(self.head_dim, qk_norm)
        self.k_norm = head_norm(self.head_dim, qk_norm)
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(proj_drop)

    @property
    def rotary_widths(self) -> tuple[int, int]:
        return self.head_dim // 2, self.head_dim - self.head_dim // 2

    def forward(
        self,
        x: Tensor,
        spatial_mask: Tensor | None = None,
        rope: Rope | None = None,
        patch_grid: PatchGrid | None = None,
    ) -> Tensor:
        refuse_mask(spatial_mask)
        heads = self.qkv(x).unflatten(-1, (3 * self.num_heads, self.head_dim))  # [B,C,N,3h,e]
        qk, v = heads.split([2 * self.num_heads, self.num_heads], dim=3)
        if rope is not None:
            qk = rotate(qk.unflatten(-1, (2, -1)), *grid_angles(rope)).flatten(-2)
        q, k = qk.chunk(2, dim=3)
        attended = self.attend(self.q_norm(q), self.k_norm(k), v, patch_grid)
        return self.proj_drop(self.proj(attended.flatten(3)))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, patch_grid: PatchGrid | None) -> Tensor:
        """[B,C,N,h,e] three times -> [B,C,N,h,e]."""
        attended = F.scaled_dot_product_attention(
            as_sequence(q), as_sequence(k), as_sequence(v), dropout_p=self.attn_drop if self.training else 0.0
        )
        return attended.transpose(1, 2).unflatten(1, q.shape[1:3])

    def attended_pairs(self, bands: int, patches: int, patch_grid: PatchGrid | None) -> int:
        return ((bands + 1) * (patches + 1)) ** 2

    def flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> int:
        maps = 4 * (bands + 1) * (patches + 1) * self.dim
        return 2 * self.dim * (maps + 2 * self.attended_pairs(bands, patches, patch_grid))


def as_sequence(grid: Tensor) -> Tensor:
    """[B,C,N,h,e] -> [B,h,C*N,e]."""
    return grid.flatten(1, 2).transpose(1, 2)


def grid_angles(rope: Rope) -> tuple[Tensor, Tensor]:
    """Tables [B,C,N,1,2,e/2] that turn a head's first half by patch and its second by band."""
    sin, cos = (
        torch.stack(torch.broadcast_tensors(by_patch[:, None], by_band[:, :, None]), dim=-2)[:, :, :, None]
        for by_patch, by_band in zip(with_cls(*rope[:2]), with_cls(*rope[2:]), strict=True)
    )
    return sin, cos
