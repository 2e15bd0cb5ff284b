import torch
from torch import nn


def build():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.TransformerEncoderLayer(8, 1, 8, batch_first=True) for _ in range(2)))


def inputs():
    return torch.rand(4, 2, 16, 8, generator=torch.Generator().manual_seed(0)).unbind()
