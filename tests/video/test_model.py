from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ablations.models.initialisation import initialise
from ablations.models.video.flow import flow_losses, roll_out, shifted
from ablations.models.video.memories import (
    MASKED_TOKENS,
    DenseMemory,
    LoneTileMemory,
    RandomMemory,
    SlidingWindow,
    TileMemory,
    no_memory,
)
from ablations.models.video.transformer import Architecture, Camera, VideoTransformer

MEMORIES = ("window", "ltm", "ltm_only", "random", "dense")
CONTROLS, PATCH = 3, 2


def build(memory, *, chunk=1, window=2, tile=(1, 2, 2), topk=3, depth=2, backend="auto"):
    """With random weights throughout, since a model that has just been initialised puts out zeros."""
    tiles = {"tile": tile, "topk": topk, "backend": backend}
    factory = {
        "window": no_memory,
        "ltm": partial(TileMemory, **tiles),
        "ltm_only": partial(LoneTileMemory, **tiles),
        "random": partial(RandomMemory, **tiles),
        "dense": DenseMemory,
    }[memory]
    sizes = {"dim": 16, "depth": depth, "num_heads": 2, "patch_size": PATCH, "mlp_ratio": 2}
    model = VideoTransformer(Architecture(**sizes, chunk=chunk, window=window), factory, CONTROLS)
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    return model


def inputs(frames, rows=4, columns=4, batch=2):
    clean, noisy = torch.randn(2, batch, frames, 3, rows * PATCH, columns * PATCH)
    camera = Camera(torch.randn(batch, frames, CONTROLS), torch.randint(-9, 9, (batch, frames, 2)))
    return clean, noisy, torch.rand(batch, frames), camera


def random_case(memory, seed):
    """Partial and deep tiles, windows that are no whole chunks, and short last chunks."""
    draw = np.random.default_rng(seed).integers
    depth = int(draw(1, 3))
    chunk, tile = depth * int(draw(1, 3)), (depth, *draw(1, 4, 2).tolist())
    model = build(memory, chunk=chunk, window=int(draw(4)), tile=tile, topk=int(draw(1, 6)))
    return model, chunk, inputs(2 * chunk + int(draw(1, 2 * chunk + 1)), *draw(1, 6, 2).tolist())


def predict(model, *arguments):
    torch.manual_seed(1)  # for the tiles of `random`
    return model(*arguments)


@torch.no_grad()
def uncached_rollout(model, given, noise, camera, steps):
    """Every denoising step runs the training pass over all frames so far."""
    frames, chunk = given, model.architecture.chunk
    for x in noise.split(chunk, dim=1):
        for level, lower in pairwise(shifted(torch.linspace(1, 0, steps + 1))):
            both = torch.cat([frames, x], dim=1)
            view = camera.during(slice(both.shape[1]))
            clean = predict(model, both, both, level.expand(both.shape[:2]), view)[:, frames.shape[1] :]
            x = x + (lower - level) * (x - clean.clamp(-1, 1)) / level
        frames = torch.cat([frames, x], dim=1)
    return frames


def fixed_draws(size, generator, device):
    """A number for each key tile. The training pass, which has no generator, holds two copies of each."""
    tiles = size[-1] if generator else size[-1] // 2
    return (torch.arange(size[-1]) % tiles * 0.618 % 1).expand(size).clone()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("memory", MEMORIES)
