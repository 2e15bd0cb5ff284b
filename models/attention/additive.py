"""`additive`: attention along each axis, fused by a sum."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.models.attention.factorised import FactorisedAttention
from ablations.models.initialisation import reset_linear


class AdditiveAttention(FactorisedAttention):
    """The arm `additive`, which adds the results of the two axes.

    `fusion_init_scale="auto"` starts at 1, and asks `calibrate_fusion` for the real scale.
    """

    def __init__(
        self, dim: int, num_heads: int, *, fusion_init_scale: float | str = 1.0, **options: Any
    ) -> None:
        super().__init__(dim, num_heads, **options)
        if fusion_init_scale != "auto" and not 0 <= float(fusion_init_scale) < math.inf:
            raise ValueError(f"fusion_init_scale={fusion_init_scale} must be auto, or finite and at least 0.")
        if fusion_init_scale == "auto" and self.channel_head_dim * self.spatial_head_dim != self.head_dim:
            raise ValueError(
                "Calibration compares with `less`, which needs channel_head_dim x spatial_head_dim = "
                f"{self.head_dim}. Change those widths, or give the fusion a scale: fusion=unit."
            )
        self.fusion_init_scale, self.branch_options = fusion_init_scale, options
        self.P_c = nn.Linear(self.channel_head_dim, self.head_dim)
        self.P_s = nn.Linear(self.spatial_head_dim, self.head_dim)
        reset_linear(self.P_c)
        reset_linear(self.P_s)
        self.adjust_start()

    def adjust_start(self) -> None:
        if self.fusion_init_scale != "auto":
            self.scale_fusion(float(self.fusion_init_scale))

    @torch.no_grad()
    def scale_fusion(self, scale: float) -> None:
        for parameter in (*self.P_c.parameters(), *self.P_s.parameters()):
            parameter.mul_(scale)

    def widen(self, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Average over ranks and map each head to its full width: -> [B,C,D], [B,N,D]."""
        u, v = (ranks.mean(2) if self.rank > 1 else ranks.squeeze(2) for ranks in (u, v))
        return self.P_c(u.transpose(1, 2)).flatten(2), self.P_s(v.transpose(1, 2)).flatten(2)

    def fuse(self, u: Tensor, v: Tensor) -> Tensor:
        bands, patches = self.widen(u, v)
        return bands[:, :, None] + patches[:, None]

    def fuse_and_project(self, u: Tensor, v: Tensor) -> Tensor:
        bands, patches = self.widen(u, v)
        # A sum passes through the linear `proj`, which so sees C + N vectors and not C * N.
        return self.proj(bands)[:, :, None] + F.linear(patches, self.proj.weight)[:, None]

    def fusion_flops(self, rows: int, columns: int) -> int:
        widening = rows * self.channel_head_dim + columns * self.spatial_head_dim
        return 2 * self.dim * (widening + (rows + columns) * self.dim)
