"""Axial attention (Ho et al., arXiv 1912.12180): among bands, then among patches."""

from typing import Any

from torch import Tensor

from ablations.models.attention.bands import BandAttention
from ablations.models.attention.base import GridAttention, PatchGrid, Rope
from ablations.models.attention.patches import PatchAttention


class AxialAttention(GridAttention):
    """The second attention reads the grid with the first one's result added, and both results count."""

    takes_spatial_mask = False

    def __init__(self, dim: int, num_heads: int, **options: Any) -> None:
        super().__init__(dim, num_heads)
        self.among_bands = BandAttention(dim, num_heads, **options)
        self.among_patches = PatchAttention(dim, num_heads, **options)

    @property
    def rotary_widths(self) -> tuple[int, int]:
        return self.among_bands.rotary_widths

    def forward(
        self,
        x: Tensor,
        spatial_mask: Tensor | None = None,
        rope: Rope | None = None,
        patch_grid: PatchGrid | None = None,
    ) -> Tensor:
        first = self.among_bands(x, spatial_mask, rope)
        return first + self.among_patches(x + first, spatial_mask, rope)

    def flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> int:
        return self.among_bands.flops(bands, patches) + self.among_patches.flops(bands, patches)
