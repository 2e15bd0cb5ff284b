"""What the `triton` back end can run, answered without importing Triton."""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch


def obstacle(device: torch.device, dtype: torch.dtype, head_dim: int, tile_slots: int) -> str | None:
    if os.environ.get("TRITON_INTERPRET") == "1":
        # The interpreter's bf16 products are wrong, without any warning.
        if dtype not in (torch.float16, torch.float32):
            return f"takes fp16 or fp32 in Triton's interpreter, not {dtype}"
    elif device.type != "cuda" or not torch.cuda.is_available():
        return "needs tensors on a CUDA GPU"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        return "needs a GPU of compute capability 8.0 or more, such as an A100"
    elif dtype not in (torch.bfloat16, torch.float16):
        return f"takes bf16 or fp16, not {dtype}"
    elif missing := missing_build_tool():
        return f"needs {missing}, with which Triton builds its launcher at first use"
    absent = None if find_spec("triton") else "needs the triton package, which is not installed"
    return shape_obstacle(head_dim, tile_slots) or absent


def shape_obstacle(head_dim: int, tile_slots: int) -> str | None:
    if not 32 <= head_dim <= 128:
        return f"takes head widths of 32 to 128, not {head_dim}"
    return None if 16 <= tile_slots <= 128 else f"takes tiles of 16 to 128 slots, not {tile_slots}"


@cache
def missing_build_tool() -> str | None:
    """What Triton needs to compile and this machine lacks, as compute nodes and containers often do."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"a C compiler ({' or '.join(compilers)}; the variable CC names another)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers (such as the python3-dev package)"
    return None
