"""`use_ltm` on models that know nothing of it."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ablations.kernels import ltm_attention, tile_numbers, use_ltm
from tests.kernels.cases import check_a_model_on_triton

GRID, TILE, TILES = (1, 5, 6), (1, 2, 4), 6  # with partial tiles
switch = partial(use_ltm, grid=GRID, tile=TILE, prefix=1)
SDPA = F.scaled_dot_product_attention


def vit(name="vit_tiny_patch16_224", **options):
    torch.manual_seed(0)
    sizes = {"img_size": (10, 12), "patch_size": 2, "embed_dim": 16, "num_heads": 2, "depth": 3}
    model = timm.create_model(name, **sizes | options).double()
    for parameter in model.parameters():  # as initialised, attention is even and has little effect
        nn.init.normal_(parameter, std=0.4)
    return model, torch.randn(2, 3, *model.patch_embed.img_size, dtype=torch.float64)


def output_and_gradients(model, images, context=None, forward=None):
    """The backward pass comes after the block, as it does with autocast."""
    model.zero_grad()
    with context or nullcontext():
        output = (forward or model.forward_features)(images)
    output.sin().sum().backward()
    return output, [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def mask_of(chosen, prefix):
    numbers = tile_numbers(GRID, TILE).flatten()
    listed = F.one_hot(chosen, TILES).any(3)[:, :, numbers][..., numbers]
    return F.pad(listed, (prefix, 0, prefix, 0), value=True)


def draw(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


MODELS = [("vit_tiny_patch16_224", 1), ("vit_small_patch14_reg4_dinov2", 5)]


@pytest.mark.parametrize(("name", "prefix"), MODELS)
def test_with_every_tile_a_vit_gives_its_dense_output_and_gradients(name, prefix):
    model, images = vit(name)
    block = switch(keep=1.0, prefix=prefix)
    assert_close(output_and_gradients(model, images, block), output_and_gradients(model, images))
    assert (block.rerouted, block.left) == (3, 0)


@pytest.mark.parametrize(("name", "prefix"), MODELS)
def test_with_fewer_it_matches_dense_attention_under_a_mask(name, prefix):
    (model, images), chosen = vit(name), []
    found = output_and_gradients(
        model, images, switch(topk=[1, 4, 2], prefix=prefix, on_select=chosen.append)
    )
    assert [tiles.shape[3] for tiles in chosen] == [1, 4, 2]
    assert not torch.allclose(found[0], model.forward_features(images), atol=1e-3)

    def masked(q, k, v, **options):
        return SDPA(q, k, v, attn_mask=mask_of(chosen.pop(0), prefix))

    reference = mock.patch.object(F, "scaled_dot_product_attention", masked)
    assert_close(found, output_and_gradients(model, images, reference))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 31, 8)] * 3, {"scale": 1.0}),
        ([(2, 4, 31, 8), (2, 2, 31, 8), (2, 2, 31, 8)], {"enable_gqa": True}),
        ([(2, 4, 31, 8), (2, 1, 31, 8), (2, 1, 31, 8)], {}),
        ([(1, 4, 31, 8), (2, 4, 31, 8), (2, 4, 31, 8)], {}),
        ([(2, 4, 31, 8), (2, 4, 31, 8), (2, 4, 31, 12)], {"scale": 0.2}),
        ([(2, 4, 31, 8), (2, 4, 31, 8), (2, 4, 31, 4)], {}),
        ([(2, 1, 31, 8), (2, 4, 31, 8), (2, 4, 31, 8)], {}),
        ([(31, 8), (2, 1, 31, 8), (1, 4, 31, 8)], {}),
        ([(2, 4, 31, 8), (2, 1, 31, 8), (2, 2, 31, 8)], {"enable_gqa": True}),
        ([(31, 8)] * 3, {}),
        ([(3, 31, 8)] * 3, {}),
        ([(2, 3, 2, 31, 8)] * 3, {}),
    ],
)
def test_the_calls_scale_heads_and_axes_are_honoured(shapes, options):
    q, k, v = draw(*shapes)
    with switch(keep=1):
        found = F.scaled_dot_product_attention(q, key=k, value=v, **options)
    with use_ltm(tile=8, topk=4):
        causal = SDPA(q, k, v, is_causal=True, **options)
    assert_close((found, causal), (SDPA(q, k, v, **options), SDPA(q, k, v, is_causal=True, **options)))


def test_it_is_ltm_attention_with_the_same_options():
    q, k, v = draw(*[(1, 2, 32, 8)] * 3)
    options = {"grid": (4, 2, 4), "tile": (1, 2, 2), "select": "minmax", "chunk": 2, "backend": "reference"}
    with use_ltm(keep=0.25, **options):
        found = SDPA(q, k, v)
    assert torch.equal(found, ltm_attention(q, k, v, topk=2, **options))


def test_other_calls_stay_dense_and_are_counted():
    q, short = draw((1, 2, 31, 8), (1, 2, 7, 8))
    mask = torch.rand(31, 31) > 0.3

    def others():
        torch.manual_seed(0)
        calls = [(q, short, short), (short, q, q), (q, q, q, mask), (q, q, q, None, 0.5)]
        return [*(SDPA(*call) for call in calls), SDPA(q, q, q, is_causal=True)]

    with switch(topk=1) as block:
        SDPA(q, q, q)
        found = others()
    assert_close(found, others(), rtol=0, atol=0)
    assert (block.rerouted, block.left) == (1, 5)


def test_torchs_own_transformer_is_rerouted():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    tokens = torch.randn(2, 31, 16)
    with torch.no_grad():
        with switch(keep=1.0):
            whole = layer(tokens)
        with switch(topk=1):
            sparse = layer(tokens)
        assert_close(whole, layer(tokens))
    assert not torch.allclose(sparse, whole, atol=1e-3)


def test_rerouting_nothing_is_an_error_that_shows_the_calls():
    model, images = vit()
    with pytest.raises(ValueError, match=r"make 30 tokens.* 3 with queries \[2, 2, 31, 8\]"):
        output_and_gradients(model, images, switch(topk=1, prefix=0))
    with pytest.raises(ValueError, match="never called"), switch(topk=1):
        images.sum()


def test_a_list_starts_again_with_each_pass_and_must_fit_the_model():
    model, images = vit()
    with switch(keep=[0.2, 1.0, 0.5]):
        assert torch.equal(model(images), model(images))
    for topk in [1], [1, 2], [1, 2, 3, 4]:
        with pytest.raises(ValueError, match=f"has length {len(topk)}"), switch(topk=topk):
            model(images)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "either topk or keep"),
        ({"topk": 2, "keep": 0.5}, "either topk or keep"),
        ({"keep": 25}, "not a fraction"),
        ({"topk": 0.5}, "not a positive integer"),
        ({"topk": []}, "empty"),
        ({"topk": 1, "prefix": -1}, "no number of tokens"),
        ({"topk": 1, "grid": (5, 6)}, "three positive integers"),
        ({"topk": 1, "select": "best"}, "not a selector"),
    ],
)
def test_bad_settings_are_refused_before_the_model_runs(options, words):
    with pytest.raises(ValueError, match=words):
        switch(**options)


def test_an_exception_passes_and_leaves_nothing_behind():
    model, images = vit()
    dense = model(images)
    with pytest.raises(KeyError), switch(topk=1):
        raise KeyError
    assert torch.equal(model(images), dense)


def test_it_nests_with_autocast_either_way():
    q, k, v = (x.float().requires_grad_() for x in draw(*[(1, 2, 31, 8)] * 3))
    with torch.autocast("cpu"), switch(keep=1.0):
        inside = SDPA(q, k, v)
    with switch(keep=1.0), torch.autocast("cpu"):
        outside = SDPA(q, k, v)
    assert inside.dtype == torch.bfloat16 and torch.equal(inside, outside)
    found, expected = ((x.float(), *torch.autograd.grad(x.sum(), (q, k, v))) for x in (inside, SDPA(q, k, v)))
    assert_close(found, expected, atol=0.03, rtol=0.03)


def checkpointed(model, reentrant, images):
    """Two layers in one checkpoint, of which the second has its own, and then a third."""
    again = partial(checkpoint, use_reentrant=reentrant)
    tokens = model._pos_embed(model.patch_embed(images))
    tokens = again(lambda x: again(model.blocks[1], model.blocks[0](x)), tokens)
    return model.norm(again(model.blocks[2], tokens))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_takes_the_same_route_wherever_the_backward_pass_is(reentrant):
    (model, images), chosen = vit(), []
    block = switch(topk=[1, 4, 2], on_select=chosen.append)
    expected = output_and_gradients(model, images, block)
    forward = partial(checkpointed, model, reentrant)
    assert_close(output_and_gradients(model, images, block, forward), expected)
    with block:
        assert_close(output_and_gradients(model, images, None, forward), expected)
    assert (block.rerouted, len(chosen)) == (3, 9)

    def around_the_block(images):
        with block:
            return model.forward_features(images)

    forward = partial(checkpoint, around_the_block, use_reentrant=reentrant)
    assert_close(output_and_gradients(model, images.requires_grad_(), None, forward), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_that_fails_leaves_nothing_behind(reentrant):
    (q,) = draw((1, 2, 31, 8))
    dense, once = SDPA(q, q, q), {1}
    with switch(topk=1):
        output = checkpoint(lambda x: SDPA(x * once.pop(), x, x), q.requires_grad_(), use_reentrant=reentrant)
    with pytest.raises(KeyError):
        output.sum().backward()
    assert torch.equal(SDPA(q, q, q), dense)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_model_trains_through_the_triton_kernels_on_a_gpu():
    check_a_model_on_triton("cuda", torch.float16, 2e-2)