def test_a_cached_rollout_equals_an_uncached_one(monkeypatch, memory, seed):
    model, chunk, (clean, noise, _, camera) = random_case(memory, seed)
    arguments = clean[:, :chunk], noise[:, chunk:], camera, 2
    monkeypatch.setattr(torch, "rand", fixed_draws)  # for the tiles of `random`
    cached = roll_out(model, *arguments).frames
    torch.testing.assert_close(cached, uncached_rollout(model, *arguments), atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("memory", MEMORIES)
def test_a_later_chunk_never_changes_an_earlier_output(memory, seed):
    model, chunk, (clean, noisy, levels, camera) = random_case(memory, seed)
    before, cut = predict(model, clean, noisy, levels, camera), 2 * chunk
    for part in (clean, noisy, levels, *camera):
        part[:, cut:] += 3
    after = predict(model, clean, noisy, levels, camera)
    assert torch.equal(after[:, :cut], before[:, :cut])
    assert not torch.allclose(after[:, cut:], before[:, cut:])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("memory", MEMORIES)
def test_a_noisy_chunk_sees_neither_its_clean_frames_nor_other_noisy_ones(memory, seed):
    model, chunk, (clean, noisy, levels, camera) = random_case(memory, seed)
    before, current = predict(model, clean, noisy, levels, camera), slice(chunk, 2 * chunk)
    clean[:, current] += 3
    noisy[:, :chunk] += 3
    assert torch.equal(predict(model, clean, noisy, levels, camera)[:, current], before[:, current])


@pytest.mark.parametrize(("chunk", "window", "depth"), [(1, 2, 2), (2, 1, 3), (2, 3, 2), (3, 0, 2)])
def test_windows_carry_nothing_beyond_their_reach(chunk, window, depth):
    model = build("window", chunk=chunk, window=window, depth=depth)
    clean, noisy, levels, camera = inputs(12, 1, 1)
    model(clean.requires_grad_(), noisy.requires_grad_(), levels, camera)[:, -1].sum().backward()
    earliest = (clean.grad.abs() + noisy.grad.abs()).sum((0, 2, 3, 4)).nonzero().min()
    assert 11 - earliest == model.architecture.reach


@pytest.mark.parametrize("window", [0, 3, None])
@pytest.mark.parametrize("chunks_in_call", [1, 2, 4])
def test_dense_attention_is_attention_under_the_mask_of_teacher_forcing(monkeypatch, window, chunks_in_call):
    monkeypatch.setitem(MASKED_TOKENS, "cpu", 12 * chunks_in_call)
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 2 * 7 * 6, 8)
    frame, noisy = torch.arange(7).repeat_interleave(6).repeat(2), torch.arange(84) >= 42
    start = frame // 2 * 2
    current = (start == start[:, None]) & (noisy == noisy[:, None])
    past = ~noisy & (frame < start[:, None]) & (frame >= start[:, None] - (7 if window is None else window))
    memory = DenseMemory() if window is None else SlidingWindow(window)
    expected = F.scaled_dot_product_attention(q, k, v, current | past)
    torch.testing.assert_close(memory(q, k, v, (7, 2, 3), 2), expected)


@pytest.mark.parametrize("memory", ["ltm", "random"])
def test_with_every_tile_a_memory_is_the_dense_one(memory):
    sparse, dense = build(memory, chunk=2, tile=(2, 3, 2), topk=99), build("dense", chunk=2)
    arguments = inputs(5, 4, 3)
    torch.testing.assert_close(sparse(*arguments), dense(*arguments))


def test_ltm_only_has_no_window():
    arguments = inputs(4)
    narrow, wide = (build("ltm_only", window=window)(*arguments) for window in (0, 3))
    assert torch.equal(narrow, wide) and not torch.allclose(narrow, build("ltm", window=0)(*arguments))


def test_random_tiles_are_spread_evenly_and_differ_between_layers():
    clean, noise, _, camera = inputs(4, batch=64)
    (chosen,) = roll_out(build("random"), clean[:, :3], noise[:, 3:], camera, 1).chosen
    counts = chosen.flatten().bincount(minlength=16)
    assert counts.min() > 0.75 * counts.float().mean() and not torch.equal(chosen[:, 0], chosen[:, 1])


def test_memories_share_their_weights_by_name():
    starts = {memory: initialise(build(memory), 0) for memory in MEMORIES}
    assert starts["ltm"] == starts["ltm_only"] == starts["random"] == starts["dense"]
    assert starts["window"] == {name: value for name, value in starts["ltm"].items() if ".gate." not in name}


@pytest.mark.parametrize("memory", MEMORIES)
def test_every_weight_gets_a_gradient_which_checkpointing_keeps(memory):
    model, arguments, gradients = build(memory), inputs(4), []
    for model.activation_checkpointing in (False, True):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(flow_losses(model, *arguments).sum(), list(model.parameters())))
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("memory", MEMORIES)
def test_bf16_trains_and_rolls_out(memory):
    model, (clean, noise, levels, camera) = build(memory), inputs(3)
    with torch.autocast("cpu", torch.bfloat16):
        losses = flow_losses(model, clean, noise, levels, camera)
        frames = roll_out(model, clean[:, :1], noise[:, 1:], camera, 2).frames
    losses.sum().backward()
    assert losses.dtype == frames.dtype == torch.float32 and frames.isfinite().all()
    torch.testing.assert_close(losses, flow_losses(model, clean, noise, levels, camera), rtol=0.05, atol=0)


@pytest.mark.parametrize("memory", MEMORIES)
def test_the_flop_formula_matches_pytorchs_counter(memory):
    # The kernel also multiplies the fillers of a short list, which the formula leaves out. None is short.
    model, arguments = build(memory, chunk=2, window=3, topk=4, backend="torch"), inputs(5, 4, 6, batch=1)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*arguments)
    assert model.flops(5, 4 * PATCH, 6 * PATCH) == counter.get_total_flops()


def test_given_frames_must_be_whole_chunks():
    clean, noise, _, camera = inputs(4)
    with pytest.raises(ValueError, match="not whole chunks"):
        roll_out(build("window", chunk=2), clean[:, :1], noise[:, 1:], camera, 1)
