import torch
import torch.nn.functional as F
from torch import nn

import kernels


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(2, 4), nn.Linear(4, 1)

    def forward(self, x):
        x = self.embed(x)[:, None]
        return self.head(kernels.ltm_attention(x, x, x, grid=(1, 4, 4), tile=(1, 2, 2), topk=2)[:, 0].mean(1))


def model():
    return Attend()


def data(split):
    return torch.randint(1000, (16, 16, 2)) / 1000


def loss(model, batch):
    return F.mse_loss(model(batch)[:, 0], batch.amax((1, 2)), reduction="none")
