"""The stack of blocks that the encoder and the decoder are both made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from timm.layers import DropPath, LayerScale, Mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ablations.models.attention import is_built_in, trusted_flops
from ablations.models.attention.base import GridAttention, PatchGrid, Rope, layer_norm
from ablations.models.attention.mixer import Mixer
from ablations.models.spectral import positions as codes
from ablations.models.spectral.positions import Positions

Arm = Callable[[int, int], GridAttention]  # (dim, num_heads) -> a new operator


class Part(NamedTuple):
    """The tokens that a head reads. The last block's MLP skips the others."""

    rows: tuple[int, int | None]  # start and stop
    columns: tuple[int, int | None]

    def of(self, grid: Tensor) -> Tensor:
        return grid[:, slice(*self.rows), slice(*self.columns)]

    def size(self, bands: int, patches: int) -> int:
        return len(range(bands + 1)[slice(*self.rows)]) * len(range(patches + 1)[slice(*self.columns)])


EVERY_TOKEN = Part((0, None), (0, None))
REAL_TOKENS = Part((1, None), (1, None))
PATCH_SUMMARIES = Part((0, 1), (1, None))
GLOBAL_SUMMARY = Part((0, 1), (0, 1))


@dataclass(frozen=True, kw_only=True)
class Architecture:
    dim: int
    depth: int
    num_heads: int
    patch_size: int
    mlp_ratio: float = 4.0
    layer_scale: float | None = None
    drop_path: float = 0.0
    mlp_drop: float | None = None
    positions: str = "rotary"  # or "absolute"
    rope_base: float = 100.0
    rope_period: float | None = None  # of the fastest spatial rotation, in patches; None is half the image
    wavelength_range_nm: tuple[float, float] = (400.0, 2500.0)  # never taken from the bands at hand
    wavelength_code: float = 0.0  # its amplitude
    attention_radius_m: float | None = None
    input_scaling: str = "standard"  # what the weights expect; "clipped" maps mean +- 2 sd to 0..1

    def __post_init__(self) -> None:
        object.__setattr__(self, "wavelength_range_nm", tuple(self.wavelength_range_nm))
        if self.positions not in ("rotary", "absolute"):
            raise ValueError(f"positions={self.positions} must be rotary or absolute.")
        if self.dim % 4 and (self.positions == "absolute" or self.wavelength_code):
            raise ValueError(f"dim={self.dim} must be a multiple of 4, to hold the position codes.")


class Block(nn.Module):
    def __init__(self, architecture: Architecture, arm: Arm) -> None:
        super().__init__()
        dim, scale = architecture.dim, architecture.layer_scale
        self.norm1 = layer_norm(dim)
        self.arm = arm
        self.attn = arm(dim, architecture.num_heads)
        self.ls1 = nn.Identity() if scale is None else LayerScale(dim, scale)
        self.has_mlp = architecture.mlp_ratio > 0
        if self.has_mlp:
            self.norm2 = layer_norm(dim)
            self.mlp = Mlp(dim, int(dim * architecture.mlp_ratio), drop=architecture.mlp_drop or 0.0)
            self.ls2 = nn.Identity() if scale is None else LayerScale(dim, scale)

    def rebuild_operator(self) -> dict[str, Tensor]:
        """Build a user's operator anew, so that all it draws follows the seed. Return what must stay.

        A mixer keeps all its initial values. A subclass keeps what its author fixed, such as a gate's bias,
        and gets the rest by name, like the arms that it shares weights with.
        """
        if is_built_in(self.attn):
            return {}
        self.attn, other = (self.arm(self.attn.dim, self.attn.num_heads) for _ in range(2))
        self.attn.train(self.training)
        if not self.norm1.weight.requires_grad:
            self.attn.requires_grad_(False)
        return {
            f"attn.{name}": value.clone()
            for (name, value), again in zip(self.attn.named_parameters(), other.parameters(), strict=True)
            if isinstance(self.attn, Mixer) or torch.equal(value, again)
        }

    def forward(
        self,
        x: Tensor,
        keep: Tensor,
        mask: Tensor | None,
        rope: Rope | None,
        grid: PatchGrid | None,
        part: Part,
    ) -> Tensor:
        """`keep` [2,B,1,1,1] is drop-path's factor for each of the two paths."""
        # Both factors are small, so each path costs one pass over the grid.
        x = part.of(torch.addcmul(x, self.attn(self.norm1(x), mask, rope, grid), self.ls1(keep[0])))
        return torch.addcmul(x, self.mlp(self.norm2(x)), self.ls2(keep[1])) if self.has_mlp else x


