"""The network: it predicts a chunk's clean frames from their noisy ones and the clean past."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import Mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ablations.models.attention.base import rotate
from ablations.models.video.memories import Cache, Grid, Memory, SlidingWindow

COLOURS = 3
LEVEL_FEATURES = 16
INITIAL_BIAS = 1.0

Rope = tuple[Tensor, Tensor]  # sines and cosines


@dataclass(frozen=True, kw_only=True)
class Architecture:
    dim: int
    depth: int
    num_heads: int
    patch_size: int
    chunk: int  # frames that are denoised together
    window: int  # frames before a chunk that short-term memory sees
    mlp_ratio: float = 4.0
    rope_base: float = 100.0

    def __post_init__(self) -> None:
        if self.dim % (2 * self.num_heads) or self.head_dim < 6:
            raise ValueError(
                f"dim={self.dim} with num_heads={self.num_heads} does not give heads of an even width "
                "from 6 up, which rotary positions need. Change one of the two."
            )
        if self.mlp_width < 1:
            raise ValueError(f"mlp_ratio={self.mlp_ratio} leaves the MLP without features. Raise it.")

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads

    @property
    def mlp_width(self) -> int:
        return int(self.dim * self.mlp_ratio)

    @property
    def rotary_pairs(self) -> tuple[int, int, int]:
        """How many pairs of a head's features turn with time, with the row and with the column."""
        spatial = 3 * self.head_dim // 16
        return self.head_dim // 2 - 2 * spatial, spatial, spatial

    @property
    def reach(self) -> int:
        """The most frames back that the windows of all layers together can carry anything."""
        whole_chunks = math.ceil(self.window / self.chunk) * self.chunk
        return self.chunk - 1 + (self.depth - 1) * whole_chunks + self.window


class Camera(NamedTuple):
    controls: Tensor  # [B,F,C]: actions and poses. C may be 0
    offsets: Tensor  # [B,F,2]: the row and column of each frame's corner, in pixels; zeros where unknown

    def during(self, frames: slice) -> "Camera":
        return Camera(self.controls[:, frames], self.offsets[:, frames])


@dataclass
class Past:
    """The committed frames of one sequence."""

    layers: list[list[Cache]]  # a cache for each of a layer's paths
    frames: int = 0


class Attention(nn.Module):
    """The sum of a short-term path and a gated long-term one. Either may be absent."""

    def __init__(self, architecture: Architecture, memory: Memory | None) -> None:
        super().__init__()
        self.architecture, self.memory, dim = architecture, memory, architecture.dim
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.paths: list[Memory] = []
        if memory is None or memory.beside_window:
            self.short = SlidingWindow(architecture.window)
            self.paths.append(self.short)
        if memory is not None:
            self.gate = nn.Linear(dim, dim)
            self.paths.append(memory)

    def adjust_start(self) -> None:
        """Equal query and key biases on the spatial features: a head first attends to its own position."""
        spec = self.architecture
        self.qkv.bias.view(3, spec.num_heads, 2, -1)[:2, :, :, spec.rotary_pairs[0] :] = INITIAL_BIAS

    def forward(self, x: Tensor, rope: Rope, grid: Grid, caches: list[Cache], commit: bool) -> Tensor:
        """[B,L,D] -> [B,L,D]: both copies of a sequence, or with caches one chunk."""
        spec = self.architecture
        q, k, v = rearrange(self.qkv(x), "b l (three h d) -> three b h l d", three=3, h=spec.num_heads)
        q, k = rotate(q, *rope), rotate(k, *rope)
        if caches:
            outputs = [cache.read(q, k, v).transpose(1, 2) for cache in caches]
            for cache in caches if commit else ():
                cache.commit(k, v)
        else:
            outputs = [path(q, k, v, grid, spec.chunk).transpose(1, 2) for path in self.paths]
        if self.memory is not None:
            outputs[-1] = self.gate(x).sigmoid().unflatten(2, (spec.num_heads, -1)) * outputs[-1]
        return self.proj(reduce(add, outputs).flatten(2))


