"""What can be checked of the Triton kernels without a GPU."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from ablations.kernels.backends import triton_kernels
from tests.kernels.compiling import build, resources

KERNELS = ["forward", "backward_queries", "backward_keys"]


def test_the_kernels_match_the_reference_in_the_interpreter(pytestconfig):
    # Triton reads the variable when it is imported, so the cases need a process of their own.
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.cases"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(autouse=True)
def fresh_compiler_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("slots", "width", "dtype"), [(64, 128, "bf16"), (64, 72, "bf16"), (128, 64, "fp16"), (16, 32, "fp16")]
)
def test_the_kernels_compile_for_an_h100_without_spills(tmp_path, kernel, slots, width, dtype):
    compiled = build(getattr(triton_kernels, kernel), slots=slots, width=width, dtype=dtype, capability=90)
    # wgmma needs 64 rows. Smaller tiles use the older tensor-core instruction.
    assert ("wgmma" if slots > 32 else "mma.sync") in compiled.asm["ptx"]
    assert "cp.async" in compiled.asm["ptx"]  # the next step's tiles are fetched ahead
    assert "atom." not in compiled.asm["ptx"]  # atomic sums would not be deterministic
    assert resources(compiled, tmp_path)["STACK"] == 0


def test_the_largest_block_fits_the_shared_memory_of_a_consumer_gpu():
    compiled = build(triton_kernels.backward_queries, slots=128, width=128, dtype="bf16", capability=86)
    assert compiled.metadata.shared <= 99 * 1024
