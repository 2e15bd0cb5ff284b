"""What `loss` and `scores` return: a value for each sample or position, or values with their weights."""

from numbers import Real
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ablations.errors import InputError


class Weighted(NamedTuple):
    values: Tensor  # [B] or [B,T]; with weights, of any shape
    weights: Tensor | None = None  # of the same shape. Without them, each sample counts once

    @classmethod
    def checked(cls, returned: object, samples: int, call: str, name: str = "") -> Self:
        if isinstance(returned, tuple | list) and len(returned) == 2:
            values, weights = returned
            if isinstance(values, Tensor) and isinstance(weights, Real):
                weights = values.new_tensor(weights, dtype=torch.float32)
            if (
                not (isinstance(values, Tensor) and isinstance(weights, Tensor))
                or values.shape != weights.shape
            ):
                raise InputError(
                    f"{call} returned {described(values)} and {described(weights)}{name}. A pair must be "
                    "(losses, weights) of one shape, or the two numbers (mean, count)."
                )
            if weights.requires_grad:
                raise InputError(f"{call} returned weights with a gradient. Add a further loss to the first.")
            return cls(values, weights)
        if not (isinstance(returned, Tensor) and returned.ndim in (1, 2) and len(returned) == samples):
            raise InputError(
                f"{call} returned {described(returned)}{name} for {samples} samples. It must be a tensor [B] "
                f"or [B,T], or a pair (losses, weights).{shape_hint(returned)}"
            )
        return cls(returned)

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


def shape_hint(values: object) -> str:
    if not isinstance(values, Tensor):
        return ""
    if values.ndim == 0:
        return ' For a mean over the batch, pass reduction="none", or return (mean, count).'
    if values.ndim > 2:
        return " Average over the other axes."
    return " Put the batch's axis first, as with .view(B, -1)."
