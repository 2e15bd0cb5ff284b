"""Support for `torch.compile`: kernels as custom operators, and checks that stay in the graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Gradients = tuple[Tensor, Tensor, Tensor]  # dq, dk and dv


def attention_operator(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Tensor]:
    """Register a kernel as `torch.ops.attn_arms.<name>`, and return its differentiable call.

    forward(q, k, v, *tables) gives the output and its rows' log-sum-exp, whose shapes `fake` gives.
    backward(d_output, output, log_sums, [q, k, v, *tables]) gives dq, dk and dv. All of these are contiguous.
    """
    forward_op = torch.library.custom_op(f"attn_arms::{name}", forward, mutates_args=())
    backward_op = torch.library.custom_op(f"attn_arms::{name}_backward", backward, mutates_args=())
    forward_op.register_fake(fake)
    backward_op.register_fake(lambda *given: tuple(x.new_empty(x.shape) for x in given[3][:3]))

    def save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs)

    def gradients(kernel: Callable[..., Any], ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        output, log_sums, *inputs = ctx.saved_tensors
        return *kernel(d_output.contiguous(), output, log_sums, inputs), *[None] * (len(inputs) - 3)

    forward_op.register_autograd(lambda ctx, d, _: gradients(backward_op, ctx, d), setup_context=save)

    # An operator would hide its products and temporaries from the counters of FLOPs and memory.
    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            save(ctx, inputs, results := forward(*inputs))
            return results[0]

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
            return gradients(backward, ctx, d_output)

    def attention(*inputs: Tensor) -> Tensor:
        output = forward_op(*inputs)[0] if torch.compiler.is_compiling() else Eager.apply(*inputs)
        return output.to(inputs[0].dtype)

    return attention


def refuse(faults: dict[str, Tensor], error: type[ValueError] = ValueError) -> None:
    """Raise the first message whose tensor holds a true value. A graph cannot branch, and so asserts."""
    if torch.compiler.is_compiling():
        for message, flags in faults.items():
            torch._assert_async(~flags.any(), message.replace("\n", " "))
    elif any(found := torch.stack([flags.any() for flags in faults.values()]).tolist()):
        raise error(list(faults)[found.index(True)])
