"""The encoder's blocks on a grid of plain features, with a prediction for each cell."""

from torch import Tensor, nn

from ablations.models.attention.base import PatchGrid
from ablations.models.spectral.positions import Positions
from ablations.models.spectral.transformer import REAL_TOKENS, Architecture, Arm, GridTransformer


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
        self.add_cls_tokens()

    def forward(self, cells: Tensor, positions: Positions) -> Tensor:
        """[B,C,N,features] -> [B,C,N,outputs]."""
        return self.head(self.transform(self.with_cls_tokens(self.embed(cells)), positions, REAL_TOKENS))

    def flops(self, bands: int, patch_grid: PatchGrid) -> int:
        patches = patch_grid[0] * patch_grid[1]
        maps = 2 * bands * patches * (self.embed.weight.numel() + self.head.weight.numel())
        return maps + self.block_flops(bands, patches, patch_grid, REAL_TOKENS)
