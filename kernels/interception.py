"""Catch a model's calls of `scaled_dot_product_attention`, and tell those on a grid from the others."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from types import FunctionType
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ablations.kernels.settings import check_layout

# This is what a mode is shown, even if a library has wrapped the function of that name in F.
SDPA = torch._C._nn.scaled_dot_product_attention
MOST_SHOWN = 4


class NothingRerouted(ValueError):
    """No attention of the model was on the grid."""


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

    def obstacle(self, tokens: int) -> str | None:
        """Why this is not plain attention among that many tokens."""
        if self.attn_mask is not None:
            return "a mask"
        if self.is_causal or self.dropout_p:
            return "causal" if self.is_causal else "dropout"
        if self.query.is_nested or not self.query.shape[-2] == self.key.shape[-2] == tokens:
            return "another length"
        return None

    def shapes(self) -> str:
        if self.query.is_nested:
            return "nested tensors"
        return f"queries {list(self.query.shape)} and keys {list(self.key.shape)}"


class Interception(TorchFunctionMode):
    """A mode that sends plain attention among `prefix` tokens and then a grid to `reroute`."""

    def __init__(self, grid: Sequence[int], prefix: int) -> None:
        check_layout(grid, prefix)
        self.grid, self.prefix, self.tokens = tuple(grid), prefix, prefix + prod(grid)
        self.rerouted = 0
        self.left_calls: Counter[str] = Counter()  # by their shapes, and the reason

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
        call = AttentionCall(*args, **kwargs)
        if obstacle := call.obstacle(self.tokens):
            self.left_calls[f"{call.shapes()} ({obstacle})"] += 1
            return call.dense()
        output = self.reroute(call)
        self.rerouted += 1
        return output

    def describe_left(self) -> str:
        shown = [f"{count} with {call}" for call, count in self.left_calls.most_common(MOST_SHOWN)]
        return "; ".join([*shown, "and others"] if len(self.left_calls) > MOST_SHOWN else shown)

    def check_calls(self) -> None:
        if self.rerouted:
            return
        if not self.left:
            raise NothingRerouted(
                "Nothing was rerouted: the model never called F.scaled_dot_product_attention.\n"
                "Turn its fused attention on: attn_implementation='sdpa' in transformers, "
                "need_weights=False for nn.MultiheadAttention."
            )
        raise NothingRerouted(
            f"Nothing was rerouted: prefix={self.prefix} and grid={list(self.grid)} make {self.tokens} "
            f"tokens, but the attention calls were {self.describe_left()}.\n"
            "Give the grid and prefix of the model's tokens. Attention in windows, or with a mask, "
            "causality or dropout, cannot be rerouted."
        )


def _with_attention(function: Any, attention: Callable[..., Tensor]) -> Callable[..., Any]:
    """A copy of torch's function that calls `attention`. A mode sees no call inside one that it was shown."""
    names = {"scaled_dot_product_attention": attention, "has_torch_function": lambda tensors: False}
    return FunctionType(function.__code__, function.__globals__ | names, argdefs=function.__defaults__)
