"""The network: it predicts a chunk's clean frames from their noisy ones and the clean past."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import Mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ablations.models.attention.base import rotate
from ablations.models.video.dense import DenseCache, Grid, dense_attention, dense_pairs
from ablations.models.video.memories import Cache, Memory

COLOURS = 3
LEVEL_FEATURES = 16
START_BIAS = 1.0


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
        if self.hidden < 1:
            raise ValueError(f"mlp_ratio={self.mlp_ratio} leaves the MLP without features. Raise it.")

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads

    @property
    def hidden(self) -> int:
        return int(self.dim * self.mlp_ratio)

    @property
    def rotary_pairs(self) -> tuple[int, int, int]:
        """How many pairs of a head's features turn with time, with the row and with the column."""
        spatial = 3 * self.head_dim // 16
        return self.head_dim // 2 - 2 * spatial, spatial, spatial

    @property
    def reach(self) -> int:
        """The most frames back that the windows of all layers together can carry anything."""
        if not self.window:
            return self.chunk - 1
        return (
            self.chunk - 1 + (self.depth - 1) * math.ceil(self.window / self.chunk) * self.chunk + self.window
        )


class Camera(NamedTuple):
    controls: Tensor  # [B,F,C]: actions and poses. C may be 0
    offsets: Tensor  # [B,F,2]: the row and column of each frame's corner, in pixels; zeros where unknown

    def during(self, frames: slice) -> "Camera":
        return Camera(self.controls[:, frames], self.offsets[:, frames])


class LayerCache(NamedTuple):
    short: DenseCache | None
    long: Cache | None


@dataclass
class Past:
    """The committed frames of one sequence."""

    layers: list[LayerCache]
    frames: int = 0


def has_window(memory: Memory | None) -> bool:
    return memory is None or memory.beside_window


