import pytest
import torch
import torch.nn.functional as F

from ablations.kernels import block_sparse_attention, resolve_backend, verify_backend
from ablations.kernels.backends import gathered, triton_support
from ablations.kernels.verify import output_and_gradients
from tests.kernels.cases import CASES, Case, check_any_layout, check_case, check_nothing_listed


def test_the_reference_is_sdpa_over_the_real_tokens_of_the_listed_tiles():
    q, k, v = torch.randn(3, 1, 1, 12, 8, generator=torch.Generator().manual_seed(0))
    indices, sizes = torch.tensor([[[[2, 0], [1, -1], [-1, -1]]]]), torch.tensor([4, 1, 3])
    output = block_sparse_attention(q, k, v, indices, sizes, backend="reference")
    real = [0, 1, 2, 3, 8, 9, 10]
    expected = F.scaled_dot_product_attention(q[:, :, :4], k[:, :, real], v[:, :, real])
    torch.testing.assert_close(output[:, :, :4], expected)
    torch.testing.assert_close(output[0, 0, 4:8], v[0, 0, 4].expand(4, 8))
    assert not output[:, :, 8:].any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_torch_matches_the_reference(name, dtype):
    check_case("torch", CASES[name], dtype)


@pytest.mark.parametrize("elements", [1, 2**14])
def test_torch_matches_the_reference_in_many_spans(monkeypatch, elements):
    monkeypatch.setattr(gathered, "CPU_SPAN", elements)
    check_case("torch", CASES["smallest"], torch.float32)
    check_case("torch", Case(1, 1, sizes=(1, 1, 1)), torch.float64)


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_empty_lists_and_strided_tensors(backend):
    check_nothing_listed(backend, torch.float32)
    check_any_layout(backend, torch.float32)


def test_torch_keeps_only_its_inputs_and_output_for_the_backward_pass():
    (q, k, v, _), indices, sizes = CASES["smallest"].build(torch.float32)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda x: x):
        block_sparse_attention(q.requires_grad_(), k, v, indices, sizes, backend="torch")
    assert sum(kept) == sum(x.numel() for x in (q, q, k, v, indices, sizes))


def test_torch_repeats_bit_for_bit_on_several_threads():
    case = Case(16, 32, sizes=(16, 9, 16), query_tiles=200).build(torch.float32)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, second = (output_and_gradients("torch", *case) for _ in range(2))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, first, second))


def lists(*entries):
    return torch.tensor(entries).expand(1, 1, 2, -1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": lists(0, 2)}, "does not exist"),
        ({"indices": lists(0, -2)}, "does not exist"),
        ({"indices": lists(-1, 0)}, "after a -1"),
        ({"indices": lists(1, 1)}, "twice"),
        ({"indices": lists(0.0)}, "int32 or int64"),
        ({"indices": lists(0)[0]}, r"\[1, 1, 2, K\]"),
        ({"indices": lists(0)[..., :0]}, "K at least 1"),
        ({"kv_sizes": torch.tensor([4, 0])}, "outside 1 to 4"),
        ({"kv_sizes": torch.tensor([4, 5])}, "outside 1 to 4"),
        ({"kv_sizes": torch.tensor([2, 2, 2])}, "equal tiles"),
        ({"q": torch.zeros(1, 1, 7, 4)}, "full tiles"),
        ({"q": torch.zeros(1, 1, 0, 4), "indices": lists(0)[:, :, :0]}, "full tiles"),
        ({"v": torch.zeros(1, 1, 8, 2)}, "one shape"),
        ({"v": torch.zeros(1, 1, 8, 4).half()}, "one floating-point type"),
        ({"backend": "flash"}, "Use one of auto, reference, torch, triton, vsa"),
        ({"backend": "triton"}, "CUDA GPU"),
        ({"backend": "vsa"}, "H100"),
    ],
)
def test_bad_input_is_refused(change, message):
    valid = dict.fromkeys("qkv", torch.zeros(1, 1, 8, 4))
    valid |= {"indices": lists(0, 1), "kv_sizes": torch.tensor([4, 2])}
    with pytest.raises(ValueError, match=message):
        block_sparse_attention(**valid | change)


FITTING = {"device": "cuda", "dtype": torch.bfloat16, "head_dim": 72, "tile_slots": 64}


def test_auto_takes_triton_on_a_gpu_and_torch_on_a_cpu(h100):
    assert resolve_backend("auto", **FITTING) == "triton"
    assert resolve_backend("auto", **FITTING | {"device": "cpu"}) == "torch"
    assert resolve_backend("reference", **FITTING) == "reference"
    h100.capability = (7, 5)
    assert resolve_backend("auto", **FITTING) == "torch"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": torch.float32}, "bf16 or fp16"),
        ({"head_dim": 16}, "32 to 128, not 16"),
        ({"head_dim": 256}, "32 to 128, not 256"),
        ({"tile_slots": 8}, "16 to 128 slots, not 8"),
        ({"tile_slots": 256}, "16 to 128 slots, not 256"),
    ],
)
def test_what_triton_cannot_run_is_an_error_by_name_and_torch_under_auto(h100, change, message):
    assert resolve_backend("auto", **FITTING | change) == "torch"
    with pytest.raises(ValueError, match=message):
        resolve_backend("triton", **FITTING | change)


@pytest.mark.parametrize(
    ("remove", "message"),
    [
        (lambda patch, empty: patch.setenv("PATH", empty), "a C compiler .gcc or clang"),
        (lambda patch, empty: patch.setenv("CC", "no-such-cc"), "a C compiler .no-such-cc"),
        (lambda patch, empty: patch.setattr("sysconfig.get_path", lambda name: empty), "C headers"),
    ],
)
def test_without_build_tools_auto_takes_torch_and_triton_says_why(
    h100, monkeypatch, tmp_path, remove, message
):
    monkeypatch.setattr(triton_support, "missing_build_tool", triton_support.missing_build_tool.__wrapped__)
    monkeypatch.delenv("CC", raising=False)
    remove(monkeypatch, str(tmp_path))
    assert resolve_backend("auto", **FITTING) == "torch"
    with pytest.raises(ValueError, match=message):
        resolve_backend("triton", **FITTING)


def test_the_interpreter_is_refused_bf16(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ValueError, match="interpreter"):
        resolve_backend("triton", **FITTING | {"device": "cpu"})


@pytest.mark.parametrize("slots", [1, 4, 64])
def test_verification_passes_in_any_mode_and_leaves_the_random_state_alone(slots):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        verify_backend("torch", device="cpu", dtype=torch.float32, head_dim=16, tile_slots=slots)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("faulty", "label"),
    [
        (lambda right, q, k, v, indices, sizes: right(q, k, v, indices, sizes * 0 + 4), "output"),
        (lambda right, q, k, v, *tables: right(q, k, v, *tables) * torch.nan, "output"),
        (lambda right, q, k, v, *tables: right(q, 0.5 * k + 0.5 * k.detach(), v, *tables), "dk"),
    ],
    ids=["attends to padding", "NaN", "wrong gradient"],
)
def test_verification_catches_a_faulty_back_end(monkeypatch, faulty, label):
    right = gathered.attention
    monkeypatch.setattr(gathered, "attention", lambda *arguments: faulty(right, *arguments))
    with pytest.raises(RuntimeError, match=f"torch back end's {label} is off"):
        verify_backend("torch", device="cpu", dtype=torch.bfloat16, head_dim=16, tile_slots=4)
