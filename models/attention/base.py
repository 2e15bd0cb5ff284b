"""The interface of an arm."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.models.counting import Count, count_flops

# (sin_hw, cos_hw, sin_c, cos_c): [B,N,w_s] twice and [B,C,w_c] twice, without CLS. B may be 1.
Rope = tuple[Tensor, Tensor, Tensor, Tensor]
PatchGrid = tuple[int, int]


class GridAttention(nn.Module, ABC):
    takes_spatial_mask = True

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"dim={dim} does not divide into num_heads={num_heads}. Use a multiple.")
        self.dim, self.num_heads, self.head_dim = dim, num_heads, dim // num_heads

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        spatial_mask: Tensor | None = None,
        rope: Rope | None = None,
        patch_grid: PatchGrid | None = None,
    ) -> Tensor:
        """[B,C,N,D] -> [B,C,N,D].

        `spatial_mask`, [N,N] or [B,N,N], is true where a query (row) may look. `patch_grid` is
        (rows, columns) when no patch is masked.
        """

    @property
    def rotary_widths(self) -> tuple[int, int]:
        """(w_s, w_c): how many features of a head are rotated by patch, and by band."""
        return 0, 0

    def flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> int:
        """Twice the multiplications of one sample's matrix products. The counts leave out CLS."""
        return self.counted_flops(bands, patches, patch_grid).flops

    def counted_flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> Count:
        """What PyTorch's counter finds, for an arm that states no formula and to check one that does."""
        grid = torch.randn(1, bands + 1, patches + 1, self.dim, generator=torch.Generator().manual_seed(0))
        grid = grid.to(next(self.parameters(), grid).device).requires_grad_()
        widths = zip((patches, bands), self.rotary_widths, strict=True)
        by_patch, by_band = (grid.new_zeros(1, length, width) for length, width in widths)
        rope, was_training = (by_patch, by_patch + 1, by_band, by_band + 1), self.training
        try:
            return count_flops(lambda: self.eval()(grid, None, rope, patch_grid), grid.numel())
        finally:
            self.train(was_training)


def refuse_mask(spatial_mask: Tensor | None) -> None:
    if spatial_mask is not None:
        raise ValueError("This arm takes no spatial_mask. Leave it out.")


def refuse_attn_drop(attn_drop: float, operator: str) -> None:
    if attn_drop:
        raise ValueError(f"attn_drop={attn_drop} is not offered by {operator}. Set it to 0 for all arms.")


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


def head_norm(width: int, enabled: bool) -> nn.Module:
    return layer_norm(width) if enabled else nn.Identity()


def with_cls(sin: Tensor, cos: Tensor) -> tuple[Tensor, Tensor]:
    """Put the angle 0 in front of [B,L,w] tables, which leaves the CLS index as it is."""
    return F.pad(sin, (0, 0, 1, 0)), F.pad(cos, (0, 0, 1, 0), value=1.0)


def rotate(u: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    first, second = u.chunk(2, dim=-1)
    return torch.addcmul(u * cos, torch.cat([-second, first], dim=-1), sin).to(u.dtype)
