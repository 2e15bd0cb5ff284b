"""Catch a model's calls of `scaled_dot_product_attention`, and tell which can be rerouted."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from types import FunctionType
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ablations.kernels.callers import calling_module

# This is what a mode is shown, even if a library has wrapped the function of that name in F.
SDPA = torch._C._nn.scaled_dot_product_attention
MASKED = -1e4  # the mildest number that models add to a score to mask its key
MAX_SHOWN = 4


class NothingRerouted(ValueError):
    """No attention of the model was on the grid, or causal."""


class AttentionCall(NamedTuple):
    """The arguments of `scaled_dot_product_attention`, under its names and in its order."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def dense(self) -> Tensor:
        return SDPA(**self._asdict())

    def real_tokens(self) -> Tensor | None:
        """Which tokens up to the last query are no padding: [B,L]. None unless the mask is a decoder's.

        L is less than the number of keys where a cache has spare room.
        """
        if (mask := self.attn_mask) is None:
            return None
        queries, keys = self.query.shape[-2], self.key.shape[-2]
        visible = mask if mask.dtype == torch.bool else mask == 0
        if visible is not mask and not (visible | (mask <= MASKED)).all():
            return None
        visible = visible[(None,) * (4 - mask.ndim)].expand(-1, -1, queries, keys)
        real, positions = visible[:, 0, -1], torch.arange(keys, device=mask.device)
        # A real token is first seen by its own query, which tells how many tokens precede the queries.
        first_rows = visible[:, 0].byte().argmax(1)
        past = int((positions - first_rows).where(real, -1).max())
        if not 0 <= past <= keys - queries or (queries > 1 and not first_rows.any()):
            return None
        expected = real[:, None, None] & (positions <= positions[past : past + queries, None])
        return real[:, : past + queries] if (visible == expected).all() else None

    def unpacked(self, module: Any) -> Self:
        """To decode under a mask, `transformers` passes the heads of a group as that many queries."""
        group = getattr(module, "num_key_value_groups", 1) if getattr(module, "is_causal", False) else 1
        one_row = self.attn_mask is not None and self.attn_mask.shape[1:-1] == (1, 1)
        if not (one_row and group > 1 and self.query.shape[2] == group):
            return self
        return self._replace(query=self.query.flatten(1, 2)[:, :, None], enable_gqa=True)

    def leading_axes(self) -> tuple[int, ...]:
        """The output's axes before its tokens."""
        shared = [(*x.shape[:-3], 1) if self.enable_gqa else x.shape[:-2] for x in (self.key, self.value)]
        return torch.broadcast_shapes(self.query.shape[:-2], *shared)

    def shapes(self) -> str:
        if self.query.is_nested:
            return "nested tensors"
        return f"queries {list(self.query.shape)} and keys {list(self.key.shape)}"


class Interception(TorchFunctionMode):
    """A mode that sends plain attention among `prefix` tokens and then a grid to `reroute`.

    With an empty grid, it sends causal attention there.
    """

    def __init__(self, grid: Sequence[int], prefix: int) -> None:
        self.grid, self.prefix, self.tokens = tuple(grid), prefix, prefix + prod(grid)
        self.rerouted = 0
        self.left_calls: Counter[str] = Counter()  # by their shapes, and the reason
        self._decoders: dict[Any, bool] = {}  # by module: was its last call of several queries causal?

    @property
    def left(self) -> int:
        return self.left_calls.total()

    def reroute(self, call: AttentionCall) -> Tensor:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self.rerouted, self.left_calls = 0, Counter()
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if kind is None:
            self.check_calls()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is SDPA:
            func = self._attend
        elif func is F.multi_head_attention_forward:
            func = _with_attention(func, self._attend)
        return func(*args, **(kwargs or {}))

    @torch.compiler.disable
    def _attend(self, *args: Any, **kwargs: Any) -> Tensor:
        given, module = AttentionCall(*args, **kwargs), None if self.grid else calling_module()
        call = given.unpacked(module)
        if obstacle := self._grid_obstacle(call) if self.grid else self._causal_obstacle(call, module):
            self.left_calls[f"{call.shapes()} ({obstacle})"] += 1
            return given.dense()
        output = self.reroute(call)
        self.rerouted += 1
        return output if call is given else output.reshape(*given.query.shape[:3], -1)

    def _grid_obstacle(self, call: AttentionCall) -> str | None:
        """Why this is not plain attention among the prefix and the grid."""
        if call.attn_mask is not None:
            return "a mask"
        if call.is_causal or call.dropout_p:
            return "causal" if call.is_causal else "dropout"
        fits = not call.query.is_nested and call.query.shape[-2] == call.key.shape[-2] == self.tokens
        return None if fits else "another length"

    def _causal_obstacle(self, call: AttentionCall, module: Any) -> str | None:
        """Why this is not causal attention. One query may be the last of its sequence."""
        obstacle = None
        if call.query.is_nested or not 0 < call.query.shape[-2] <= call.key.shape[-2]:
            obstacle = "another length"
        elif call.attn_mask is None:
            obstacle = None if call.is_causal or call.query.shape[-2] == 1 else "not causal"
        elif call.query.ndim != 4 or call.is_causal or call.real_tokens() is None:
            obstacle = "a mask"
        if obstacle or call.is_causal or call.query.shape[-2] > 1:
            self._decoders[module] = not obstacle
        # Decoding looks like cross-attention or pooling from one query, so the caller must tell them apart.
        elif not self._decoders.get(module, getattr(module, "is_causal", not any(self._decoders.values()))):
            obstacle = "not causal"
        return obstacle or ("dropout" if call.dropout_p else None)

    def describe_left(self) -> str:
        shown = [f"{count} with {call}" for call, count in self.left_calls.most_common(MAX_SHOWN)]
        return "; ".join([*shown, "and others"] if len(self.left_calls) > MAX_SHOWN else shown)

    def check_calls(self) -> None:
        if self.rerouted:
            return
        found = f"the attention calls were {self.describe_left()}"
        advice = "Without a grid, only causal attention is, with no dropout and no mask but that of padding."
        if not self.left:
            found = "the model never called F.scaled_dot_product_attention"
            advice = (
                "Turn its fused attention on: attn_implementation='sdpa' in transformers, "
                "need_weights=False for nn.MultiheadAttention."
            )
        elif self.grid:
            found = f"prefix={self.prefix} and grid={list(self.grid)} make {self.tokens} tokens, but {found}"
            advice = (
                "Give the grid and prefix of the model's tokens. Attention in windows, or with a mask, "
                "causality or dropout, cannot be rerouted."
            )
        raise NothingRerouted(f"Nothing was rerouted: {found}.\n{advice}")


def _with_attention(function: Any, attention: Callable[..., Tensor]) -> Callable[..., Any]:
    """A copy of torch's function that calls `attention`. A mode sees no call inside one that it was shown."""
    names = {"scaled_dot_product_attention": attention, "has_torch_function": lambda tensors: False}
    return FunctionType(function.__code__, function.__globals__ | names, argdefs=function.__defaults__)
