"""A model keeps its own initialisation, which follows the seed and is equal among arms where it can be."""

import random

import numpy as np
import pytest
import timm
import torch
from torch import nn

from ablations.models.initialisation import digests
from ablations.training.named_streams import built_from_seed, names_in_order

DIM = 24


def built(build, seed=0):
    return built_from_seed(build, names_in_order(build), seed)


def unequal(first, second):
    ours, theirs = digests(first), digests(second)
    return {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}


class Model(nn.Module):
    def __init__(self, extra, draw):
        super().__init__()
        torch.manual_seed(1337)  # left over from a script
        if extra:
            self.gate = nn.Linear(DIM, DIM)
            self.register_buffer("features", torch.randn(DIM))
        self.bare = nn.Parameter(torch.randn(DIM, DIM))
        self.first, self.second = nn.Linear(DIM, DIM), nn.Linear(DIM, DIM)
        self.stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, DIM, batch_first=True), 2)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                draw(layer.weight)


@pytest.mark.parametrize(
    ("draw", "std"),
    [
        (lambda weight: nn.init.normal_(weight, std=0.02), 0.02),
        (lambda weight: nn.init.trunc_normal_(weight, a=-1, b=1), 0.54),
        (nn.init.orthogonal_, DIM**-0.5),
        (lambda weight: setattr(weight, "data", 3 * torch.randn_like(weight)), 3),
        (lambda weight: None, (3 * DIM) ** -0.5),
    ],
)
def test_an_added_layer_shifts_no_draw_and_no_draw_changes_its_kind(draw, std):
    plain, gated = (built(lambda extra=extra: Model(extra, draw)) for extra in (False, True))
    assert not unequal(plain, gated)
    assert plain.first.weight.std().item() == pytest.approx(std, rel=0.1)
    assert not torch.equal(plain.first.weight, plain.second.weight)
    assert {"bare[24, 24]", "first.weight[24, 24]"} <= unequal(
        plain, built(lambda: Model(False, draw), seed=1)
    )


def test_timm_s_models_of_two_depths_share_their_common_initialisation():
    def vit(depth):
        return built(
            lambda: timm.models.VisionTransformer(
                8, 4, num_classes=3, embed_dim=DIM, depth=depth, num_heads=2
            )
        )

    assert not unequal(vit(1), deeper := vit(2))
    assert deeper.blocks[1].mlp.fc1.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_the_callers_generators_are_left_as_they_were():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    assert len(digests(built(lambda: nn.Linear(2, 2).bfloat16()))) == 2
    assert states() == before
