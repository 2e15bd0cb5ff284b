import json
from functools import partial
from math import prod
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ablations.kernels import attended_pairs, ltm_attention, tile_boxes, tile_density, tile_numbers
from ablations.kernels.tiling import cached_tiling
from tests.kernels.layouts import SEEDS, allowed_tokens, chunk_of_token, draw_inputs, draw_settings, in_mode

VECTORS = Path(__file__).parents[1] / "vectors" / "ltm"
MODES = ["open", "causal", "teacher_forcing"]
SMALL = {"grid": (4, 3, 3), "tile": (1, 2, 2), "topk": 3, "chunk": 1}


def with_gradient(attention, inputs):
    inputs = inputs.clone().requires_grad_()
    output = attention(*inputs)
    return output, torch.autograd.grad(output.square().sum(), inputs)[0]


def choice(*inputs, **settings):
    chosen = []
    ltm_attention(*inputs, **settings, on_select=chosen.append)
    return chosen[0]


def numbers_of_tokens(settings):
    numbers = tile_numbers(settings["grid"], settings["tile"]).flatten()
    return torch.cat([numbers, numbers + numbers.max() + 1]) if settings["teacher_forcing"] else numbers


def token_mask(indices, numbers):
    return (indices[:, :, numbers, :, None] == numbers).any(3)


@pytest.mark.parametrize("backend", ["reference", "torch"])
@pytest.mark.parametrize("name", ["open", "causal", "teacher_forcing", "few_allowed"])
def test_vectors(name, backend):
    path = VECTORS / f"{name}.safetensors"
    vector, settings = load_file(path), json.loads(safe_open(path, "pt").metadata()["args"])
    inputs = [vector[key].requires_grad_() for key in "qkv"]
    output = ltm_attention(*inputs, **settings, backend=backend)
    results = output, *torch.autograd.grad(output, inputs, vector["dy"])
    for key, result in zip(("y", "dq", "dk", "dv"), results, strict=True):
        assert (result - vector[key]).norm() / vector[key].norm() < 1e-4, key


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", SEEDS)
def test_topk_over_all_tiles_is_dense_attention(seed, mode):
    settings = in_mode(draw_settings(seed), mode) | {"topk": 10**6}
    inputs = draw_inputs(seed, settings["grid"], 1 + settings["teacher_forcing"]).double()
    mask = allowed_tokens(settings["grid"], settings["chunk"], settings["teacher_forcing"])
    assert_close(
        with_gradient(partial(ltm_attention, **settings), inputs),
        with_gradient(partial(F.scaled_dot_product_attention, attn_mask=mask), inputs),
    )
    assert attended_pairs(**settings) == mask.sum()
    assert tile_density(**settings) == 1


