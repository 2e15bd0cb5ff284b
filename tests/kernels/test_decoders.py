"""`use_ltm` without a grid, on language models that know nothing of it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache

from ablations.kernels import ltm_attention, use_ltm
from tests.kernels.decoders import FAMILIES, decoder
from tests.kernels.test_switch import SDPA, draw

switch = partial(use_ltm, tile=4, topk=3)
same = partial(assert_close, atol=1e-4, rtol=1e-4)
TOKENS = torch.randint(32, (2, 27), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=FAMILIES)
def model(request):
    return decoder(request.param)


def padded(*paddings):
    """Inputs that mask so many tokens at the start and the end of each sequence, and the real ones."""
    positions = torch.arange(27)
    real = torch.stack([(positions >= left) & (positions < 27 - right) for left, right in paddings])
    return {
        "input_ids": TOKENS,
        "attention_mask": real.long(),
        "position_ids": (real.cumsum(1) - 1).relu(),
    }, real


def loss_and_gradients(model, context, **inputs):
    with context:
        loss = model(**{"input_ids": TOKENS} | inputs, labels=TOKENS, use_cache=False).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def test_every_tile_gives_the_dense_loss_and_gradients_and_fewer_do_not(model):
    dense = loss_and_gradients(model, torch.enable_grad())
    same(loss_and_gradients(model, block := switch(topk=7)), dense)
    assert (block.rerouted, block.left) == (2, 0)
    assert abs(loss_and_gradients(model, switch())[0] - dense[0]) > 1e-3


def test_a_prefix_gives_the_same_rows(model):
    with switch():
        same(model(TOKENS[:, :18]).logits, model(TOKENS).logits[:, :18])


@pytest.mark.parametrize("paddings", [[(0, 0), (5, 0)], [(0, 3), (0, 6)], [(2, 1), (7, 0)]])
def test_padding_changes_no_real_token_and_no_gradient(model, paddings):
    inputs, real = padded(*paddings)
    with switch() as block:
        together = model(**inputs).logits[real]
        alone = torch.cat([model(row[own][None]).logits[0] for row, own in zip(TOKENS, real, strict=True)])
    found, expected = (
        (x, torch.autograd.grad(x.sin().mean(), list(model.parameters()))) for x in (together, alone)
    )
    same(found, expected)
    assert not block.left


@pytest.mark.parametrize(("left", "static"), [(0, False), (5, False), (0, True), (5, True)])
@torch.no_grad()
def test_decoding_gives_what_one_pass_gives(model, left, static):
    (inputs, real), logits = padded((0, 0), (left, 0)), []
    cache = StaticCache(model.config, max_cache_len=32) if static else DynamicCache()
    with switch() as block:
        for start, end in (0, 13), (13, 19), *((position, position + 1) for position in range(19, 27)):
            step = {name: x[:, 0 if "mask" in name else start : end] for name, x in inputs.items()}
            logits.append(model(**step, past_key_values=cache).logits)
        same(torch.cat(logits, dim=1)[real], model(**inputs).logits[real])
    assert not block.left


def test_checkpointing_takes_the_same_route():
    model, inputs = decoder("llama").train(), padded((0, 0), (5, 0))[0]
    expected = loss_and_gradients(model, switch(topk=[3, 4]), **inputs)
    model.gradient_checkpointing_enable()
    same(loss_and_gradients(model, switch(topk=[3, 4]), **inputs), expected)


def test_an_additive_mask_and_grouped_keys_give_the_operators_result():
    q, k = draw((2, 4, 19, 8), (2, 2, 19, 8))
    with switch(sink=False, select="minmax"):
        found = SDPA(q, k, k, torch.full((19, 19), -torch.inf).triu(1), scale=2.0, enable_gqa=True)
    same(found, ltm_attention(q, k, k, causal=True, tile=4, topk=3, sink=False, select="minmax", scale=2.0))


def test_a_mask_that_means_something_else_stays_dense_and_is_counted():
    (q,), positions = draw((1, 2, 19, 8)), torch.arange(19)
    ages, documents = positions[:, None] - positions, positions // 10
    masks = [
        (ages >= 0) & (ages < 9),
        (ages >= 0) & (documents[:, None] == documents),
        (ages >= 0) | (positions < 5),
        ages > 0,
        torch.stack([ages >= 0, ages <= 0]),
        (positions < 15)[None],
        torch.where(ages >= 0, -0.1 * ages.double(), -torch.inf),
        None,
    ]

    def others():
        return [*(SDPA(q, q, q, mask) for mask in masks), SDPA(q[:, :, :3], q, q, (positions < 15)[None])]

    with switch() as block:
        SDPA(q, q, q, is_causal=True)
        found = others()
    assert_close(found, others(), rtol=0, atol=0)
    assert (block.rerouted, block.left) == (1, 9)


def test_one_query_is_decoding_only_in_a_causal_module():
    class Attend(nn.Module):
        def forward(self, q, k, **options):
            return F.scaled_dot_product_attention(q, k, k, **options)

    (x,), layer, pooling, cross = draw((1, 2, 19, 8)), Attend(), Attend(), Attend()
    cross.is_causal = False  # as in transformers
    with switch() as block:
        crossed = cross(x[:, :, -1:], x)
        whole, decoded, pooled = layer(x, x, is_causal=True), layer(x[:, :, -1:], x), pooling(x[:, :, -1:], x)
    assert_close((decoded, pooled, crossed), (whole[:, :, -1:], *[SDPA(x[:, :, -1:], x, x)] * 2))
    assert (block.rerouted, block.left) == (2, 2)


def test_rerouting_nothing_is_an_error_that_says_why():
    with pytest.raises(ValueError, match=r"2 with .*\(dropout\)"), switch():
        decoder("gpt2").train()(TOKENS)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"topk": None, "keep": 0.5}, "takes no keep"),
        ({"prefix": 1}, "takes no prefix"),
        ({"tile": (1, 4, 4)}, "give a grid"),
    ],
)
def test_settings_for_a_grid_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        switch(**options)
