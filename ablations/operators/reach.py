"""The Head check: whether a head that reads CLS tokens can see the image through the operator."""

import torch

from ablations.models.spectral.transformer import GLOBAL_SUMMARY, Part
from ablations.operators.checks import OperatorUnderTest
from ablations.store.study import Check

FAINTEST = 1e-6  # of a sample's largest gradient. A one-way filter by FFT leaks rounding errors below this


def head_check(subject: OperatorUnderTest, read: Part) -> Check:
    """Follow the gradient of what the head reads, a patch's CLS token or the grid's, back to the image."""
    is_global, depth = read == GLOBAL_SUMMARY, subject.architecture.depth
    grid, samples = subject.grid().requires_grad_(), torch.arange(subject.samples)
    patches = torch.linspace(1, subject.patches, subject.samples).long()  # each sample tries another
    gradient = torch.zeros_like(grid)
    gradient[samples, 0, 0 if is_global else patches] = subject.grid(seed=1)[:, 0, 0]
    for _ in range(depth):
        output = subject.mixed(grid, training=True)  # cuDNN's recurrent layers have no other backward
        gradient = torch.autograd.grad(output + grid, grid, gradient)[0]
        sizes = gradient.norm(dim=-1)  # [B,C,N]
        cells = sizes[:, 1:, 1:].flatten(1) if is_global else sizes[samples, 1:, patches]
        if (cells.amax(1) > FAINTEST * sizes.amax((1, 2))).all():
            return Check("Head", "passed", "the CLS tokens that the head reads see the image.")
    unseen = "the image" if is_global else "its patch"
    remedy = "" if is_global else "Set finetune.readout=mean for all arms. "
    detail = (
        f"a CLS token that the head reads sees nothing of {unseen} through {depth} blocks, so its scores say "
        f"little about the operator. {remedy}CLS tokens come first, where a one-way or short-range mixer "
        "does not reach; it must mix both ways, and attn.over must include the bands."
    )
    return Check("Head", "warning", detail)
