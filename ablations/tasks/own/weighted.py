"""What `loss` and `scores` return: a value for each sample or position, or values with their weights."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ablations.errors import InputError

CROSS_ENTROPIES = (F.cross_entropy, F.nll_loss)
DILUTED = (
    "{}.loss() gives 0 at positions that it ignores, which would dilute the mean.\n"
    "Return the pair (losses, weights), as in: return losses, labels != -100"
)
SHAPE_HINTS = {  # by the number of axes
    0: ' For a mean over the batch, pass reduction="none", or return (mean, count).',
    **dict.fromkeys([1, 2], " Put the batch's axis first, as with .view(B, -1)."),
}


class Weighted(NamedTuple):
    values: Tensor  # [B] or [B,T]; with weights, of any shape
    weights: Tensor | None = None  # of the same shape. Without them, each sample counts once

    @classmethod
    def checked(cls, returned: Any, samples: int, call: str, name: str = "") -> Self:
        if isinstance(returned, Tensor) and returned.ndim in (1, 2) and len(returned) == samples:
            return cls(returned)
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            is_tensor = isinstance(returned, Tensor)
            hint = SHAPE_HINTS.get(returned.ndim, " Average over the other axes.") if is_tensor else ""
            raise InputError(
                f"{call} returned {described(returned)}{name} for {samples} samples. It must be a tensor [B] "
                f"or [B,T], or a pair (losses, weights).{hint}"
            )
        values, weights = returned
        if isinstance(values, Tensor) and isinstance(weights, Real):
            weights = values.new_tensor(weights, dtype=torch.float32)
        if not (isinstance(values, Tensor) and isinstance(weights, Tensor) and values.shape == weights.shape):
            raise InputError(
                f"{call} returned {described(values)} and {described(weights)}{name}. A pair must be "
                "(losses, weights) of one shape, or the two numbers (mean, count)."
            )
        if weights.requires_grad:
            raise InputError(f"{call} returned weights with a gradient. Add a further loss to the first.")
        return cls(values, weights)

    def terms(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """The terms of the mean's numerator and denominator, both of one shape."""
        values = self.values.to(dtype)
        if self.weights is None:
            means = values.reshape(len(values), -1).mean(1)
            return means, torch.ones_like(means)
        weights = self.weights.to(dtype)
        return values.where(weights != 0, 0) * weights, weights  # a mean of no positions is NaN

    def totals(self) -> tuple[Tensor, Tensor]:
        weighted, weights = self.terms()
        return weighted.sum(), weights.sum()

    def sample_totals(self) -> Tensor:
        """The same for each sample, in double precision on the CPU: [2,B], or [2,1] for (mean, count)."""
        terms = torch.stack(self.terms(torch.float64)).cpu()
        return terms.reshape(2, len(self.values) if self.values.ndim else 1, -1).sum(2)

    def mean(self) -> Tensor:
        if self.weights is None:
            return self.values.float().mean()
        total, weight = self.totals()
        return total / divisor(weight)


def divisor(weight: Tensor) -> Tensor:
    """A step without a scored position has the gradient 0."""
    return weight.where(weight != 0, 1)


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


class Tracing(TorchFunctionMode):
    """Starts a graph at each unreduced cross-entropy, without one through the model. Use it under no_grad."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor]] = []  # the losses, and where their targets are not ignored

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in CROSS_ENTROPIES or result.shape != args[1].shape:
            return result
        torch.set_grad_enabled(True)
        self.calls.append((result.detach().requires_grad_(), args[1] != kwargs["ignore_index"]))
        return self.calls[-1][0].clone()


def refuse_ignored_targets(losses: Callable[[], Tensor], path: str) -> None:
    """Refuse unweighted losses that use some positions of a cross-entropy, but divide by the count of all."""
    with torch.no_grad(), Tracing() as tracing:
        mean = losses().float().mean()
    for each, has_target in tracing.calls if mean.requires_grad else ():
        (weights,) = torch.autograd.grad(mean, each, retain_graph=True, materialize_grads=True)
        used = weights[has_target & (weights != 0)].float()
        if 0 < len(used) < each.numel() and (used * each.numel() - 1).abs().max() < 1e-4:
            raise InputError(DILUTED.format(path))
