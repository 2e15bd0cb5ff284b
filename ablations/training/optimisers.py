"""A stage's recipe, and the optimiser that follows it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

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
    warmup: float  # a share of the steps
    clip: float

    def lr_at(self, step: int) -> float:
        """A linear warm-up, then a cosine down to 0."""
        warm = round(self.warmup * self.steps)
        if step < warm:
            return self.lr * (step + 1) / warm
        return self.lr * (1 + math.cos(math.pi * (step - warm) / (self.steps - warm))) / 2

    def optimizer_for(
        self, trained: list[nn.Parameter], marked: Iterable[nn.Parameter] = ()
    ) -> torch.optim.Optimizer:
        """Build the optimiser. Matrices decay unless they are `marked`; norms, biases and tokens do not."""
        decaying = {p for p in trained if p.ndim > 1} - set(marked if self.weight_decay else ())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p in decaying], "weight_decay": self.weight_decay},
            {"params": [p for p in trained if p not in decaying], "weight_decay": 0.0},
        ]
        kind = Muon if self.optimizer == "muon" else torch.optim.AdamW
        return kind(groups, lr=self.lr, betas=self.betas, fused=True)


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum (Jordan et al., 2024) for matrices, and AdamW for the rest.

    Lightning steps one optimiser, and torch's own Muon takes only matrices, one by one.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.ndim > 1 and matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
            for matrices in by_shape.values():
                self.update(matrices, group["lr"], group["weight_decay"])
        super().step()
        return loss

    @torch.no_grad()
    def update(self, matrices: list[Any], lr: float, decay: float) -> None:
        directions = []
        for matrix in matrices:
            if not self.state[matrix]:  # AdamW wants a `step` in every state that it loads
                self.state[matrix] = {"step": torch.zeros(()), "momentum": torch.zeros_like(matrix)}
            momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
            directions.append(matrix.grad.lerp(momentum, MOMENTUM))
            matrix.grad = None  # so that AdamW passes it over
        stacked = torch.stack(directions).flatten(2)  # a convolution's weight has a row for each output
        size = ADAM_UPDATE_SIZE * max(stacked.shape[1:]) ** 0.5
        updates = orthogonalised(stacked).unflatten(2, matrices[0].shape[1:])
        for matrix, direction in zip(matrices, updates, strict=True):
            matrix.mul_(1 - lr * decay).sub_(direction, alpha=lr * size)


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
