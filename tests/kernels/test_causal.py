"""`ltm_attention(causal=True)`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from ablations.kernels import SELECTORS, ltm_attention
from ablations.training.memory import PeakMemory

causal = partial(ltm_attention, causal=True, tile=4, topk=4)


def draw(length, heads=4, groups=2, width=8, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(2, n, length, width, dtype=dtype).requires_grad_() for n in (heads, groups, groups)]


def with_gradients(output, inputs):
    return output, *torch.autograd.grad(output.sin().sum(), inputs)


def choice(*inputs, **settings):
    chosen = []
    causal(*inputs, **settings, on_select=chosen.append)
    return chosen[0]


def masked(q, k, v, chosen, tile, **options):
    positions = torch.arange(k.shape[2], device=k.device)
    mask = (chosen[..., None] == positions // tile).any(3) & (positions <= positions[-q.shape[2] :, None])
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def nosy(queries, keys):
    """Its scores depend on every tile that it is shown."""
    return queries.means @ (keys.means - keys.means.mean(2, keepdim=True)).sin().mT


@pytest.mark.parametrize("sink", [True, False])
@pytest.mark.parametrize(
    ("length", "queries", "tile", "topk", "groups"),
    [
        (1, 1, 4, 2, 2),
        (3, 3, 8, 2, 1),
        (37, 37, 4, 4, 2),
        (33, 33, 1, 5, 4),
        (257, 257, 64, 3, 1),
        (41, 6, 5, 3, 2),
    ],
)
def test_outputs_and_gradients_are_those_of_masked_attention(length, queries, tile, topk, groups, sink):
    inputs, chosen = draw(length, groups=groups), []
    q, k, v = 6 * inputs[0][:, :, -queries:], *inputs[1:]
    output = causal(q, k, v, tile=tile, topk=topk, sink=sink, scale=0.9, on_select=chosen.append)
    expected = masked(6 * inputs[0][:, :, -queries:], k, v, chosen[0], tile, scale=0.9)
    assert_close(with_gradients(output, inputs), with_gradients(expected, inputs))


def test_spans_change_nothing(monkeypatch):
    inputs = draw(37)
    whole = with_gradients(causal(*inputs), inputs)
    monkeypatch.setattr("ablations.kernels.backends.readers.CPU_SPAN", 100)
    monkeypatch.setattr("ablations.kernels.selectors.CPU_SCORES", 2000)
    assert_close(with_gradients(causal(*inputs), inputs), whole)


def test_with_every_tile_it_is_causal_attention():
    inputs = draw(37)
    dense = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    assert_close(with_gradients(causal(*inputs, topk=99), inputs), with_gradients(dense, inputs))


@pytest.mark.parametrize("sink", [True, False])
@pytest.mark.parametrize("select", ["mean", "minmax", "oracle"])
def test_a_token_keeps_its_own_tile_the_first_and_the_best_between(select, sink):
    q, k, v = draw(30, dtype=torch.float32)
    chosen = choice(q, k, v, select=select, sink=sink)[1, 2]
    for position, query in enumerate(q[1, 2]):
        own = position // 4
        products = query * k[1, 1, : 4 * own].view(own, 4, 8)
        scores = {
            "mean": products.mean(1).sum(1),
            "minmax": products.amax(1).sum(1),
            "oracle": (products.sum(2) / 8**0.5).logsumexp(1),
        }[select]
        scores[:sink] = torch.inf
        assert chosen[position].tolist() == [own, *scores.argsort(descending=True).tolist(), -1, -1, -1][:4]


def test_recent_is_a_window_with_the_first_tile():
    assert choice(*draw(30), select="recent")[0, 0, 25].tolist() == [6, 0, 5, 4]


@pytest.mark.parametrize("select", [*SELECTORS, nosy])
def test_a_prefix_and_decoding_give_the_rows_of_one_call(select):
    q, k, v = draw(27)
    whole = causal(q, k, v, select=select)
    for start, end in (0, 3), (0, 22), (19, 20), (20, 21), (26, 27), (13, 26):
        rows = causal(q[:, :, start:end], k[:, :, :end], v[:, :, :end], select=select)
        assert_close(rows, whole[:, :, start:end])


def test_autocast_attends_in_bf16_and_ranks_in_fp32():
    inputs = draw(37, dtype=torch.float32)
    with torch.autocast("cpu"):
        output, chosen = causal(*inputs), choice(*inputs)
    assert output.dtype == torch.bfloat16 and torch.equal(chosen, choice(*inputs))
    found, expected = with_gradients(output.float(), inputs), with_gradients(causal(*inputs), inputs)
    assert_close(found, expected, atol=0.05, rtol=0.03)


def test_memory_is_linear_in_the_tokens(monkeypatch):
    monkeypatch.setattr("ablations.kernels.selectors.CPU_SCORES", 2**16)

    def peak(length):
        inputs = draw(length, heads=1, groups=1, dtype=torch.float32)
        with PeakMemory() as memory:
            with_gradients(causal(*inputs), inputs)
        return memory.peak

    assert peak(2048) <= 4.2 * peak(512)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("queries", [1, 37])
def test_it_reads_no_value_and_leaves_no_table_on_the_host(queries):
    with FakeTensorMode():  # which refuses both
        q, k = torch.empty(2, 4, queries, 8, device="cuda"), torch.empty(2, 2, 37, 8, device="cuda")
        assert causal(q, k, k).is_cuda
        inputs = draw(37)
        assert with_gradients(causal(*inputs), inputs)[2].shape == k.shape


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_it_trains_on_a_gpu_without_waiting_for_it():
    inputs, chosen = [x.cuda() for x in draw(257, dtype=torch.float32)], []
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = with_gradients(causal(*inputs, tile=16, on_select=chosen.append), inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, with_gradients(masked(*inputs, chosen[0], 16), inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tile": (1, 2, 2)}, "tokens in a tile"),
        ({"topk": 0}, "ltm.topk=0"),
        ({"topk": 1}, "sink=False"),
        ({"grid": (1, 1, 9), "chunk": 1}, "takes no grid or chunk"),
        ({"teacher_forcing": True}, "takes no teacher_forcing"),
        ({"backend": "triton"}, "takes only grids"),
        ({"causal": False}, "causal=True for a sequence"),
        ({"q": torch.zeros(2, 3, 9, 8)}, "G dividing H"),
        ({"q": torch.zeros(2, 4, 10, 8)}, "last 1 to L tokens"),
        ({"q": torch.zeros(2, 4, 9, 8)}, "one floating-point type"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        causal(**dict(zip("qkv", draw(9), strict=True)) | change)
