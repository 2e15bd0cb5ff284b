"""Run the attention of an unedited model through `ltm_attention`."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from math import lcm
from typing import Any, Self
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor

from ablations.kernels.block_sparse import compute_dtype
from ablations.kernels.callers import calling_module, open_checkpoints, recompute_inside
from ablations.kernels.interception import SDPA, AttentionCall, Interception
from ablations.kernels.ltm import ltm_attention
from ablations.kernels.selectors import Selector, find_selector
from ablations.kernels.settings import check_causal, check_grid, check_settings, topk_for


class use_ltm(Interception):
    """A `with` block in which `F.scaled_dot_product_attention` on the grid runs through `ltm_attention`.

    grid: without one, the block reroutes a decoder's causal calls instead, and `tile` counts tokens.
    prefix: the tokens before the grid, such as a CLS. They see and are seen by every token, outside `topk`.
    keep: `topk` as a fraction of the tiles. Either may be a list, with a value for each call of a pass.
    The others are as in `ltm_attention`. The block counts the calls that it `rerouted` and those that it
    `left` dense, and raises a ValueError at its end if it rerouted none.
    """

    def __init__(
        self,
        *,
        grid: Sequence[int] | None = None,
        tile: Any,
        topk: int | Sequence[int] | None = None,
        keep: float | Sequence[float] | None = None,
        prefix: int = 0,
        sink: bool = True,
        select: str | Selector = "mean",
        chunk: int | None = None,
        backend: str = "auto",
        on_select: Callable[[Tensor], object] | None = None,
        on_recall: Callable[[Tensor], object] | None = None,
    ) -> None:
        if (topk is None) == (keep is None):
            raise ValueError("use_ltm takes either topk or keep.\nGive one, such as topk=16 or keep=0.25.")
        given: Any = keep if topk is None else topk
        given = given.tolist() if hasattr(given, "tolist") else given
        self.per_call = isinstance(given, Sequence) and not isinstance(given, str)
        self.topks = list(given) if self.per_call else [given]
        if not self.topks:
            raise ValueError("The list of topk or keep is empty.\nGive a value for each rerouted call.")
        if grid is None:  # a fraction of the tiles would make a token's output depend on the length
            for_grids = {"keep": keep, "prefix": prefix or None, "chunk": chunk, "on_recall": on_recall}
            for value in self.topks:
                check_causal(tile, value, sink, backend, **for_grids)
        else:
            check_grid(grid, prefix)
            self.topks = [topk_for(value, grid, tile) if topk is None else value for value in self.topks]
            for value in self.topks:
                check_settings(tile=tile, topk=value, chunk=chunk, backend=backend)
        super().__init__(grid or (), prefix)
        self.options = {"tile": tile, "chunk": chunk, "sink": sink, "backend": backend}
        self.options |= {"select": find_selector(select), "on_select": on_select, "on_recall": on_recall}
        self._resumes_at: int | None = None  # the number of its first call, if it serves a recomputation

    def __enter__(self) -> Self:
        # A checkpoint around the whole block enters the block again by itself.
        self._served = WeakSet(open_checkpoints())
        return super().__enter__()

    def reroute(self, call: AttentionCall) -> Tensor:
        number = (self._resumes_at or 0) + self.rerouted
        for checkpoint in open_checkpoints():
            if checkpoint not in self._served:
                self._served.add(checkpoint)
                recompute_inside(checkpoint, partial(self._resumed, number))
        if self.per_call and self._resumes_at is None and number % len(self.topks) == 0:
            # The list may start again with another pass, but not in a later layer.
            if not number:
                self._first_module = calling_module()
            elif calling_module() is not self._first_module:
                raise self._wrong_length("more")
        topk = self.topks[number % len(self.topks)]
        return sparse_call(call, self.prefix, grid=self.grid, topk=topk, **self.options)

    def _resumed(self, number: int) -> Self:
        twin = copy(self)
        twin._resumes_at, twin.options = number, self.options | {"on_select": None, "on_recall": None}
        return twin

    def check_calls(self) -> None:
        if self._resumes_at is None:
            super().check_calls()
            if self.rerouted % len(self.topks):
                raise self._wrong_length(self.rerouted)

    def _wrong_length(self, calls: object) -> ValueError:
        return ValueError(
            f"The list of topk or keep has length {len(self.topks)}, but the model made {calls} "
            "calls to reroute.\nGive a value for each such call of one pass, in order."
        )


def sparse_call(call: AttentionCall, prefix: int, grid: Sequence[int], **settings: Any) -> Tensor:
    """The call's output under `ltm_attention` with these settings, and with dense prefix tokens."""
    q, k, v = as_ltm_inputs(call, keep_groups=not grid)
    if grid:
        global_kv = (k[:, :, :prefix], v[:, :, :prefix]) if prefix else None
        sparse = ltm_attention(
            *(x[:, :, prefix:] for x in (q, k, v)), grid=grid, global_kv=global_kv, **settings
        )
    else:
        sparse = _without_padding(call, q, k, v, partial(ltm_attention, causal=True, **settings))
    # Fused attention lays its output out as the queries are, and models `view` it accordingly.
    output = torch.empty_like(q, dtype=sparse.dtype)
    output[:, :, prefix:] = sparse
    if prefix:
        output[:, :, :prefix] = SDPA(q[:, :, :prefix], k, v)
    return output[..., : call.value.shape[-1]].reshape(*call.leading_axes(), q.shape[2], -1)


def _without_padding(
    call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, attention: Callable[..., Tensor]
) -> Tensor:
    """Attend among each sample's real tokens, so that its tiles begin at the first. Padding gets zeros."""
    real = call.real_tokens()
    end = real.shape[1] if real is not None else (q if call.is_causal else k).shape[2]
    if real is None or real.all():
        return attention(q, k[:, :, :end], v[:, :, :end])
    outputs = torch.zeros_like(q, dtype=compute_dtype(q, k, v))
    for sample, kept in enumerate(real.expand(len(q), -1)):
        rows, keys, one = kept[-q.shape[2] :].nonzero()[:, 0], kept.nonzero()[:, 0], slice(sample, sample + 1)
        if len(rows):
            outputs[one, :, rows] = attention(q[one, :, rows], k[one, :, keys], v[one, :, keys])
    return outputs


def as_ltm_inputs(call: AttentionCall, keep_groups: bool = False) -> list[Tensor]:
    """Queries, keys and values [B,H,L,D] of one B, H and D, which give the call's result at the usual scale.

    With `keep_groups`, grouped keys and values keep their fewer heads.
    """
    (q, k, v), leading = call[:3], call.leading_axes()
    of_keys = leading
    if call.enable_gqa:
        of_keys = (*leading[:-1], lcm(k.shape[-3], v.shape[-3]) if keep_groups else leading[-1])
        k, v = (
            x if x.shape[-3] == of_keys[-1] else x.repeat_interleave(of_keys[-1] // x.shape[-3], -3)
            for x in (k, v)
        )
    width = max(q.shape[-1], v.shape[-1])
    factor = (q.shape[-1] ** -0.5 if call.scale is None else call.scale) * width**0.5
    if abs(factor - 1) > 1e-12:
        q = q * factor
    q, k, v = (x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in (q, k, v))
    alike = q.expand(*leading, -1, -1), k.expand(*of_keys, -1, -1), v.expand(*of_keys, -1, -1)
    return [x.flatten(0, -4) if x.ndim >= 4 else x.reshape(-1, 1, *x.shape[-2:]) for x in alike]
