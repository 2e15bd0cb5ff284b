"""The `triton` back end: the index tables that the kernels need, and their launches."""

from typing import Any

import torch
import triton
from torch import Tensor

from ablations.kernels.backends import listed_sizes
from ablations.kernels.backends import triton_kernels as kernels
from ablations.kernels.compiling import Gradients, attention_operator
from ablations.kernels.settings import TRITON_STEP


def launch_settings(kernel: Any, slots: int, width: int, hopper: bool) -> dict[str, Any]:
    """Block shapes that spill no registers on an H100, and fit a smaller GPU's 99 KB of shared memory."""
    rows, columns = triton.next_power_of_2(slots), triton.next_power_of_2(width)
    # backward_keys holds two accumulators, which leaves fewer registers for a step.
    step = 32 if kernel is kernels.backward_keys and columns == 128 else TRITON_STEP
    return {
        "SCALE": width**-0.5,
        "SLOTS": slots,
        "WIDTH": width,
        "ROWS": rows,
        "COLUMNS": columns,
        "STEP": step,
        "num_warps": 8 if rows == 128 else 4,
        "num_stages": 3 if hopper else 2,
    }


def _launch(kernel: Any, tiled: Tensor, slots: int, *arguments: Tensor | int) -> None:
    """Run one program for each tile of `tiled`, on its GPU."""
    batch, heads, length, width = tiled.shape
    hopper = tiled.is_cuda and torch.cuda.get_device_capability(tiled.device)[0] == 9
    with torch.cuda.device_of(tiled):
        kernel[(batch * heads * length // slots,)](
            *arguments, **launch_settings(kernel, slots, width, hopper)
        )


def _invert(indices: Tensor, key_tiles: int) -> tuple[Tensor, Tensor]:
    """List each key tile's readers in order: for tile t they are readers[bounds[t]:bounds[t+1]].

    [B,H,Tq,K] -> readers [B*H,Tq*K], bounds [B*H,Tk+1].
    """
    tiles, order = indices.flatten(2).flatten(0, 1).sort(stable=True)
    numbers = torch.arange(key_tiles + 1, dtype=tiles.dtype, device=tiles.device).repeat(len(tiles), 1)
    return (order // indices.shape[3]).int(), torch.searchsorted(tiles, numbers, out_int32=True)


def _results(q: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, kv_sizes: Tensor, indices: Tensor, sizes: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    slots, lengths = k.shape[2] // len(kv_sizes), (indices.shape[2], len(kv_sizes), indices.shape[3])
    results = _results(q)
    _launch(kernels.forward, q, slots, q, k, v, *results, indices, sizes, counts, *lengths)
    return results


def _backward(d_output: Tensor, output: Tensor, log_sums: Tensor, inputs: list[Tensor]) -> Gradients:
    q, k, v, kv_sizes, indices, sizes, counts = inputs
    slots, lengths = k.shape[2] // len(kv_sizes), (indices.shape[2], len(kv_sizes), indices.shape[3])
    dq, dk, dv, row_means = map(torch.empty_like, (q, k, v, log_sums))
    tensors = q, k, v, output, d_output, dq, log_sums, row_means
    _launch(kernels.backward_queries, q, slots, *tensors, indices, sizes, counts, *lengths)
    tensors = q, k, v, d_output, dk, dv, log_sums, row_means
    _launch(kernels.backward_keys, k, slots, *tensors, *_invert(indices, len(kv_sizes)), kv_sizes, *lengths)
    return dq, dk, dv


_attention = attention_operator("triton", _forward, _backward, fake=_results)


def attention(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, kv_sizes: Tensor) -> Tensor:
    if max(q.shape[2], k.shape[2]) * q.shape[3] >= 2**31:  # offsets within a head are int32
        raise ValueError("ltm.backend=triton takes under 2^31 numbers in a head.\nUse ltm.backend=torch.")
    indices, kv_sizes = indices.int().contiguous(), kv_sizes.int().contiguous()
    # With sizes beside the indices, no table load waits for another, so tiles can be fetched ahead.
    lists = indices, listed_sizes(indices, kv_sizes), (indices >= 0).sum(3, dtype=torch.int32)
    return _attention(q, k, v, kv_sizes, *lists)
