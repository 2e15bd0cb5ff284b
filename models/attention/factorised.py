"""What `less` and `additive` share: pool the grid down to its two axes, then attend along each."""

from abc import abstractmethod

import torch.nn.functional as F
from torch import Tensor, nn

from ablations.models.attention.base import (
    GridAttention,
    PatchGrid,
    Rope,
    head_norm,
    layer_norm,
    rotate,
    with_cls,
)
from ablations.models.attention.pooling import LowDimPool, QueryPool


class AxisAttention(nn.Module):
    """r independent self-attentions along one axis: [B,L,h*f] -> [B,h,r,L,f]."""

    def __init__(
        self, width: int, heads: int, rank: int, qkv_bias: bool, qk_norm: bool, attn_drop: float
    ) -> None:
        super().__init__()
        self.width, self.heads, self.rank, self.attn_drop = width, heads, rank, attn_drop
        self.qk = nn.Linear(width, 2 * rank * width, bias=qkv_bias)
        self.v = nn.Linear(width, rank * width, bias=qkv_bias)
        self.q_norm = head_norm(width // heads, qk_norm)
        self.k_norm = head_norm(width // heads, qk_norm)

    def forward(self, z: Tensor, angles: tuple[Tensor, Tensor] | None, mask: Tensor | None = None) -> Tensor:
        features = self.width // self.heads
        qk = self.qk(z).unflatten(-1, (-1, features))  # [B,L,2*h*r,f]
        if angles is not None:
            sin, cos = with_cls(*angles)
            qk = rotate(qk, sin[:, :, None], cos[:, :, None])
        q, k = (half.transpose(1, 2) for half in qk.chunk(2, dim=2))
        v = self.v(z).unflatten(-1, (-1, features)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(
            self.q_norm(q),
            self.k_norm(k),
            v,
            attn_mask=None if mask is None else mask.view(-1, 1, *mask.shape[-2:]),
            dropout_p=self.attn_drop if self.training else 0.0,
        )
        return attended.unflatten(1, (self.heads, self.rank))

    def flops(self, length: int) -> int:
        return 2 * self.rank * length * self.width * (3 * self.width + 2 * length)


class FactorisedAttention(GridAttention):
    """Attention along bands and along patches.

    Subclasses say how the two axes' results, U [B,h,r,C,a] and V [B,h,r,N,b], become a grid again.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        channel_head_dim: int = 4,
        spatial_head_dim: int | None = None,
        rank: int = 1,
        skip_pool: bool = False,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__(dim, num_heads)
        if rank < 1 or channel_head_dim < 1 or (spatial_head_dim is not None and spatial_head_dim < 1):
            raise ValueError("rank, channel_head_dim and spatial_head_dim must each be at least 1.")
        if spatial_head_dim is None and self.head_dim % channel_head_dim:
            raise ValueError(
                f"channel_head_dim={channel_head_dim} does not divide a head's width, "
                f"dim/num_heads = {self.head_dim}. Change one of the three."
            )
        self.rank, self.skip_pool = rank, skip_pool
        self.channel_head_dim = channel_head_dim
        self.spatial_head_dim = spatial_head_dim or self.head_dim // channel_head_dim
        channel_dim, spatial_dim = num_heads * self.channel_head_dim, num_heads * self.spatial_head_dim

        def pool(width: int) -> QueryPool:
            return QueryPool(width, num_heads, qkv_bias, qk_norm, attn_drop, proj_drop)

        pools = None if skip_pool else (pool(channel_dim), pool(spatial_dim))
        self.low_dim_pool = LowDimPool(dim, channel_dim, spatial_dim, pools)
        self.channel_norm = layer_norm(channel_dim)
        self.spatial_norm = layer_norm(spatial_dim)
        self.channel_branch = AxisAttention(channel_dim, num_heads, rank, qkv_bias, qk_norm, attn_drop)
        self.spatial_branch = AxisAttention(spatial_dim, num_heads, rank, qkv_bias, qk_norm, attn_drop)
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(proj_drop)

    @property
    def rotary_widths(self) -> tuple[int, int]:
        return self.spatial_head_dim, self.channel_head_dim

    def forward(
        self,
        x: Tensor,
        spatial_mask: Tensor | None = None,
        rope: Rope | None = None,
        patch_grid: PatchGrid | None = None,
    ) -> Tensor:
        return self.proj_drop(self.fuse_and_project(*self.branches(x, spatial_mask, rope)))

    def branches(self, x: Tensor, spatial_mask: Tensor | None, rope: Rope | None) -> tuple[Tensor, Tensor]:
        bands, patches = self.low_dim_pool(x)
        patch_angles, band_angles = (None, None) if rope is None else (rope[:2], rope[2:])
        u = self.channel_branch(self.channel_norm(bands), band_angles)
        v = self.spatial_branch(self.spatial_norm(patches), patch_angles, spatial_mask)
        return u, v

    def flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> int:
        rows, columns = bands + 1, patches + 1
        branches = self.channel_branch.flops(rows) + self.spatial_branch.flops(columns)
        return self.low_dim_pool.flops(rows, columns) + branches + self.fusion_flops(rows, columns)

    @abstractmethod
    def fuse(self, u: Tensor, v: Tensor) -> Tensor:
        """The fused grid before `proj`, [B,C,N,D]. Only the calibration and the checks need it."""

    @abstractmethod
    def fuse_and_project(self, u: Tensor, v: Tensor) -> Tensor:
        """`proj(fuse(u, v))`, without forming the fused grid."""

    @abstractmethod
    def fusion_flops(self, rows: int, columns: int) -> int: ...
