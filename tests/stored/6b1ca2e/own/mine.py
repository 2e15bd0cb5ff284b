from torch import nn


class Gated(nn.Module):
    def __init__(self, dim, kernel=5):
        super().__init__()
        self.mix = nn.Conv1d(dim, dim, kernel, padding="same", groups=dim)
        self.gate, self.out = nn.Linear(dim, dim), nn.Linear(dim, dim)

    def forward(self, x):  # [batch, tokens, dim] -> the same
        return self.out(self.mix(x.mT).mT * self.gate(x).sigmoid())
