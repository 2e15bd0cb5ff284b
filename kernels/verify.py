"""Compare a back end with the reference, on the machine that is about to train with it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ablations.kernels.block_sparse import block_sparse_attention

# Relative errors in the Frobenius norm: several times what rounding to the type explains.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def verify_backend(
    name: str, *, device: torch.device | str, dtype: torch.dtype, head_dim: int, tile_slots: int
) -> None:
    """Raise a RuntimeError if the output or a gradient differs from the reference's on a small case.

    The case has full, partial and one-token tiles, lists of every length but 0, and one head with large
    logits. It draws nothing from the global random state.
    """
    generator = torch.Generator().manual_seed(0)
    heads, tiles = 2, 4
    with torch.inference_mode(False), torch.autocast(torch.device(device).type, enabled=False):
        q, k, v, d_output = torch.randn(4, 1, heads, tiles * tile_slots, head_dim, generator=generator)
        q[:, 1] *= 8
        indices = torch.rand(1, heads, tiles, tiles, generator=generator).argsort()
        indices.masked_fill_(torch.ones(tiles, tiles, dtype=torch.bool).triu(1), -1)
        sizes = torch.tensor([tile_slots, 1, (tile_slots + 1) // 2, tile_slots])
        tensors = [x.to(device, dtype) for x in (q, k, v, d_output)]
        compare_with_reference(name, tensors, indices.to(device), sizes.to(device))


def compare_with_reference(
    name: str, tensors: Sequence[Tensor], indices: Tensor, kv_sizes: Tensor
) -> tuple[Tensor, ...]:
    """Check and return the output, dq, dk and dv for `tensors`: q, k, v and the output's gradient."""
    found = output_and_gradients(name, tensors, indices, kv_sizes)
    expected = output_and_gradients("reference", [x.double() for x in tensors], indices, kv_sizes)
    tolerance = TOLERANCES[tensors[0].dtype]
    if tensors[0].dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest":
        tolerance = TOLERANCES[torch.bfloat16]  # fp32 products may then be rounded that far
    for label, ours, theirs in zip(("output", "dq", "dk", "dv"), found, expected, strict=True):
        error = float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
        if not error <= tolerance:  # NaN fails too
            raise RuntimeError(
                f"The {name} back end's {label} is off by {error:.1e} against the reference "
                f"(limit {tolerance:.0e}).\nUse another ltm.backend on this machine."
            )
    return found


def output_and_gradients(
    name: str, tensors: Sequence[Tensor], indices: Tensor, kv_sizes: Tensor
) -> tuple[Tensor, ...]:
    q, k, v = (x.detach().requires_grad_() for x in tensors[:3])
    with torch.enable_grad():
        output = block_sparse_attention(q, k, v, indices, kv_sizes, backend=name)
    return output.detach(), *torch.autograd.grad(output, (q, k, v), tensors[3])
