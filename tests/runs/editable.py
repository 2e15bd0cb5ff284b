"""A model for `task=own` that takes its behaviour from files and a variable, none of which a hash names."""

import json
import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SETTINGS = json.loads(Path("settings.json").read_text())


def setting(name, usual):
    return SETTINGS.get(name, usual)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Linear(4, 8), nn.Linear(8, 24), nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8) if setting("batch_norm", False) else nn.Identity()
        self.gate = nn.Parameter(torch.zeros(()))  # shut, so that only a perturbed model shows the attention
        nn.init.normal_(self.head.weight, std=setting("init", 0.3))
        self.embed.bias.requires_grad_(not setting("frozen", False))

    def forward(self, x):  # [B,T,4]
        x = getattr(F, os.environ.get("ACTIVATION", "gelu"))(self.embed(x))
        q, k, v = self.qkv(x).chunk(3, -1)
        dropout = setting("attention_dropout", 0.0) * self.training
        mixed = F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, scale=setting("scale", 2.0), is_causal=setting("causal", False)
        )
        pooled = self.norm((x + 10 * self.gate * mixed).mean(1))
        pooled = pooled * (1 if self.training else setting("scale_in_eval", 1))
        return self.head(F.dropout(pooled, setting("dropout", 0.1), self.training))


def model(name="one"):
    return Net()


def data(split):
    inputs, labels = (torch.from_numpy(np.load(f"{split}_{part}.npy")) for part in ("inputs", "labels"))
    return torch.utils.data.TensorDataset(inputs, labels)


def loss(model, batch):
    return F.cross_entropy(
        model(batch[0]), batch[1], reduction="none", label_smoothing=setting("smoothing", 0)
    )


def scores(model, batch):
    return {"accuracy": (model(batch[0]).topk(setting("top", 1)).indices == batch[1][:, None]).any(1)}


def optimizer(model, lr):
    options = {key: setting(key, usual) for key, usual in {"eps": 1e-8, "weight_decay": 1e-4}.items()}
    kind, trained = getattr(torch.optim, setting("optimizer", "AdamW")), model.parameters()
    return kind(trained, lr * setting("lr_factor", 1), betas=(0.9, setting("beta2", 0.999)), **options)


def schedule(step, steps):
    return setting("last_factor", 0.5) if step == steps - 1 else 1
