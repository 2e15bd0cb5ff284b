"""Sum up each row and each column of the token grid in one narrow vector."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.models.attention.base import head_norm, layer_norm


class Standardise(torch.autograd.Function):
    """Sequences [B,R,L,w] -> their elements 0, and all elements with mean 0 and variance 1.

    Unlike LayerNorm it keeps its output for backward, which the pool keeps anyway, and not its input.
    """

    @staticmethod
    def forward(ctx: Any, z: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        with torch.autocast(z.device.type, enabled=False):
            unit, _, inverse_std = torch.native_layer_norm(z, z.shape[-1:], None, None, eps)
        ctx.save_for_backward(unit, inverse_std)
        return z[:, :, 0].clone(), unit

    @staticmethod
    def backward(ctx: Any, d_first: Tensor, d_unit: Tensor) -> tuple[Tensor, None]:
        unit, inverse_std = ctx.saved_tensors
        statistics = torch.zeros_like(inverse_std), torch.ones_like(inverse_std)  # of `unit`
        d_z = torch.ops.aten.native_layer_norm_backward(
            d_unit, unit, unit.shape[-1:], *statistics, None, None, [True, False, False]
        )[0].mul_(inverse_std)
        d_z[:, :, 0].add_(d_first)
        return d_z, None


class QueryPool(nn.Module):
    """Element 0, plus its attention over the normalised sequence: [B,R,L,w] -> [B,R,w]."""

    def __init__(
        self, width: int, heads: int, qkv_bias: bool, qk_norm: bool, attn_drop: float, proj_drop: float
    ) -> None:
        super().__init__()
        self.width, self.heads, self.qk_norm = width, heads, qk_norm
        self.q = nn.Linear(width, width, bias=qkv_bias)
        self.kv = nn.Linear(width, 2 * width, bias=qkv_bias)
        self.q_norm = head_norm(width // heads, qk_norm)
        self.k_norm = head_norm(width // heads, qk_norm)
        self.proj = nn.Linear(width, width)
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(self, sequences: Tensor, norm: nn.LayerNorm) -> Tensor:
        if torch.compiler.is_compiling():  # it chooses what to keep, and caches no custom Function
            first, z = sequences[:, :, 0], F.layer_norm(sequences, (self.width,), eps=norm.eps)
        else:
            first, z = Standardise.apply(sequences, norm.eps)
        # The norm's affine part folds into the key and value maps, [h,f,w] each.
        key_map, value_map = (self.kv.weight * norm.weight).view(2, self.heads, -1, self.width)
        bias = (self.kv.weight * norm.bias).sum(1)
        key_bias, value_bias = (bias if self.kv.bias is None else bias + self.kv.bias).chunk(2)
        query = self.q_norm(self.q(norm(first)).unflatten(-1, (self.heads, -1)))  # [B,R,h,f]
        query = query * query.shape[-1] ** -0.5
        if self.qk_norm:
            keys = F.linear(z, key_map.flatten(0, 1), key_bias).unflatten(-1, (self.heads, -1))
            scores = torch.einsum("brhf,brlhf->brhl", query, self.k_norm(keys))
        else:
            # The key map folds into the one query. Its bias shifts all scores alike, so it drops out.
            # With z on the left, its two gradients have one layout and add up quickly.
            scores = (z @ torch.einsum("brhf,hfw->brwh", query, key_map)).mT
        weights = self.attn_drop(scores.softmax(-1))  # [B,R,h,L]
        value_bias = value_bias.view(self.heads, -1)
        if self.training and self.attn_drop.p:  # the weights no longer sum to 1
            value_bias = weights.sum(-1, keepdim=True) * value_bias
        pooled = torch.einsum("brhw,hfw->brhf", weights @ z, value_map) + value_bias
        return first + self.proj_drop(self.proj(pooled.flatten(-2)))

    def flops(self, length: int) -> int:
        w, h = self.width, self.heads
        scores = length * (w * w + w) if self.qk_norm else w * w + length * h * w
        return 2 * (3 * w * w + scores + length * h * w)


class LowDimPool(nn.Module):
    """Narrow every token, then sum up each row and column: [B,C,N,D] -> [B,C,h*a], [B,N,h*b]."""

    def __init__(
        self, dim: int, channel_dim: int, spatial_dim: int, pools: tuple[QueryPool, QueryPool] | None
    ) -> None:
        super().__init__()
        self.dim, self.widths = dim, [channel_dim, spatial_dim]
        self.channel_linear = nn.Linear(dim, channel_dim)
        self.spatial_linear = nn.Linear(dim, spatial_dim)
        self.channel_norm = layer_norm(channel_dim)
        self.spatial_norm = layer_norm(spatial_dim)
        self.channel_pool = pools[0] if pools else None
        self.spatial_pool = pools[1] if pools else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.channel_pool is None or self.spatial_pool is None:
            bands, patches = self.channel_linear(x[:, :, 0]), self.spatial_linear(x[:, 0])
            return bands + self.channel_norm(bands), patches + self.spatial_norm(patches)
        weight = torch.cat([self.channel_linear.weight, self.spatial_linear.weight])
        bias = torch.cat([self.channel_linear.bias, self.spatial_linear.bias])
        rows, columns = F.linear(x, weight, bias).split(self.widths, dim=-1)
        return (
            self.channel_pool(rows, self.channel_norm),
            self.spatial_pool(columns.transpose(1, 2), self.spatial_norm),
        )

    def flops(self, rows: int, columns: int) -> int:
        if self.channel_pool is None or self.spatial_pool is None:
            return 2 * self.dim * (rows * self.widths[0] + columns * self.widths[1])
        narrowing = 2 * rows * columns * self.dim * sum(self.widths)
        return narrowing + rows * self.channel_pool.flops(columns) + columns * self.spatial_pool.flops(rows)
