"""The encoder's blocks on a grid of plain features, with a prediction for each cell."""

import torch
from torch import Tensor, nn

from ablations.models.attention.base import PatchGrid
from ablations.models.spectral.positions import Places
from ablations.models.spectral.transformer import (
    REAL_TOKENS,
    Architecture,
    Arm,
    GridTransformer,
    frame_grid,
    learned_token,
)


class CellTransformer(GridTransformer):
    """Predicts each cell of a grid.

    Without MLPs it has no final norm, so nothing nonlinear follows the last operator.
    """

    def __init__(self, architecture: Architecture, arm: Arm, features: int, outputs: int) -> None:
        super().__init__(architecture, arm)
        dim = architecture.dim
        if not architecture.mlp_ratio:
            self.norm = nn.Identity()
        self.embed, self.head = nn.Linear(features, dim), nn.Linear(dim, outputs)
        self.cls_token = learned_token(dim)
        self.channel_cls_token = learned_token(dim)
        self.spatial_cls_token = learned_token(dim)

    def forward(self, cells: Tensor, places: Places) -> Tensor:
        """[B,C,N,features] -> [B,C,N,outputs]."""
        grid = frame_grid(self.embed(cells), self.cls_token, self.channel_cls_token, self.spatial_cls_token)
        return self.head(self.transform(grid, places, REAL_TOKENS))

    def flops(self, bands: int, patch_grid: PatchGrid) -> int:
        patches = patch_grid[0] * patch_grid[1]
        maps = 2 * bands * patches * (self.embed.weight.numel() + self.head.weight.numel())
        return maps + self.block_flops(bands, patches, patch_grid, REAL_TOKENS)


class CellClassifier(CellTransformer):
    """Classifies the cells of a grid without wavelengths.

    Its bands lie evenly over the architecture's range.
    """

    def __init__(self, architecture: Architecture, arm: Arm, features: int, classes: int) -> None:
        super().__init__(architecture, arm, features, classes)

    def forward(self, cells: Tensor, patch_grid: PatchGrid) -> Tensor:  # type: ignore[override]
        """[B,C,N,features] -> logits [B,C,N,classes]."""
        bands, (low, high) = cells.shape[1], self.architecture.wavelength_range_nm
        wavelengths_nm = low + (high - low) * (torch.arange(bands, device=cells.device) + 0.5) / bands
        return super().forward(cells, Places.whole(wavelengths_nm, patch_grid, 1.0))
