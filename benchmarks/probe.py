"""At how many tokens `use_ltm` starts to save time. Also the model that `make gpu-check` probes."""

from functools import partial
from itertools import product

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.kernels import use_ltm
from ablations.kernels.verify import TOLERANCES
from benchmarks.timing import Row, check_agreement, interleaved_medians

HEADS, HEAD_DIM = 6, 64  # as in ViT-S
SIDES = {"cpu": (16, 24, 32, 40, 48, 64), "cuda": (32, 64, 128, 256)}
TILES = ((1, 4, 4), (1, 8, 8))
FRACTIONS = (0.125, 0.25, 0.5, 0.75)


def vit() -> nn.Module:
    return timm.create_model("vit_small_patch14_dinov2", img_size=448)  # with random weights


def images() -> list[Tensor]:
    return list(torch.randn(2, 4, 3, 448, 448))


def speedups_at(side: int, device: torch.device) -> dict[str, float]:
    """One forward call on a CLS and a square grid, by tile and kept fraction."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    # Laid out as a ViT's one projection leaves them.
    tensors = torch.randn(1, 1 + side**2, 3, HEADS, HEAD_DIM, device=device, dtype=dtype)
    dense = partial(F.scaled_dot_product_attention, *tensors.permute(2, 0, 3, 1, 4))

    def sparse(tile: tuple[int, ...], keep: float) -> Tensor:
        with use_ltm(grid=(1, side, side), tile=tile, keep=keep, prefix=1):
            return dense()

    check_agreement([sparse(tile, 1.0) for tile in TILES], [dense()] * len(TILES), TOLERANCES[dtype])
    works = {
        f"{keep:.1%} of the tiles of {tile[1]} x {tile[2]}": partial(sparse, tile, keep)
        for tile, keep in product(TILES, FRACTIONS)
    }
    medians = interleaved_medians({"dense": dense, **works}, device, rounds=7)
    return {name: medians["dense"] / medians[name] for name in works}


def measure(device: torch.device) -> list[Row]:
    found = {1 + side**2: speedups_at(side, device) for side in SIDES[device.type]}
    longest = max(found)
    return [
        Row(
            f"use_ltm, forward, {longest:,} tokens, {name}",
            "dense SDPA",
            speedup,
            None,
            detail="; ".join(f"{speedups[name]:.2f} at {tokens:,}" for tokens, speedups in found.items()),
        )
        for name, speedup in found[longest].items()
    ]
