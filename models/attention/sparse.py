"""`sparse`: `full` on a budget. Each tile of real tokens attends to its top-k tiles and the CLS tokens."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ablations import kernels
from ablations.kernels.selectors import find_selector
from ablations.models.attention.base import PatchGrid, refuse_attn_drop
from ablations.models.attention.full import FullAttention, as_sequence


class SparseAttention(FullAttention):
    """The arm `sparse`: `full` on the top-k tiles.

    `tile` is (bands, patch rows, patch columns). Bands must come in wavelength order.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        topk: int = 4,
        tile: Sequence[int] = (4, 4, 4),
        backend: str = "auto",
        select: str = "mean",
        qkv_bias: bool = False,
        qk_norm: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__(dim, num_heads, qkv_bias=qkv_bias, qk_norm=qk_norm, proj_drop=proj_drop)
        kernels.check_settings(tile=tile, topk=topk, backend=backend)
        refuse_attn_drop(attn_drop, "the sparse kernels")
        self.topk, self.tile, self.backend = topk, tuple(tile), backend
        self.select, self.selector = select, find_selector(select)
        self.on_recall: Callable[[Tensor], object] | None = None  # as in `ltm_attention`

    def layout(self, bands: int, patches: int, patch_grid: PatchGrid | None) -> dict:
        """The kernel's grid and tile. With patches masked, the rest are taken in runs of one tile's area."""
        depth, rows, columns = self.tile
        if patch_grid is None:
            return {"grid": (bands, 1, patches), "tile": (depth, 1, rows * columns), "topk": self.topk}
        return {"grid": (bands, *patch_grid), "tile": self.tile, "topk": self.topk}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, patch_grid: PatchGrid | None) -> Tensor:
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, qk_norm returns fp32
        bands, patches = q.shape[1] - 1, q.shape[2] - 1
        real = kernels.ltm_attention(
            *(as_sequence(x[:, 1:, 1:]) for x in (q, k, v)),
            **self.layout(bands, patches, patch_grid),
            global_kv=(cls_tokens(k), cls_tokens(v)),
            backend=self.backend,
            select=self.selector,
            on_recall=self.on_recall,
        )
        summaries = F.scaled_dot_product_attention(cls_tokens(q), as_sequence(k), as_sequence(v))
        row, column = summaries.transpose(1, 2).split([patches + 1, bands], dim=1)
        below = torch.cat([column[:, :, None], real.transpose(1, 2).unflatten(1, (bands, patches))], dim=2)
        return torch.cat([row[:, None], below], dim=1)

    def attended_pairs(self, bands: int, patches: int, patch_grid: PatchGrid | None) -> int:
        with_a_cls_token = super().attended_pairs(bands, patches, patch_grid) - (bands * patches) ** 2
        return with_a_cls_token + kernels.attended_pairs(**self.layout(bands, patches, patch_grid))

    def flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> int:
        ranking = kernels.ranking_flops(self.select, self.dim, **self.layout(bands, patches, patch_grid))
        return super().flops(bands, patches, patch_grid) + ranking

    def padding_flops(self, bands: int, patches: int, patch_grid: PatchGrid | None, backend: str) -> int:
        """What that back end does beyond `flops`."""
        layout, cls_keys = self.layout(bands, patches, patch_grid), bands + patches + 1
        done = kernels.kernel_flops(backend, self.dim // self.num_heads, **layout, global_keys=cls_keys)
        counted = kernels.attended_pairs(**layout) + bands * patches * cls_keys
        return self.num_heads * done - 4 * self.dim * counted

    def tile_density(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> float:
        return kernels.tile_density(**self.layout(bands, patches, patch_grid))


def cls_tokens(grid: Tensor) -> Tensor:
    """Row 0, then the rest of column 0: [B,C,N,h,e] -> [B,h,N+C-1,e]."""
    return torch.cat([grid[:, 0], grid[:, 1:, 0]], dim=1).transpose(1, 2)
