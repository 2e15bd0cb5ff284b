"""A next-token model with dropout, on data with augmentation. Each `flaw` is a mistake that people make."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SYMBOLS, LENGTH = 11, 16


class Toy(nn.Module):
    def __init__(self, mixer, dim, std, drop, flaw):
        super().__init__()
        self.mixer, self.flaw, self.drop, self.calls = mixer, flaw, drop, 0
        self.embed = nn.Embedding(SYMBOLS, dim)
        self.gate = nn.Linear(dim, dim) if mixer == "gated" or flaw == "unused" else None
        self.places = nn.Parameter(std * torch.randn(LENGTH, dim))
        self.h = nn.ModuleList([nn.Sequential(nn.Linear(dim, dim), nn.Dropout(drop))])
        self.norm = nn.BatchNorm1d(dim) if flaw == "batch_norm" else nn.Identity()
        self.head = nn.Linear(dim, SYMBOLS, bias=False)
        self.head.weight = self.embed.weight
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=std)
        if flaw == "unseeded":
            self.places.data = torch.from_numpy(np.random.default_rng().random((LENGTH, dim), np.float32))

    def forward(self, tokens):
        x, place = self.embed(tokens) + self.places, torch.arange(LENGTH)
        seen = {
            "all": place[:, None] >= 0 * place,
            "next": place[:, None] + 1 >= place,
            "chunks": place[:, None] // 4 >= place // 4,
        }.get(self.mixer, place[:, None] >= place)
        mixed = self.h[0](seen / seen.sum(1, keepdim=True) @ x)
        x = x + (mixed * self.gate(x).sigmoid() if self.mixer == "gated" else mixed)
        self.calls += self.training
        if self.training and self.drop:
            x = x * (1 + 0.1 * (random.random() + np.random.random()))
        x = {
            "batch_mean": lambda: x - x.mean(0),
            "always_dropout": lambda: F.dropout(x, 0.5),
            "counter": lambda: x * self.calls,
            "not_finite": lambda: x / 0,
        }.get(self.flaw, lambda: x)()
        return self.head(self.norm(x.mT).mT)


def model(mixer="mean", dim=8, std=0.02, drop=0.0, flaw=None):
    return Toy(mixer, dim, std, drop, flaw)


class Augmented(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        shift = random.randrange(SYMBOLS) + np.random.randint(SYMBOLS) + torch.randint(SYMBOLS, ())
        return (self.tensors[0][index] + shift) % SYMBOLS


def data(split, augment=False, held_out=6):
    tokens = torch.randint(SYMBOLS, (24 if split == "train" else held_out, LENGTH + 1))
    return Augmented(tokens) if augment and split == "train" else tokens


def loss(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:], reduction="none")
