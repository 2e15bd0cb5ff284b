"""Start `additive` at the output scale of `less`, so that a comparison is about the fusion alone.

Standard deviations depend on the input: measure them in the built model, on a real batch.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ablations.models.attention import AdditiveAttention, FactorisedAttention, LessAttention
from ablations.models.initialisation import initialise

Forward = Callable[[nn.Module], object]  # runs a model on the batch


def calibrate_fusion(model: nn.Module, forward: Forward, seed: int) -> dict[str, float]:
    """Scale the `auto` blocks of a model after `initialise(model, seed)`, and return their scales."""
    automatic = [name for name, arm in additive_arms(model).items() if arm.fusion_init_scale == "auto"]
    if not automatic:
        return {}
    of_twin = fused_stds(kronecker_twin(model, seed), forward)
    unscaled = fused_stds(model, forward, {name: of_twin[name] for name in automatic})
    return {name: of_twin[name] / unscaled[name] for name in unscaled if name in automatic}


@torch.no_grad()
def fused_stds(
    model: nn.Module, forward: Forward, scale_to: Mapping[str, float] | None = None
) -> dict[str, float]:
    """The standard deviation of each factorised block's output before `proj`, and before any scaling."""
    stds = {}

    def measure(name: str, arm: Any, arguments: tuple) -> None:
        stds[name] = arm.fuse(*arm.branches(*arguments[:3])).std().item()
        # The block is scaled before it runs, so the next one sees the input it will have in training.
        if scale_to and name in scale_to:
            arm.scale_fusion(scale_to[name] / stds[name])

    with ExitStack() as cleanup:
        cleanup.callback(model.train, model.training)
        for name, module in model.named_modules():
            if isinstance(module, FactorisedAttention):
                cleanup.enter_context(module.register_forward_pre_hook(partial(measure, name)))
        forward(model.eval())
    return stds


def kronecker_twin(model: nn.Module, seed: int) -> nn.Module:
    """The same model with `less` in place of `additive`, as that seed initialises it."""
    twin = copy.deepcopy(model).cpu()
    for name, arm in additive_arms(twin).items():
        twin.set_submodule(name, LessAttention(arm.dim, arm.num_heads, **arm.branch_options))
    initialise(twin, seed)
    return twin.to(next(model.parameters()).device)


def additive_arms(model: nn.Module) -> dict[str, AdditiveAttention]:
    return {name: module for name, module in model.named_modules() if isinstance(module, AdditiveAttention)}
