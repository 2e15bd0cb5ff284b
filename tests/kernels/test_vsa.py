"""The adapter, against stand-ins for the two packages."""

import sys
from dataclasses import replace

import pytest
import torch

from ablations.kernels import block_sparse_attention, resolve_backend
from ablations.kernels.backends import reference, vsa_adapter
from tests.kernels.cases import CASES

STAND_IN = """
import torch

def {function}(q, k, v, block_map, variable_block_sizes):
    assert len(q) == 1 and block_map.dtype == torch.bool and variable_block_sizes.dtype == torch.int32
    assert all(x.is_contiguous() for x in (q, k, v, block_map, variable_block_sizes))
    real = (torch.arange(64) < variable_block_sizes[:, None]).flatten()
    mask = block_map.repeat_interleave(64, 2).repeat_interleave(64, 3) & real
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask), "log-sum-exp"
"""
HOMES = {
    "vsa": ("block_sparse_wrapper.py", "block_sparse_attn_SM90"),
    "fastvideo_kernel": ("block_sparse_attn.py", "block_sparse_attn"),
}
FITTING = {"device": "cuda", "dtype": torch.bfloat16, "head_dim": 128, "tile_slots": 64}


@pytest.fixture
def install(tmp_path, monkeypatch):
    modules = [*HOMES, "vsa.block_sparse_wrapper", "fastvideo_kernel.block_sparse_attn"]
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)  # hides a real one, and restores it afterwards

    def write(package):
        file, function = HOMES[package]
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
        (tmp_path / package / file).write_text(STAND_IN.format(function=function))
        monkeypatch.syspath_prepend(tmp_path)
        for module in modules:
            if module.startswith(package):
                del sys.modules[module]

    return write


@pytest.mark.parametrize("package", HOMES)
def test_the_call_matches_the_reference(install, package):
    install(package)
    (q, k, v, _), indices, sizes = replace(CASES["h100_tiles"], batch=2).build(torch.float32)
    indices[..., 0].clamp_(min=0)
    torch.testing.assert_close(
        vsa_adapter.attention(q, k, v, indices, sizes), reference.attention(q, k, v, indices, sizes)
    )


def test_an_empty_list_is_refused(install):
    install("vsa")
    (q, k, v, _), indices, sizes = CASES["h100_tiles"].build(torch.float32)
    with pytest.raises(ValueError, match="no key tile"):
        block_sparse_attention(q, k, v, indices, sizes, backend="vsa")


@pytest.mark.parametrize("package", HOMES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": "cpu"}, "H100"),
        ({"dtype": torch.float16}, "bf16"),
        ({"tile_slots": 32}, "64 slots, not 32"),
        ({"head_dim": 72}, "64 or 128, not 72"),
    ],
)
def test_what_the_packages_cannot_do_is_refused(install, h100, package, change, message):
    install(package)
    assert resolve_backend("vsa", **FITTING) == "vsa"
    assert package not in sys.modules  # importing vsa fails on most machines
    with pytest.raises(ValueError, match=message):
        resolve_backend("vsa", **FITTING | change)


def test_only_the_successor_takes_more_keys_than_queries(install, h100):
    install("vsa")
    with pytest.raises(ValueError, match="needs the fastvideo-kernel package"):
        resolve_backend("vsa", **FITTING, same_length=False)
    install("fastvideo_kernel")
    assert resolve_backend("vsa", **FITTING, same_length=False) == "vsa"


def test_a_missing_package_and_another_gpu_are_refused(install, h100):
    with pytest.raises(ValueError, match="neither is installed"):
        resolve_backend("vsa", **FITTING)
    install("vsa")
    h100.capability = (8, 0)
    with pytest.raises(ValueError, match="H100"):
        resolve_backend("vsa", **FITTING)
