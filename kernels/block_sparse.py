"""Attention from each query tile to a list of key tiles, and the choice of the back end that computes it."""

from operator import index

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ablations.kernels.backends import gathered, reference, triton_support, vsa_adapter
from ablations.kernels.compiling import refuse
from ablations.kernels.settings import check_backend_name


def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, kv_sizes: Tensor, *, backend: str = "auto"
) -> Tensor:
    """Softmax attention from each query tile to the real tokens of its listed key tiles.

    q and the result are [B,H,Tq*S,D]; k and v are [B,H,Tk*S,D], with finite numbers in the padding.
    indices [B,H,Tq,K] lists distinct key tiles, filled up at the end with -1. An empty list gives zeros.
    kv_sizes [Tk] counts the real tokens at the start of each key tile, 1 to S.
    """
    check_alike(q=q)
    check_alike(k=k, v=v)
    _check_layout(q, k, indices, kv_sizes)
    _check_lists(indices, kv_sizes, index(k.shape[2] // len(kv_sizes)), backend)
    return attend(q, k, v, indices, kv_sizes, backend)


@torch.compiler.assume_constant_result
def resolve_backend(
    name: str,
    *,
    device: torch.device | str,
    dtype: torch.dtype,
    head_dim: int,
    tile_slots: int,
    same_length: bool = True,
) -> str:
    """The back end that runs for `name`. One asked for by name that cannot run raises a ValueError.

    `dtype` is the autocast type where autocast is on. `same_length` says that there are as many key tiles
    as query tiles, which is not so with a cache or with global keys.
    """
    check_backend_name(name)
    work = torch.device(device), dtype, head_dim, tile_slots
    if name == "auto":
        return "triton" if work[0].type == "cuda" and not triton_support.obstacle(*work) else "torch"
    if name == "triton" and (obstacle := triton_support.obstacle(*work)):
        raise ValueError(f"ltm.backend=triton {obstacle}.\nChange that, or use ltm.backend=auto.")
    if name == "vsa" and (obstacle := vsa_adapter.obstacle(*work, same_length)):
        raise ValueError(f"ltm.backend=vsa {obstacle}.\nChange that, or use ltm.backend=auto.")
    return name


def attend(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, kv_sizes: Tensor, backend: str) -> Tensor:
    """`block_sparse_attention` for lists known to be valid: checking them makes the host wait for a GPU."""
    if has_torch_function((q, k, v)):  # like torch's own functions, it can be replaced in a mode
        return handle_torch_function(attend, (q, k, v), q, k, v, indices, kv_sizes, backend)
    dtype = compute_dtype(q, k, v)
    backend = resolve_backend(
        backend,
        device=q.device,
        dtype=dtype,
        head_dim=index(q.shape[3]),  # a number, even where the compiler holds a symbol
        tile_slots=index(k.shape[2] // len(kv_sizes)),
        same_length=backend != "vsa" or index(q.shape[2]) == index(k.shape[2]),
    )
    if backend == "triton":
        from ablations.kernels.backends.triton_launch import attention
    else:
        attention = {"reference": reference, "torch": gathered, "vsa": vsa_adapter}[backend].attention
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = (x.to(dtype).contiguous() for x in (q, k, v))
        return attention(q, k, v, indices, kv_sizes)


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    """The type in which to attend. As in SDPA, autocast sets it for everything but fp64."""
    device, dtypes = tensors[0].device.type, {tensor.dtype for tensor in tensors}
    if torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device)
    if len(dtypes) > 1 or not tensors[0].is_floating_point():
        raise ValueError(
            f"Queries, keys and values are {' and '.join(sorted(map(str, dtypes)))}.\n"
            "Cast them to one floating-point type."
        )
    return tensors[0].dtype


def check_alike(**tensors: Tensor) -> None:
    first = next(iter(tensors.values()))
    if first.ndim != 4 or any(tensor.shape != first.shape for tensor in tensors.values()):
        found = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"{found}.\nPass tensors of one shape, [batch, heads, tokens, head width].")


def _check_layout(q: Tensor, k: Tensor, indices: Tensor, kv_sizes: Tensor) -> None:
    for name, table in ("indices", indices), ("kv_sizes", kv_sizes):
        if table.dtype not in (torch.int32, torch.int64) or table.device != q.device:
            raise ValueError(
                f"{name} is {table.dtype} on {table.device}.\nPass int32 or int64 on {q.device}."
            )
    if kv_sizes.ndim != 1 or not 0 < len(kv_sizes) <= k.shape[2] or k.shape[2] % len(kv_sizes):
        raise ValueError(
            f"kv_sizes is {list(kv_sizes.shape)}, which does not cut {k.shape[2]} keys into equal tiles.\n"
            "Pass one size for each key tile, and pad the tiles to one number of slots."
        )
    slots = k.shape[2] // len(kv_sizes)
    if q.shape[:2] != k.shape[:2] or q.shape[3] != k.shape[3] or q.shape[2] % slots or not q.numel():
        raise ValueError(
            f"q is {list(q.shape)} but k is {list(k.shape)}, in tiles of {slots} slots.\n"
            "Give q the same batch, heads and head width, and full tiles."
        )
    lists = (*q.shape[:2], q.shape[2] // slots)
    if indices.shape[:-1] != lists or indices.shape[3] == 0:
        raise ValueError(
            f"indices is {list(indices.shape)}.\n"
            f"Pass one list for each query tile: [{', '.join(map(str, lists))}, K], with K at least 1."
        )


def _check_lists(indices: Tensor, kv_sizes: Tensor, slots: int, backend: str) -> None:
    ordered, tiles = indices.sort().values, index(len(kv_sizes))
    faults = {
        f"kv_sizes has a count outside 1 to {slots}.\nCount the real tokens of each key tile.": (
            (kv_sizes < 1) | (kv_sizes > slots)
        ),
        f"indices names a tile that does not exist.\nUse 0 to {tiles - 1}, or -1 for none.": (
            (indices < -1) | (indices >= tiles)
        ),
        "indices has a tile after a -1.\nPut every -1 at the end of its list.": (
            (indices[..., :-1] < 0) & (indices[..., 1:] >= 0)
        ),
        "indices has a tile twice in one list.\nList each tile once, and fill up with -1.": (
            (ordered[..., :-1] == ordered[..., 1:]) & (ordered[..., 1:] >= 0)
        ),
        "ltm.backend=vsa cannot take a query tile with no key tile.\nList one, or use ltm.backend=auto.": (
            (indices[..., 0] < 0) & (backend == "vsa")
        ),
    }
    refuse(faults)