@pytest.mark.parametrize("by_chance", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", SEEDS[:10])
def test_the_reported_tiles_are_allowed_and_are_those_attended(seed, mode, by_chance):
    settings = in_mode(draw_settings(seed), mode)
    inputs = draw_inputs(seed, settings["grid"], 1 + settings["teacher_forcing"])
    generator, chosen = torch.Generator().manual_seed(seed) if by_chance else None, []
    output = ltm_attention(*inputs, **settings, generator=generator, on_select=chosen.append)

    numbers = numbers_of_tokens(settings)
    mask = token_mask(chosen[0], numbers)
    allowed = allowed_tokens(settings["grid"], settings["chunk"], settings["teacher_forcing"])
    assert not (mask & ~allowed).any()
    assert_close(output, F.scaled_dot_product_attention(*inputs, mask))

    members = F.one_hot(numbers).float()  # [L,T]
    on_offer = (members.T @ allowed.float() @ members > 0).sum(1)
    kept = (chosen[0] >= 0).sum(3)
    assert (kept == on_offer.clamp(max=settings["topk"])).all()
    assert tile_density(**settings) == pytest.approx(float(kept[0, 0].sum() / on_offer.sum()))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_later_chunk_never_changes_an_earlier_output(seed):
    settings = draw_settings(seed)
    inputs, chunks = draw_inputs(seed, settings["grid"]), chunk_of_token(settings["grid"], settings["chunk"])
    output = ltm_attention(*inputs, **settings)
    for first_changed in range(1, chunks.max() + 1):
        later = chunks >= first_changed
        changed = ltm_attention(*torch.where(later[:, None], 5 - 9 * inputs, inputs), **settings)
        assert torch.equal(changed[:, :, ~later], output[:, :, ~later])
        assert not torch.equal(changed, output)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_noisy_query_never_sees_its_own_clean_chunk(seed):
    settings = draw_settings(seed) | {"teacher_forcing": True}
    inputs = draw_inputs(seed, settings["grid"], copies=2)
    chunks = chunk_of_token(settings["grid"], settings["chunk"])
    output = ltm_attention(*inputs, **settings)
    for number in chunks.unique():
        own, none = chunks == number, torch.zeros_like(chunks, dtype=torch.bool)
        clean, noisy = torch.cat([own, none]), torch.cat([none, own])
        changed = ltm_attention(*torch.where(clean[:, None], 5 - 9 * inputs, inputs), **settings)
        assert torch.equal(changed[:, :, noisy], output[:, :, noisy])
        assert not torch.equal(changed[:, :, clean], output[:, :, clean])


@pytest.mark.parametrize("seed", SEEDS[:8])
def test_tile_numbers_and_boxes_agree(seed):
    settings = draw_settings(seed)
    numbers, boxes = (function(settings["grid"], settings["tile"]) for function in (tile_numbers, tile_boxes))
    assert sum(prod(map(len, box)) for box in boxes) == numbers.numel()
    for number, box in enumerate(boxes):
        assert (numbers[tuple(slice(span.start, span.stop) for span in box)] == number).all()


@pytest.mark.parametrize("count", [0, 1, 4, 7])
def test_global_keys_share_the_softmax_and_leave_the_choice_alone(count):
    settings = in_mode(SMALL, "open")
    inputs = draw_inputs(1, (36 + count,)).double()
    indices = choice(*inputs[..., count:, :], **settings)
    mask = F.pad(token_mask(indices, numbers_of_tokens(settings)), (count, 0), value=True)

    def sparse(q, k, v):
        global_kv = k[:, :, :count], v[:, :, :count]
        return ltm_attention(*(x[:, :, count:] for x in (q, k, v)), **settings, global_kv=global_kv)

    dense = with_gradient(lambda q, k, v: F.scaled_dot_product_attention(q[:, :, count:], k, v, mask), inputs)
    assert_close(with_gradient(sparse, inputs), dense)


@pytest.mark.parametrize("autocast", [False, True])
def test_scores_that_would_tie_in_bf16_are_ranked_in_fp32(autocast):
    q, k = torch.ones(2, 1, 1, 64, 1, dtype=torch.bfloat16)
    order = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    k[0, 0, 1::2, 0] = order * 2.0**-14  # the means are 0.5 + order * 2^-15
    with torch.autocast("cpu", enabled=autocast):
        indices = choice(q, k, k, grid=(32, 1, 2), tile=(1, 1, 2), topk=5)
    assert (indices == order.argsort(descending=True)[:5]).all()


def test_the_random_control_is_even_and_follows_its_generator_alone():
    inputs = torch.randn(3, 50, 2, 36, 8, generator=torch.Generator().manual_seed(0))
    settings, state = in_mode(SMALL, "open"), torch.get_rng_state()
    generator = torch.Generator().manual_seed(0)
    first, second = (choice(*inputs, **settings, generator=generator) for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(first, choice(*-inputs, **settings, generator=generator.manual_seed(0)))
    assert torch.equal(state, torch.get_rng_state())
    assert_close(first.flatten().bincount().float(), torch.full((16,), 300.0), atol=60, rtol=0)
    pairs = token_mask(first, numbers_of_tokens(settings)).sum() / 100
    assert attended_pairs(**settings) == pytest.approx(float(pairs), rel=0.02)


def test_checkpointing_gives_the_same_gradients():
    inputs = draw_inputs(0, SMALL["grid"])

    def by_chance(*inputs):
        return ltm_attention(*inputs, **SMALL, generator=torch.Generator().manual_seed(0))

    for attention in partial(ltm_attention, **SMALL), by_chance:
        checkpointed = with_gradient(partial(checkpoint, attention, use_reentrant=False), inputs)
        assert all(map(torch.equal, checkpointed, with_gradient(attention, inputs)))


def test_a_generator_that_checkpointing_cannot_rewind_is_refused():
    attention = partial(ltm_attention, **SMALL, generator=torch.Generator().manual_seed(0))
    with pytest.raises(ValueError, match="drew other random tiles"):
        with_gradient(partial(checkpoint, attention, use_reentrant=False), draw_inputs(0, SMALL["grid"]))


def test_autocast_takes_mixed_types_and_gives_bf16():
    inputs = draw_inputs(0, SMALL["grid"])
    with torch.autocast("cpu"):
        output, gradient = with_gradient(lambda q, k, v: ltm_attention(q, k, v.bfloat16(), **SMALL), inputs)
    assert output.dtype == torch.bfloat16
    expected = with_gradient(partial(ltm_attention, **SMALL), inputs)
    assert_close((output.float(), gradient), expected, atol=0.1, rtol=0.03)


def test_training_works_after_a_first_call_under_inference_mode():
    inputs, attention = draw_inputs(0, SMALL["grid"]), partial(ltm_attention, **SMALL)
    cached_tiling.cache_clear()
    with torch.inference_mode():
        evaluated = attention(*inputs)
    output, gradient = with_gradient(attention, inputs)
    assert torch.equal(output, evaluated)
    assert gradient.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (3, 3, 3)}, r"36 tokens but grid=\[3, 3, 3\] has 27"),
        ({"grid": (5, 3, 3)}, "has 45"),
        ({"grid": (6, 6)}, "three positive integers"),
        ({"teacher_forcing": True}, "teacher forcing .* has 72"),
        ({"topk": 0}, "ltm.topk=0"),
        ({"tile": (2, 2, 2)}, "would see the future"),
        ({"global_kv": torch.zeros(2, 1, 2, 5, 4)}, r"Pass \[1, 2, G, 8\]"),
    ],
)
def test_bad_settings_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        ltm_attention(*draw_inputs(0, SMALL["grid"]), **SMALL | change)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(5))
def test_selecting_in_spans_changes_no_choice(monkeypatch, seed, mode):
    settings = in_mode(draw_settings(seed), mode)
    inputs = draw_inputs(seed, settings["grid"], 1 + settings["teacher_forcing"])
    at_once = choice(*inputs, **settings)
    monkeypatch.setattr("ablations.kernels.selectors.CPU_SCORES", 40)
    assert torch.equal(choice(*inputs, **settings), at_once)
