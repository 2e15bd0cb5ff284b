"""Operators as users write them: sound ones, and one for each mistake that must be named."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ablations.models.attention import FullAttention, GridAttention


class Multihead(nn.Module):
    def __init__(self, dim, num_heads, batch_first=True):
        super().__init__()
        self.attention = nn.MultiheadAttention(dim, num_heads, batch_first=batch_first)

    def forward(self, x):
        return self.attention(x, x, x)


class Recurrent(nn.Module):
    def __init__(self, dim, batch_first=True, kind="GRU"):
        super().__init__()
        self.layer = getattr(nn, kind)(dim, dim, batch_first=batch_first)

    def forward(self, x):
        return self.layer(x)


class Hybrid(nn.Module):
    """Every kind of weight at once: attention, a convolution, a recurrence, bare, tied, and a buffer."""

    def __init__(self, dim, num_heads):
        super().__init__()
        self.attention, self.recurrent = Multihead(dim, num_heads), Recurrent(dim)
        self.convolution = nn.Conv1d(dim, dim, 3, padding=1)
        self.first, self.last = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.last.weight = self.first.weight
        self.gain = nn.Parameter(torch.randn(1, 1, dim))
        self.register_buffer("shift", torch.randn(dim))
        nn.init.constant_(self.first.bias, -2)

    def forward(self, x):
        x = self.recurrent(self.attention(self.first(x))[0])[0]
        return self.last(self.convolution(x.mT).mT) * self.gain + self.shift


class PerToken(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.map = nn.Linear(dim, dim)

    def forward(self, x):
        return self.map(x)


class Narrow(PerToken):
    def forward(self, x):
        return self.map(x)[..., 1:]


class AlwaysDropping(PerToken):
    def forward(self, x):
        return F.dropout(self.map(x), 0.1)


class Overflowing(PerToken):
    def forward(self, x):
        return self.map(x).sqrt()


class BatchNormed(PerToken):
    def __init__(self, dim):
        super().__init__(dim)
        self.norm = nn.BatchNorm1d(dim)

    def forward(self, x):
        return self.norm(self.map(x).mT).mT


class Normalised(PerToken):
    """Each pass in training moves its buffers, but samples stay apart."""

    def __init__(self, dim):
        super().__init__(dim)
        nn.utils.parametrizations.spectral_norm(self.map)


class ShutGate(Multihead):
    """Its output starts at zero, which hides that it attends across the batch."""

    def __init__(self, dim, num_heads):
        super().__init__(dim, num_heads, batch_first=False)
        self.gate = nn.Parameter(torch.zeros(dim))

    def forward(self, x):
        return self.gate * super().forward(x)[0]


class Unseeded(PerToken):
    def __init__(self, dim):
        super().__init__(dim)
        self.map.bias.data = torch.from_numpy(np.random.default_rng().random(dim, np.float32))


class SelfSeeded(PerToken):
    def __init__(self, dim):
        torch.manual_seed(42)
        super().__init__(dim)


class Unsaved(PerToken):
    def __init__(self, dim):
        super().__init__(dim)
        self.features = torch.randn(dim)

    def forward(self, x):
        return self.map(x) * self.features.to(x)


class Idle(PerToken):
    def __init__(self, dim):
        super().__init__(dim)
        self.spare = nn.Linear(dim, dim, bias=False)


class Fourier(PerToken):
    def forward(self, x):
        return self.map(torch.fft.fft(x.float(), dim=1).real / x.shape[1])


class Broadcasting(nn.Module):
    def forward(self, x):
        return (x[:, :, None] * x[:, None]).sum(-1).softmax(-1) @ x


class Crashing(PerToken):
    def __init__(self, dim, early=False):
        super().__init__(dim)
        if early:
            self.first, self.second = [dim]

    def forward(self, x):
        _, _ = x.shape


class HalfCounted(FullAttention):
    def flops(self, *sizes):
        return super().flops(*sizes) // 2


class DoubleCounted(FullAttention):
    def flops(self, *sizes):
        return super().flops(*sizes) * 2


class Ropeless(FullAttention):
    def forward(self, x, spatial_mask=None, rope=None, patch_grid=None):
        return super().forward(x)


class OnTheGrid(GridAttention):
    def __init__(self, dim, num_heads, **options):
        super().__init__(dim, num_heads)
        if options.get("qk_norm"):
            raise ValueError("qk_norm is not offered.")
        self.attention = nn.MultiheadAttention(dim, num_heads, batch_first=True)
        self.proj = nn.Linear(dim, dim)
        nn.init.constant_(self.proj.bias, 0.5)

    def forward(self, x, spatial_mask=None, rope=None, patch_grid=None):
        tokens = x.flatten(1, 2)
        return self.proj(self.attention(tokens, tokens, tokens)[0]).view_as(x)


class Rotary(nn.Module):
    """Plain softmax attention, with the names of `full`'s weights."""

    def __init__(self, d_model, n_heads, head_dim=None, tokens_first=False):
        super().__init__()
        self.heads, self.tokens_first = n_heads, tokens_first
        inner = n_heads * head_dim if head_dim else d_model
        self.qkv, self.proj = nn.Linear(d_model, 3 * inner), nn.Linear(inner, d_model)

    def forward(self, x, rotate):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q = rotate(q.transpose(1, 2) if self.tokens_first else q)
        return self.proj(F.scaled_dot_product_attention(q, rotate(k), v).transpose(1, 2).flatten(2))


