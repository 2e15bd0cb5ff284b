"""The cases of the CPU tests, on a real GPU."""

import pytest
import torch

from ablations.kernels import LtmCache, ltm_attention, resolve_backend, verify_backend
from ablations.kernels.verify import output_and_gradients
from tests.kernels.cases import CASES, Case, check_any_layout, check_case, check_nothing_listed

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_back_ends_match_the_reference(backend, name, dtype):
    check_case(backend, CASES[name], dtype, "cuda")


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_empty_lists_and_strided_tensors(backend):
    check_nothing_listed(backend, torch.bfloat16, "cuda")
    check_any_layout(backend, torch.bfloat16, "cuda")


def test_triton_repeats_bit_for_bit():
    case = Case(64, 128, sizes=(64, 24) * 8, query_tiles=256, batch=2).build(torch.bfloat16, "cuda")
    first, second = (output_and_gradients("triton", *case) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_streaming_equals_the_causal_call_under_autocast():
    q, k, v = torch.randn(3, 2, 2, 6 * 220, 72, generator=torch.Generator().manual_seed(0)).cuda()
    settings = {"tile": (1, 8, 8), "topk": 5, "chunk": 2, "backend": "triton"}
    cache, outputs = LtmCache(frame=(11, 20), **settings), []
    with torch.autocast("cuda", torch.bfloat16):
        for chunk in zip(*(x.split(440, dim=2) for x in (q, k, v)), strict=True):
            outputs.append(cache.read(*chunk))
            cache.commit(*chunk[1:])
        causal = ltm_attention(q, k, v, grid=(6, 11, 20), **settings)
    torch.testing.assert_close(torch.cat(outputs, dim=2), causal, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_vsa_matches_the_reference(head_dim):
    work = {"device": "cuda", "dtype": torch.bfloat16, "head_dim": head_dim, "tile_slots": 64}
    try:
        resolve_backend("vsa", **work)
    except ValueError as refusal:
        pytest.skip(str(refusal))
    verify_backend("vsa", **work)
