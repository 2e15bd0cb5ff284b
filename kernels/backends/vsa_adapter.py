"""The `vsa` back end: the H100 kernels of `fastvideo-kernel` or, if that is not installed, of `vsa`."""

from importlib.util import find_spec

import torch
from torch import Tensor

from ablations.kernels.backends import tile_map


@torch.compiler.assume_constant_result
def _installed() -> tuple[str, ...]:
    """In order of preference. Importing vsa fails without an H100, so only look for it."""
    return tuple(package for package in ("fastvideo_kernel", "vsa") if find_spec(package))


def obstacle(device: torch.device, dtype: torch.dtype, head_dim: int, slots: int, square: bool) -> str | None:
    # These are the limits of the CUDA kernels. Beyond them, fastvideo-kernel may run another without saying.
    on_cuda = device.type == "cuda" and torch.cuda.is_available()
    if not on_cuda or torch.cuda.get_device_capability(device) != (9, 0):
        return "needs tensors on an H100"
    if not (packages := _installed()):
        return "needs the fastvideo-kernel or the vsa package, and neither is installed"
    if dtype != torch.bfloat16:
        return f"takes bf16, not {dtype}"
    if slots != 64:
        return f"takes tiles of 64 slots, not {slots}"
    if head_dim not in (64, 128):
        return f"takes head widths of 64 or 128, not {head_dim}"
    if packages[0] == "vsa" and not square:
        return "needs the fastvideo-kernel package for a cache or global keys (more keys than queries)"
    return None


def attention(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, kv_sizes: Tensor) -> Tensor:
    """No list may be empty."""
    if _installed()[0] == "vsa":
        from vsa.block_sparse_wrapper import block_sparse_attn_SM90 as kernel
    else:
        from fastvideo_kernel.block_sparse_attn import block_sparse_attn as kernel
    # The CUDA kernels take one sample, so the samples go as further heads: [B,H,...] -> [1,B*H,...].
    as_one_sample = (x.flatten(0, 1)[None] for x in (q, k, v, tile_map(indices, len(kv_sizes))))
    output, _ = kernel(*as_one_sample, kv_sizes.int().contiguous())
    return output.view_as(q)
