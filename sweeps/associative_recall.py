"""Multi-query associative recall (Zoology, arXiv 2312.04927), as a module for `task=own`.

A sequence lists pairs of a key and a value, and then repeats some of them. Only repeated values are scored.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.kernels import ltm_attention

SYMBOLS, PAIRS, ASKED = 64, 48, 16  # 64 keys and 64 values, in 128 tokens
ATTENDED = 32  # tokens, in every arm but dense attention
ANSWERS = slice(2 * PAIRS, None, 2)  # the positions that predict a repeated value


class Recall(nn.Module):
    """One layer with one head. Each token is embedded with the one before it, as by a short convolution."""

    def __init__(self, select: str | None, tile: int, dim: int) -> None:
        super().__init__()
        self.select, self.tile = select, tile
        self.token, self.previous = nn.Embedding(2 * SYMBOLS, dim), nn.Embedding(2 * SYMBOLS, dim)
        self.qkv = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * SYMBOLS))
        for matrix in (one for one in self.parameters() if one.ndim > 1):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:  # [B,L] -> logits [B,L,2*SYMBOLS]
        x = self.token(tokens) + F.pad(self.previous(tokens[:, :-1]), (0, 0, 1, 0))
        q, k, v = self.qkv(x)[:, None].chunk(3, dim=3)
        if self.select is None:
            return self.head(x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])
        topk = ATTENDED // self.tile
        mixed = ltm_attention(q, k, v, causal=True, tile=self.tile, topk=topk, sink=False, select=self.select)
        return self.head(x + mixed[:, 0])


def model(select: str | None = None, tile: int = 2, dim: int = 32) -> Recall:
    return Recall(select, tile, dim)


def data(split: str) -> Tensor:
    count = {"train": 16384, "val": 256, "test": 512}[split]
    keys = SYMBOLS + torch.rand(count, SYMBOLS).argsort()[:, :PAIRS]
    pairs = torch.stack([keys, torch.randint_like(keys, SYMBOLS)], dim=2)
    asked = torch.rand(count, PAIRS, 1).argsort(1)[:, :ASKED]
    return torch.cat([pairs, pairs.take_along_dim(asked, 1)], dim=1).flatten(1)


def loss(model: Recall, batch: Tensor) -> Tensor:
    return F.cross_entropy(model(batch)[:, ANSWERS].mT, batch[:, 1:][:, ANSWERS], reduction="none")


def scores(model: Recall, batch: Tensor) -> dict[str, Tensor]:
    return {"accuracy": model(batch)[:, ANSWERS].argmax(2) == batch[:, 1:][:, ANSWERS]}
