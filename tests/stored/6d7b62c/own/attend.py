from torch import nn


class Attend(nn.Module):
    def __init__(self, dim, heads=2):
        super().__init__()
        self.inner = nn.MultiheadAttention(dim, heads, batch_first=True)
        self.inner.in_proj_weight._no_weight_decay = True

    def forward(self, x):
        return self.inner(x, x, x, need_weights=False)[0]