class GridTransformer(nn.Module):
    def __init__(self, architecture: Architecture, arm: Arm) -> None:
        super().__init__()
        self.architecture, self.arm = architecture, arm
        self.activation_checkpointing = False
        depth = architecture.depth
        self.blocks = nn.ModuleList(Block(architecture, arm) for _ in range(depth))
        self.drop_paths = nn.ModuleList(
            DropPath(architecture.drop_path * index / max(depth - 1, 1)) for index in range(depth)
        )
        self.norm: nn.Module = layer_norm(architecture.dim)

        spatial, band = self.operator.rotary_widths
        if architecture.positions == "rotary" and (spatial % 4 or band % 2):
            raise ValueError(
                f"dim={architecture.dim} with num_heads={architecture.num_heads} leaves {spatial} features "
                f"to rotate by patch and {band} by band; they must be multiples of 4 and 2. Widen the heads."
            )
        if architecture.attention_radius_m is not None and not self.operator.takes_spatial_mask:
            raise ValueError("This arm takes no perception field, so attention_radius_m must be null.")

    @property
    def operator(self) -> GridAttention:
        return self.get_submodule("blocks.0.attn")  # type: ignore[return-value]

    def add_cls_tokens(self) -> None:
        dim = self.architecture.dim
        self.cls_token = learned_token(dim)
        self.channel_cls_token = learned_token(dim)  # [0,n] sums up a patch over its bands
        self.spatial_cls_token = learned_token(dim)  # [c,0] sums up a band over its patches

    def with_cls_tokens(self, real: Tensor) -> Tensor:
        return frame_grid(real, self.cls_token, self.channel_cls_token, self.spatial_cls_token)

    def confuses_patches(self, side: int) -> bool:
        """Whether two patches of a row this long get the same rotation, as a lone frequency allows."""
        spec = self.architecture
        if spec.positions != "rotary" or not 0 < self.operator.rotary_widths[0] <= 4:
            return False
        return any(distance % (spec.rope_period or side / 2) == 0 for distance in range(1, side))

    def draw_paths(self, batch: int) -> list[Tensor]:
        """Drop-path's factors [2,B,1,1,1] for each block.

        They are drawn before any block runs, so that arms drop the same paths whatever else they draw.
        """
        ones = next(self.parameters()).new_ones(2 * batch, 1, 1, 1)
        return [drop_path(ones).unflatten(0, (2, -1)) for drop_path in self.drop_paths]

    def transform(
        self, x: Tensor, positions: Positions, read: Part, paths: list[Tensor] | None = None
    ) -> Tensor:
        """[B,C+1,N+1,D] -> that part of the same. `paths` are from `draw_paths`, if drawn earlier."""
        spec, rope, mask = self.architecture, None, None
        range_nm, widths = spec.wavelength_range_nm, self.operator.rotary_widths
        if spec.positions == "rotary":
            rope = codes.rotary_tables(positions, widths, spec.rope_base, range_nm, spec.rope_period)
        else:
            x = x + codes.absolute_code(positions, spec.dim)
        if spec.wavelength_code:
            x = x + spec.wavelength_code * codes.wavelength_code(positions, spec.dim, range_nm)
        if spec.attention_radius_m is not None:
            mask = codes.perception_field(positions, spec.patch_size, spec.attention_radius_m)
        paths = paths or self.draw_paths(len(x))
        for index, block in enumerate(self.blocks):
            part = read if index == spec.depth - 1 else EVERY_TOKEN
            arguments = (x, paths[index], mask, rope, positions.grid_if_unmasked, part)
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(block, *arguments, use_reentrant=False)
            else:
                x = block(*arguments)
        return self.norm(x)

    def block_flops(self, bands: int, patches: int, patch_grid: PatchGrid | None, read: Part) -> int:
        spec = self.architecture
        tokens = (spec.depth - 1) * EVERY_TOKEN.size(bands, patches) + read.size(bands, patches)
        mlps = 4 * tokens * spec.dim * int(spec.dim * spec.mlp_ratio)
        return spec.depth * trusted_flops(self.operator, bands, patches, patch_grid) + mlps


def learned_token(dim: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(dim))


def frame_grid(real: Tensor, corner: Tensor, row_token: Tensor, column_token: Tensor) -> Tensor:
    """Put row 0 and column 0 around [B,C,N,D] tokens: -> [B,C+1,N+1,D]. The others are [D] or [B,1,1,D]."""
    batch, bands, patches, _ = real.shape
    top = torch.cat([corner.expand(batch, 1, 1, -1), row_token.expand(batch, 1, patches, -1)], dim=2)
    return torch.cat([top, torch.cat([column_token.expand(batch, bands, 1, -1), real], dim=2)], dim=1)
