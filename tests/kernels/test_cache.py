from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ablations.kernels import LtmCache, ltm_attention
from tests.kernels.layouts import SEEDS, draw_inputs, draw_settings


def small_cache():
    return LtmCache(frame=(3, 3), tile=(1, 2, 2), topk=3, chunk=2)


def stream(inputs, *, grid, on_select=None, **settings):
    cache, outputs = LtmCache(frame=grid[1:], **settings), []
    for q, k, v in inputs.split(settings["chunk"] * grid[1] * grid[2], dim=3):
        cache.read(q + 1, 9 * k, -v)  # an earlier denoising step, which must leave no trace
        outputs.append(cache.read(q, k, v, on_select=on_select))
        cache.commit(k, v)
    assert cache.frames == grid[0]
    return torch.cat(outputs, dim=2)


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_streaming_matches_the_causal_vector(backend):
    vector = load_file(Path(__file__).parents[1] / "vectors" / "ltm" / "causal.safetensors")
    inputs = torch.stack([vector[key] for key in "qkv"])
    output = stream(inputs, grid=(4, 5, 3), tile=(1, 2, 2), topk=5, chunk=2, backend=backend)
    assert (output - vector["y"]).norm() / vector["y"].norm() < 1e-4


@pytest.mark.parametrize("seed", SEEDS)
def test_streaming_equals_the_causal_call(seed):
    settings, streamed, whole = draw_settings(seed), [], []
    inputs = draw_inputs(seed, settings["grid"])
    assert_close(
        stream(inputs, **settings, on_select=streamed.append),
        ltm_attention(*inputs, **settings, on_select=whole.append),
    )
    assert torch.equal(streamed[-1], whole[0][:, :, -streamed[-1].shape[2] :])


def test_a_commit_stores_what_it_is_given_and_not_what_was_last_read():
    first, second = draw_inputs(0, (4, 3, 3)).chunk(2, dim=3)
    disturbed, plain = small_cache(), small_cache()
    disturbed.read(*second)
    for cache in disturbed, plain:
        cache.commit(*first[1:])
    assert torch.equal(disturbed.read(*second), plain.read(*second))


class CountNewElements(TorchDispatchMode):
    """Add up the sizes of all tensors that operators allocate."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and operator._schema.returns[0].alias_info is None:
            self.total += result.numel()
        return result


def test_neither_reading_nor_committing_copies_the_past_each_time():
    cache = LtmCache(frame=(4, 4), tile=(1, 4, 4), topk=2, chunk=1)
    q, k, v = torch.randn(3, 2, 2, 16, 32, generator=torch.Generator().manual_seed(0))
    allocated = []
    for _ in range(100):
        with CountNewElements() as count:
            cache.read(q, k, v)
            cache.commit(k, v)
        allocated.append(count.total)
    costly = [step for step, total in enumerate(allocated) if total > 1.1 * allocated[3]]
    assert costly == [0, 1, 2, 4, 8, 16, 32, 64]  # only when the room doubles


def test_the_random_control_reaches_the_whole_past_and_no_spare_room():
    cache, inputs, chosen = small_cache(), draw_inputs(2, (2, 3, 3)), []
    for _ in range(2):
        cache.commit(*inputs[1:])
    cache.read(*inputs, generator=torch.Generator().manual_seed(0), on_select=chosen.append)
    assert chosen[0].unique().tolist() == list(range(24))


def test_a_cache_filled_under_inference_mode_works_outside_it():
    inputs, cache = draw_inputs(0, (2, 3, 3)), small_cache()
    with torch.inference_mode():
        cache.commit(*inputs[1:])
        expected = cache.read(*inputs)
    assert torch.equal(cache.read(*inputs), expected)


def test_streaming_equals_the_causal_call_under_autocast():
    settings = draw_settings(0)
    inputs = draw_inputs(0, settings["grid"])
    with torch.autocast("cpu"):
        assert_close(stream(inputs, **settings), ltm_attention(*inputs, **settings))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (draw_inputs(0, (3, 3, 3)), "one chunk at a time"),
        (draw_inputs(0, (1, 2, 5)), "one chunk at a time"),
        (draw_inputs(1, (2, 3, 3)), "new LtmCache"),
        (draw_inputs(0, (2, 3, 3)).double(), "new LtmCache"),
        (draw_inputs(0, (2, 3, 3)).requires_grad_(), "No gradient"),
    ],
)
def test_a_bad_chunk_is_refused_and_the_past_is_kept(inputs, message):
    cache, valid = small_cache(), draw_inputs(0, (2, 3, 3))
    cache.commit(*valid[1:])
    expected = cache.read(*valid)
    with pytest.raises(ValueError, match=message):
        cache.read(*inputs)
    assert torch.equal(cache.read(*valid), expected)


def test_nothing_may_follow_a_short_chunk():
    cache, inputs = small_cache(), draw_inputs(0, (1, 3, 3))
    cache.commit(*inputs[1:])
    with pytest.raises(ValueError, match="ends the sequence"):
        cache.commit(*inputs[1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"frame": (1, 3, 3)}, "two positive"), ({"chunk": None}, "needs a chunk"), ({"topk": 0}, "ltm.topk")],
)
def test_bad_settings_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        LtmCache(**{"frame": (3, 3), "tile": (1, 2, 2), "topk": 3, "chunk": 2} | change)
