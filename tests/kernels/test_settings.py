import subprocess
import sys

import pytest
import torch
from omegaconf import OmegaConf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ablations import kernels
from ablations.kernels import attended_pairs, check_settings, tile_density


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *[({"topk": topk}, "ltm.topk=.* positive integer") for topk in (0, -1, 2.5, "4", True, None)],
        *[
            ({"tile": tile}, "ltm.tile=.* three positive integers")
            for tile in ([8, 8], [1, 0, 8], [1, 8, 8.5], [1, 1, 8, 8], 8, "188", None)
        ],
        ({"chunk": 0}, "chunk=0"),
        ({"teacher_forcing": True}, "needs a chunk"),
        ({"backend": "cuda"}, "ltm.backend=cuda"),
    ],
)
def test_bad_settings_get_two_lines(change, message):
    with pytest.raises(ValueError, match=message) as refusal:
        check_settings(**{"tile": [1, 8, 8], "topk": 4} | change)
    assert len(str(refusal.value).splitlines()) == 2


def test_a_chunk_that_splits_a_tile_is_refused_with_both_fixes():
    with pytest.raises(ValueError) as refusal:
        check_settings(tile=OmegaConf.create([4, 4, 4]), topk=4, chunk=2)
    assert str(refusal.value) == (
        "ltm.tile=[4,4,4] is 4 frames deep but chunk=2, so a tile would see the future.\n"
        "Use a chunk that is a multiple of 4, or a tile of depth 1 or 2."
    )


def test_costs_on_whole_tiles():
    settings = {"grid": (32, 16, 16), "tile": (1, 8, 8), "topk": 16}
    assert attended_pairs(**settings) == 8192 * 16 * 64
    assert tile_density(**settings) == 0.125


def test_settings_are_checked_without_torch(pytestconfig):
    script = (
        "import sys; from ablations import kernels\n"
        "kernels.check_settings(tile=[1,8,8], topk=4); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath) == b"False\n"


def test_every_exported_name_loads():
    assert all(hasattr(kernels, name) for name in kernels.__all__)
    assert not hasattr(kernels, "attend")


@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("causal", [{}, {"chunk": 2, "teacher_forcing": True}])
def test_kernel_flops_are_those_that_torch_counts(backend, causal):
    layout = {"grid": (4, 3, 5), "tile": (2, 2, 2), "topk": 8, **causal}
    q, cls = torch.randn(1, 1, 120 if causal else 60, 6), torch.randn(1, 1, 9, 6)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        kernels.ltm_attention(q, q, q, **layout, backend=backend, select="recent", global_kv=(cls, cls))
    assert counter.get_total_flops() == kernels.kernel_flops(backend, 6, **layout, global_keys=9)


def test_triton_pads_heads_rows_and_steps():
    def flops(head_dim, tile):
        return kernels.kernel_flops("triton", head_dim, grid=(1, 24, 24), tile=tile, topk=2)

    assert flops(64, (1, 8, 8)) == 4 * 64 * attended_pairs(grid=(1, 24, 24), tile=(1, 8, 8), topk=2)
    assert flops(72, (1, 8, 8)) == flops(128, (1, 8, 8))
    assert flops(64, (1, 6, 6)) == 4 * 64 * 16 * 64 * 128  # 16 tiles of 64 rows read 72 keys in two steps
