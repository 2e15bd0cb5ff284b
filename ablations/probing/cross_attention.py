"""Detect cross-attention of the grid's length: perturb an input or a layer, and see what changes."""

from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ablations.errors import InputError
from ablations.kernels.interception import AttentionCall, Interception
from ablations.probing.passes import run_pass, tensors_in
from ablations.probing.settings import Layout


def rescaled(x: Tensor) -> Tensor:
    return x * torch.linspace(0.5, 0.9, x.numel(), device=x.device).view_as(x).to(x.dtype)


class Checksums(Interception):
    """Sums each call's queries, keys and values, and perturbs the outputs from call `start` on."""

    def __init__(self, layout: Layout, start: int) -> None:
        super().__init__(*layout)
        self.start, self.sums = start, list[list[float]]()

    def reroute(self, call: AttentionCall) -> Tensor:
        self.sums.append([rescaled(x.float()).sum(dtype=torch.float64).item() for x in call[:3]])
        return rescaled(call.dense()) if self.rerouted >= self.start else call.dense()


def refuse_cross_attention(model: Any, batch: Any, layout: Layout, calls: int) -> None:
    """On the grid, queries, keys and values come from the same tokens, and so they move together."""

    def sums(batch: Any, start: int = calls) -> list[list[float]]:
        run_pass(model, batch, checksums := Checksums(layout, start))
        return checksums.sums

    def check(changed: list[list[float]], apart: list[bool]) -> None:
        for number, (old, new) in enumerate(zip(usual, changed, strict=False), start=1):
            if [a != b for a, b in zip(old, new, strict=True)] == apart:
                raise InputError(
                    f"Attention call {number} of {calls} has the grid's length but is cross-attention: "
                    "its keys do not come from its queries' tokens.\n"
                    "Pad the text, or other context, to another length."
                )

    usual = sums(batch)
    for start in range(0, calls - 1, max(calls // 4, 1)):  # a text encoder's calls may come first
        check(sums(batch, start), [True, False, False])
    for source in (one for one in tensors_in(batch) if one.is_floating_point() and one.ndim > 1):
        changed = tree_map_only(partial(is_, source), rescaled, batch)
        check(sums(changed), [False, True, True])
