"""Start `additive` at the output scale of `less`, so that a comparison is about the fusion alone.

Deviations depend on the input: measure them in the built model, on a real batch.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from ablations.models.attention import AdditiveAttention, FactorisedAttention, LessAttention
from ablations.models.initialisation import initialise

Forward = Callable[[nn.Module], object]  # runs a model on the batch


def calibrate_fusion(model: nn.Module, forward: Forward, seed: int) -> dict[str, float]:
    """Scale the `auto` blocks of a model that `initialise(model, seed)` has started; return their scales."""
    automatic = [name for name, arm in additive_arms(model).items() if arm.fusion_init_scale == "auto"]
    if not automatic:
        return {}
    targets = fused_deviations(kronecker_twin(model, seed), forward)
    scales = {}

    def rescale(name: str, arm: FactorisedAttention, deviation: float) -> None:
        # The block is scaled before it runs, so the next one sees the input it will have in training.
        if name in automatic and isinstance(arm, AdditiveAttention):
            scales[name] = targets[name] / deviation
            arm.scale_fusion(scales[name])

    visit_fusions(model, forward, rescale)
    return scales


def fused_deviations(model: nn.Module, forward: Forward) -> dict[str, float]:
    """The standard deviation of each factorised block's output before `proj`."""
    deviations: dict[str, float] = {}
    visit_fusions(model, forward, lambda name, _, deviation: deviations.update({name: deviation}))
    return deviations


def kronecker_twin(model: nn.Module, seed: int) -> nn.Module:
    """The same model with `less` in place of `additive`, as that seed starts it."""
    twin = copy.deepcopy(model).cpu()
    for name, arm in additive_arms(twin).items():
        twin.set_submodule(name, LessAttention(arm.dim, arm.num_heads, **arm.branch_options))
    initialise(twin, seed)
    return twin.to(next(model.parameters()).device)


def additive_arms(model: nn.Module) -> dict[str, AdditiveAttention]:
    return {name: module for name, module in model.named_modules() if isinstance(module, AdditiveAttention)}


@torch.no_grad()
def visit_fusions(
    model: nn.Module, forward: Forward, visit: Callable[[str, FactorisedAttention, float], None]
) -> None:
    def before(name: str, arm: FactorisedAttention, arguments: tuple) -> None:
        visit(name, arm, arm.fuse(*arm.branches(*arguments[:3])).std().item())

    with ExitStack() as cleanup:
        cleanup.callback(model.train, model.training)
        for name, module in model.named_modules():
            if isinstance(module, FactorisedAttention):
                cleanup.enter_context(module.register_forward_pre_hook(partial(before, name)))
        forward(model.eval())
