"""A stage's recipe, and the optimiser that follows it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ablations.errors import InputError
from ablations.models.decay import optim_marks

Group = dict[str, Any]  # some parameters, and their settings

MARKS = ("lr", "weight_decay", "betas", "eps")
MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ADAM_UPDATE_SIZE = 0.2  # the usual root mean square of Adam's updates


@dataclass(frozen=True)
class Recipe:
    steps: int
    lr: float
    optimizer: str
    betas: tuple[float, float]
    weight_decay: float
    warmup: float  # a fraction of the steps
    clip: float

    def lr_at(self, step: int, peak: float | None = None) -> float:
        """A linear warm-up to `peak`, by default `lr`, and then a cosine down to 0."""
        warm, peak = round(self.warmup * self.steps), self.lr if peak is None else peak
        if step < warm:
            return peak * (step + 1) / warm
        return peak * (1 + math.cos(math.pi * (step - warm) / (self.steps - warm))) / 2

    def optimizer_for(self, trained: list[nn.Parameter], marked: Iterable[nn.Parameter] = ()) -> Optimizer:
        """Build the optimiser. Matrices decay unless they are `marked`; norms, biases and tokens do not."""
        decaying = {p for p in trained if p.ndim > 1} - set(marked if self.weight_decay else ())
        groups: list[Group] = [{"params": [], "weight_decay": decay} for decay in (self.weight_decay, 0.0)]
        further: dict[str, Group] = {}  # by their settings
        for parameter in trained:
            group = groups[parameter not in decaying]
            # Neither the fused kernel nor Muon takes complex or empty tensors, and marks are meant for AdamW.
            if (marks := checked_marks(parameter)) or parameter.is_complex() or not parameter.numel():
                settings = {"weight_decay": group["weight_decay"], "fused": False} | marks
                group = further.setdefault(str(settings), {"params": [], **settings})
            group["params"].append(parameter)
        kind = Muon if self.optimizer == "muon" else torch.optim.AdamW
        return kind([*groups, *further.values()], lr=self.lr, betas=self.betas, fused=True)


def checked_marks(parameter: nn.Parameter) -> dict[str, Any]:
    if unknown := (marks := optim_marks(parameter)).keys() - set(MARKS):
        raise InputError(f"A parameter's _optim sets {min(unknown)}. It may set {', '.join(MARKS)}.")
    if parameter.layout != torch.strided:
        raise InputError("AdamW takes no sparse parameters. Write optimizer(model, lr) (docs/own-model.md).")
    return marks


class Combined(Optimizer):
    """A user's optimisers as the one that Lightning steps. It calls the closure, which theirs may ignore."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self.parts, self.defaults, self.state = parts, {}, defaultdict(dict)

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for part in self.parts:
            part.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(state)


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum (Jordan et al., 2024) for matrices, and AdamW for the rest.

    Lightning steps one optimiser, and torch's own Muon takes only matrices, one by one.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            matrices = [p for p in group["params"] if p.ndim > 1 and p.grad is not None]
            if group["fused"] and matrices:
                self.update(matrices, group["lr"], group["weight_decay"])
        super().step()
        return loss

    @torch.no_grad()
    def update(self, matrices: list[Any], lr: float, decay: float) -> None:
        by_shape, gradients, momenta = defaultdict(list), [], []
        for index, matrix in enumerate(matrices):
            if not self.state[matrix]:  # AdamW wants a `step` in every state that it loads
                self.state[matrix] = {"step": torch.zeros(()), "momentum": torch.zeros_like(matrix)}
            by_shape[matrix.shape].append(index)
            momenta.append(self.state[matrix]["momentum"])
            gradients.append(matrix.grad)
            matrix.grad = None  # so that AdamW passes it over
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        directions = torch._foreach_lerp(gradients, momenta, MOMENTUM)
        torch._foreach_mul_(matrices, 1 - lr * decay)
        for shape, indices in by_shape.items():
            # A convolution's weight has a row for each output.
            stacked = torch.stack([directions[index] for index in indices]).flatten(2)
            size = ADAM_UPDATE_SIZE * max(stacked.shape[1:]) ** 0.5
            updates = orthogonalised(stacked).contiguous().view(-1, *shape)  # foreach needs equal strides
            torch._foreach_sub_([matrices[index] for index in indices], updates.unbind(), alpha=lr * size)


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n,rows,columns], with every singular value moved close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
