"""A control without mixing: what the rest of the model can do when no token sees another."""

from torch import Tensor, nn

from ablations.models.attention.base import GridAttention, PatchGrid, Rope


class NoMixing(GridAttention):
    """The output map alone. It has no attention weights for `attn_drop` to drop."""

    def __init__(self, dim: int, num_heads: int, *, attn_drop: float = 0.0, proj_drop: float = 0.0) -> None:
        super().__init__(dim, num_heads)
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(
        self,
        x: Tensor,
        spatial_mask: Tensor | None = None,
        rope: Rope | None = None,
        patch_grid: PatchGrid | None = None,
    ) -> Tensor:
        return self.proj_drop(self.proj(x))

    def flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> int:
        return 2 * (bands + 1) * (patches + 1) * self.dim**2