class ModulatedNorm(nn.Module):
    """A layer norm whose scale and shift follow each frame's noise level."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(dim, 2 * dim)

    def adjust_start(self) -> None:
        self.modulation.weight.zero_()

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        """[B,F,N,D], [B,F,1,D] -> [B,F,N,D]."""
        scale, shift = self.modulation(level).chunk(2, dim=-1)
        return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


class Block(nn.Module):
    def __init__(self, architecture: Architecture, memory: Memory | None) -> None:
        super().__init__()
        self.norm1, self.attn = ModulatedNorm(architecture.dim), Attention(architecture, memory)
        self.norm2, self.mlp = ModulatedNorm(architecture.dim), Mlp(architecture.dim, architecture.mlp_width)

    def forward(self, x: Tensor, level: Tensor, *for_attention: Any) -> Tensor:
        x = x + self.attn(self.norm1(x, level).flatten(1, 2), *for_attention).view_as(x)
        return x + self.mlp(self.norm2(x, level))


class VideoTransformer(nn.Module):
    """Frames are [B,F,3,height,width], from -1 to 1. `memory` makes each layer's long-term path."""

    def __init__(
        self, architecture: Architecture, memory: Callable[[], Memory | None], controls: int
    ) -> None:
        super().__init__()
        self.architecture, self.controls = architecture, controls
        self.activation_checkpointing = False
        dim, pixels = architecture.dim, COLOURS * architecture.patch_size**2
        self.embed_patch = nn.Linear(pixels, dim)
        self.embed_level = Mlp(LEVEL_FEATURES, dim, dim, act_layer=nn.SiLU)
        if controls:
            self.embed_controls = Mlp(controls, dim, dim, act_layer=nn.SiLU)
        self.blocks = nn.ModuleList(Block(architecture, memory()) for _ in range(architecture.depth))
        self.norm, self.head = ModulatedNorm(dim), nn.Linear(dim, pixels)

    def adjust_start(self) -> None:
        self.head.weight.zero_()

    @property
    def layers(self) -> list[Attention]:
        return [module for module in self.modules() if isinstance(module, Attention)]

    def grid(self, frames: int, height: int, width: int) -> Grid:
        patch = self.architecture.patch_size
        if height % patch or width % patch:
            raise ValueError(
                f"patch_size={patch} does not divide frames of {height} x {width} pixels. "
                "Change one of the two."
            )
        return frames, height // patch, width // patch

    def forward(self, clean: Tensor, noisy: Tensor, levels: Tensor, camera: Camera) -> Tensor:
        """Teacher forcing: predict each chunk from its frames, noised to `levels` [B,F], and the past."""
        twice = Camera(*(torch.cat([part, part], dim=1) for part in camera))
        return self.predict(torch.cat([clean, noisy], dim=1), F.pad(levels, (clean.shape[1], 0)), twice)

    def new_past(self, height: int, width: int) -> Past:
        frame, chunk = self.grid(1, height, width)[1:], self.architecture.chunk
        return Past([[path.new_cache(frame, chunk) for path in layer.paths] for layer in self.layers])

    def denoise(self, noisy: Tensor, level: float, camera: Camera, past: Past) -> Tensor:
        """Predict the chunk that follows the past, which stays as it is."""
        return self.predict(noisy, noisy.new_full(noisy.shape[:2], level), camera, past)

    def commit(self, clean: Tensor, camera: Camera, past: Past) -> None:
        self.predict(clean, clean.new_zeros(clean.shape[:2]), camera, past, commit=True)
        past.frames += clean.shape[1]

    def predict(
        self, frames: Tensor, levels: Tensor, camera: Camera, past: Past | None = None, commit: bool = False
    ) -> Tensor:
        """The frames are the chunk that follows a past, or else a sequence's clean and noisy copy."""
        spec, patch = self.architecture, self.architecture.patch_size
        count, rows, columns = grid = self.grid(frames.shape[1] // (1 if past else 2), *frames.shape[3:])
        times = torch.arange(count, device=frames.device)
        times = past.frames + times if past else times.repeat(2)
        rope = rotary_tables(spec, times, camera.offsets / patch, rows, columns)

        x = self.embed_patch(rearrange(frames, "b f c (y p) (x q) -> b f (y x) (c p q)", p=patch, q=patch))
        x = x.to(frames.dtype)  # under autocast too, the residual stream keeps full precision
        if self.controls:
            x = x + self.embed_controls(camera.controls)[:, :, None]
        angles = levels[..., None] * math.pi / 2 * torch.arange(1, LEVEL_FEATURES // 2 + 1, device=x.device)
        level = self.embed_level(torch.cat([angles.sin(), angles.cos()], dim=-1))[:, :, None]
        for index, block in enumerate(self.blocks):
            arguments = x, level, rope, grid, past.layers[index] if past else [], commit
            if self.activation_checkpointing and torch.is_grad_enabled() and not past:
                x = checkpoint(block, *arguments, use_reentrant=False)
            else:
                x = block(*arguments)
        patches = self.head(self.norm(x[:, -count:], level[:, -count:])).to(x.dtype)
        return rearrange(patches, "b f (y x) (c p q) -> b f c (y p) (x q)", y=rows, p=patch, q=patch)

    def flops(self, frames: int, height: int, width: int) -> int:
        """Twice the multiplications of the matrix products in one sample's `forward`."""
        spec, grid, layer = self.architecture, self.grid(frames, height, width), self.layers[0]
        dim, tokens = spec.dim, math.prod(grid)
        embeddings = dim * (LEVEL_FEATURES + dim) + (dim * (self.controls + dim) if self.controls else 0)
        per_frame = 2 * embeddings + (4 * spec.depth + 1) * 2 * dim**2
        weights = (4 if layer.memory is None else 5) * dim**2 + 2 * dim * spec.mlp_width
        per_token = 3 * dim * COLOURS * spec.patch_size**2 + 2 * spec.depth * weights
        attention = sum(path.flops(grid, spec.chunk, dim) for path in layer.paths)
        return 2 * (frames * per_frame + tokens * per_token) + spec.depth * attention


def rotary_tables(spec: Architecture, times: Tensor, corners: Tensor, rows: int, columns: int) -> Rope:
    """Sines and cosines [B,1,L,D/H] of each token's time, and of its position on the ground.

    `times` is [F], and `corners` [B,F,2] is where each frame lies, in tokens.
    """
    arange = partial(torch.arange, device=times.device)
    positions = torch.broadcast_tensors(
        times[:, None, None].to(corners.dtype),
        corners[:, :, 0, None, None] + arange(rows)[:, None],
        corners[:, :, 1, None, None] + arange(columns),
    )
    by_axis = [
        position[..., None] * math.pi / 2 * spec.rope_base ** -(arange(pairs) / pairs)
        for position, pairs in zip(positions, spec.rotary_pairs, strict=True)
    ]
    angles = torch.cat(by_axis, dim=-1).flatten(1, 3)[:, None]
    return angles.sin().tile(2), angles.cos().tile(2)