class Attention(nn.Module):
    def __init__(self, architecture: Architecture, memory: Memory | None) -> None:
        super().__init__()
        self.architecture, self.memory, dim = architecture, memory, architecture.dim
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.windowed = has_window(memory)
        if memory is not None:
            self.gate = nn.Linear(dim, dim)

    def adjust_start(self) -> None:
        """Equal query and key biases on the features that turn with place: heads start by looking there."""
        spec = self.architecture
        self.qkv.bias.view(3, spec.num_heads, 2, -1)[:2, :, :, spec.rotary_pairs[0] :] = START_BIAS

    def forward(
        self, x: Tensor, rope: tuple[Tensor, Tensor], grid: Grid, cache: LayerCache | None, commit: bool
    ) -> Tensor:
        """[B,L,D] -> [B,L,D]: both copies of a sequence, or with a cache one chunk."""
        spec = self.architecture
        q, k, v = rearrange(self.qkv(x), "b l (three h d) -> three b h l d", three=3, h=spec.num_heads)
        q, k = rotate(q, *rope), rotate(k, *rope)
        if cache is None:
            short = dense_attention(q, k, v, grid, spec.chunk, spec.window) if self.windowed else None
            long = None if self.memory is None else self.memory(q, k, v, grid, spec.chunk)
        else:
            short, long = (None if path is None else path.read(q, k, v) for path in cache)
            for path in filter(None, cache if commit else ()):
                path.commit(k, v)
        paths = [] if short is None else [short.transpose(1, 2)]
        if long is not None:
            paths.append(self.gate(x).sigmoid().unflatten(2, (spec.num_heads, -1)) * long.transpose(1, 2))
        return self.proj(reduce(add, paths).flatten(2))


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
        self.norm2, self.mlp = ModulatedNorm(architecture.dim), Mlp(architecture.dim, architecture.hidden)

    def forward(
        self,
        x: Tensor,
        level: Tensor,
        rope: tuple[Tensor, Tensor],
        grid: Grid,
        cache: LayerCache | None,
        commit: bool,
    ) -> Tensor:
        x = x + self.attn(self.norm1(x, level).flatten(1, 2), rope, grid, cache, commit).view_as(x)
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
    def memories(self) -> list[Memory | None]:
        return [module.memory for module in self.modules() if isinstance(module, Attention)]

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
        frames = clean.shape[1]
        grid = self.grid(frames, *clean.shape[3:])
        twice = Camera(*(torch.cat([part, part], dim=1) for part in camera))
        times = torch.arange(frames, device=clean.device).repeat(2)
        x, level, rope = self.embed(
            torch.cat([clean, noisy], dim=1), F.pad(levels, (frames, 0)), twice, times
        )
        for block in self.blocks:
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(block, x, level, rope, grid, None, False, use_reentrant=False)
            else:
                x = block(x, level, rope, grid, None, False)
        return self.to_frames(x[:, frames:], level[:, frames:], grid)

    def new_past(self, height: int, width: int) -> Past:
        spec, (_, rows, columns) = self.architecture, self.grid(1, height, width)
        layers = [
            LayerCache(
                DenseCache(spec.window * rows * columns) if has_window(memory) else None,
                None if memory is None else memory.new_cache((rows, columns), spec.chunk),
            )
            for memory in self.memories
        ]
        return Past(layers)

    def denoise(self, noisy: Tensor, level: float, camera: Camera, past: Past) -> Tensor:
        """Predict the chunk that follows the past, which stays as it is."""
        return self.stream(noisy, level, camera, past, commit=False)

    def commit(self, clean: Tensor, camera: Camera, past: Past) -> None:
        self.stream(clean, 0.0, camera, past, commit=True)
        past.frames += clean.shape[1]

    def stream(self, chunk: Tensor, noise_level: float, camera: Camera, past: Past, commit: bool) -> Tensor:
        grid = self.grid(chunk.shape[1], *chunk.shape[3:])
        times = past.frames + torch.arange(grid[0], device=chunk.device)
        x, level, rope = self.embed(chunk, chunk.new_full(chunk.shape[:2], noise_level), camera, times)
        for block, cache in zip(self.blocks, past.layers, strict=True):
            x = block(x, level, rope, grid, cache, commit)
        return self.to_frames(x, level, grid)

    def embed(
        self, frames: Tensor, levels: Tensor, camera: Camera, times: Tensor
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """The tokens [B,F,N,D], their noise levels [B,F,1,D] and their rotary tables."""
        spec, patch = self.architecture, self.architecture.patch_size
        x = self.embed_patch(rearrange(frames, "b f c (y p) (x q) -> b f (y x) (c p q)", p=patch, q=patch))
        x = x.to(frames.dtype)  # under autocast too, the residual stream keeps full precision
        if self.controls:
            x = x + self.embed_controls(camera.controls)[:, :, None]
        angles = levels[..., None] * math.pi / 2 * torch.arange(1, LEVEL_FEATURES // 2 + 1, device=x.device)
        level = self.embed_level(torch.cat([angles.sin(), angles.cos()], dim=-1))[:, :, None]
        _, rows, columns = self.grid(1, *frames.shape[3:])
        return x, level, rotary_tables(spec, times, camera.offsets / patch, rows, columns)

    def to_frames(self, x: Tensor, level: Tensor, grid: Grid) -> Tensor:
        patches, patch = self.head(self.norm(x, level)).to(x.dtype), self.architecture.patch_size
        return rearrange(patches, "b f (y x) (c p q) -> b f c (y p) (x q)", y=grid[1], p=patch, q=patch)

    def flops(self, frames: int, height: int, width: int) -> int:
        """Twice the multiplications of the matrix products in one sample's `forward`."""
        spec, grid, memory = self.architecture, self.grid(frames, height, width), self.memories[0]
        dim, tokens = spec.dim, math.prod(grid)
        embeddings = dim * (LEVEL_FEATURES + dim) + (dim * (self.controls + dim) if self.controls else 0)
        per_frame = 2 * embeddings + (4 * spec.depth + 1) * 2 * dim**2
        layer = (4 if memory is None else 5) * dim**2 + 2 * dim * spec.hidden
        per_token = 3 * dim * COLOURS * spec.patch_size**2 + 2 * spec.depth * layer
        attention = 4 * dim * dense_pairs(grid, spec.chunk, spec.window) if has_window(memory) else 0
        attention += 0 if memory is None else memory.flops(grid, spec.chunk, dim)
        return 2 * (frames * per_frame + tokens * per_token) + spec.depth * attention


def rotary_tables(
    spec: Architecture, times: Tensor, corners: Tensor, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    """Sines and cosines [B,1,L,D/H] of each token's time, and of its place on the ground.

    `times` is [F], and `corners` [B,F,2] is where each frame lies, in tokens.
    """
    device = times.device
    places = torch.broadcast_tensors(
        times[:, None, None].to(corners.dtype),
        corners[:, :, 0, None, None] + torch.arange(rows, device=device)[:, None],
        corners[:, :, 1, None, None] + torch.arange(columns, device=device),
    )
    angles = torch.cat(
        [
            place[..., None] * math.pi / 2 * spec.rope_base ** -(torch.arange(pairs, device=device) / pairs)
            for place, pairs in zip(places, spec.rotary_pairs, strict=True)
        ],
        dim=-1,
    ).flatten(1, 3)[:, None]
    return angles.sin().tile(2), angles.cos().tile(2)