class Heads(Multihead):
    def __init__(self, dim, heads=8):
        super().__init__(dim, heads)


class HeadsByOptions(Heads):
    def __init__(self, **options):
        super().__init__(**options)


class TwoHeads(Heads):
    def __init__(self, dim, **options):
        self.drawn_first = torch.rand(()).item()
        super().__init__(dim, heads=2, **options)


class Wrapping(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.inner = PerToken(**options)

    def forward(self, x):
        return self.inner(x)


@dataclass
class Sizes:
    d_model: int
    layers: int
    bias: bool = True


class Configured(PerToken):
    def __init__(self, config: Sizes):
        super().__init__(config.d_model)


class Asserting(PerToken):
    def __init__(self, dim, depth=None):
        assert depth, "depth must be given"
        super().__init__(dim)


class Masked(PerToken):
    def forward(self, x, mask):
        return self.map(x) * mask


class OwnSwitch(PerToken):
    def forward(self, x, rotate=False):
        return self.map(x).roll(int(rotate), 1)


class Gate(PerToken):
    """It starts shut. `slope` acts behind it, `detach` on the gradient alone, and `idle` nowhere."""

    def __init__(self, dim, slope=1, detach=False, idle=0):
        super().__init__(dim)
        self.gate, self.slope, self.detach = nn.Parameter(torch.zeros(dim)), slope, detach

    def forward(self, x):
        return self.gate * self.slope * self.map(x.detach() if self.detach else x)


class BatchScaled(PerToken):
    def forward(self, x):
        return self.map(x) / x.abs().amax()


class FixedLength(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        self.map = nn.Linear(tokens, tokens)

    def forward(self, x):
        return self.map(x.mT).mT


class Cosine(PerToken):
    """Element-wise work of several kinds."""

    def __init__(self, dim):
        super().__init__(dim)
        self.a, self.b = nn.Parameter(torch.randn(dim)), nn.Parameter(torch.randn(dim))

    def forward(self, x):
        gains = x.norm(dim=-1, keepdim=True) * self.a
        return F.normalize(self.map(x), dim=-1) * self.a.dot(self.b) + gains + (x @ self.b)[..., None]


class StatedFourier(Fourier):
    def __init__(self, dim, share=1.5):
        super().__init__(dim)
        self.share = share

    def flops(self, tokens):
        return self.share * 2 * tokens * self.map.weight.numel()


class OneWayFilter(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(128, dim) / 10)

    def forward(self, x):
        length = x.shape[1]
        signal, response = (torch.fft.rfft(u, 2 * length, dim=-2) for u in (x, self.filter[:length]))
        return torch.fft.irfft(signal * response, dim=1)[:, :length]


class Marked(PerToken):
    """Its three bare matrices get a gradient of 0, so only decay moves them."""

    def __init__(self, dim):
        super().__init__(dim)
        self.flagged, self.listed, self.plain = (nn.Parameter(torch.ones(2, 2)) for _ in range(3))
        self.flagged._no_weight_decay = True

    def no_weight_decay(self):
        return {"listed"}

    def forward(self, x):
        return self.map(x) + 0 * (self.flagged + self.listed + self.plain).sum()


class WithinBands(FullAttention):
    def attend(self, q, k, v, patch_grid):
        return F.scaled_dot_product_attention(*(u.transpose(2, 3) for u in (q, k, v))).transpose(2, 3)


class WrongPairs(WithinBands):
    def attended_pairs(self, bands, patches, patch_grid):
        return 100 * bands * patches * patches


class Routed(PerToken):
    """Its balancing loss exists only in training."""

    def __init__(self, dim, how):
        super().__init__(dim)
        self.how = how

    def forward(self, x):
        mixed = self.map(x)
        balance = mixed.square().mean() if self.training else None
        self.aux_loss = balance if self.how == "kept" else None
        return mixed, {"state": mixed[:, -1], "balance": balance if self.how == "returned" else None}


class WideByDefault(PerToken):
    def __init__(self, hidden_size=64):
        super().__init__(hidden_size)


class Positioned(PerToken):
    def __init__(self, dim, longest):
        super().__init__(dim)
        self.positions, self.map = nn.Embedding(longest, dim), nn.LazyLinear(dim)

    def forward(self, x):
        return self.map(x + self.positions(torch.arange(x.shape[1])))
