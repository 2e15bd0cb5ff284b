import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ablations.training.optimisers import Recipe

RECIPE = Recipe(10, 0.1, "muon", (0.9, 0.95), weight_decay=0.1, warmup=0.2, clip=1.0)


def test_the_learning_rate_warms_up_then_falls_along_a_cosine():
    assert [RECIPE.lr_at(step) for step in (0, 1, 2, 6, 10)] == pytest.approx([0.05, 0.1, 0.1, 0.05, 0])


def test_muon_steps_like_torchs_muon_on_matrices_and_like_adamw_on_vectors():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 24))
    theirs, initial = copy.deepcopy(ours), copy.deepcopy(ours)
    matrices, vectors = ([getattr(layer, name) for layer in theirs] for name in ("weight", "bias"))
    optimizers = [
        RECIPE.optimizer_for(list(ours.parameters())),
        torch.optim.Muon(matrices, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(vectors, lr=0.1, betas=RECIPE.betas, weight_decay=0),
    ]
    for _ in range(3):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, first in zip(ours, theirs, initial, strict=True):
        assert_close(one.bias, other.bias)
        # torch's iterates in bf16.
        assert (one.weight - other.weight).norm() < 0.03 * (other.weight - first.weight).norm()
