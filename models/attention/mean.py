"""A control without attention: each token gets the mean of its row and the mean of its column."""

from torch import Tensor, nn

from ablations.models.attention.base import GridAttention, PatchGrid, Rope, refuse_mask


class MeanMixing(GridAttention):
    """It has no attention weights for `attn_drop` to drop."""

    takes_spatial_mask = False

    def __init__(self, dim: int, num_heads: int, *, attn_drop: float = 0.0, proj_drop: float = 0.0) -> None:
        super().__init__(dim, num_heads)
        self.band_map = nn.Linear(dim, dim)
        self.patch_map = nn.Linear(dim, dim, bias=False)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(
        self,
        x: Tensor,
        spatial_mask: Tensor | None = None,
        rope: Rope | None = None,
        patch_grid: PatchGrid | None = None,
    ) -> Tensor:
        refuse_mask(spatial_mask)
        per_band, per_patch = self.band_map(x.mean(2)), self.patch_map(x.mean(1))  # [B,C,D], [B,N,D]
        return self.proj_drop(per_band[:, :, None] + per_patch[:, None])

    def flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> int:
        return 2 * (bands + 1 + patches + 1) * self.dim**2
