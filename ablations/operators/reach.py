"""Can a head that reads CLS tokens see the image through the operator?"""

import torch

from ablations.models.spectral.transformer import GLOBAL_SUMMARY, Part
from ablations.operators.under_test import SAMPLES, OperatorUnderTest
from ablations.store.study import Check

FAINTEST = 1e-6  # of a sample's largest gradient. A one-way filter by FFT leaks rounding errors below this


def head_check(subject: OperatorUnderTest, read: Part) -> Check:
    """The Head check. `read` is what the head reads: the patches' CLS tokens, or that of the whole grid."""
    whole = read == GLOBAL_SUMMARY
    if sees_cells(subject, whole):
        return Check("Head", "passed", "the CLS tokens that the head reads see the image.")
    blind, remedy = (
        ("the CLS token that the head reads sees nothing of the image", "")
        if whole
        else (
            "a CLS token that the head reads sees nothing of its patch",
            "Set finetune.readout=mean for all arms. ",
        )
    )
    return Check(
        "Head",
        "warning",
        f"{blind} through {subject.architecture.depth} blocks, so its scores say little about the operator. "
        f"{remedy}CLS tokens come first, where a one-way or short-range mixer does not reach; "
        "it must mix both ways, and attn.over must include the bands.",
    )


def sees_cells(subject: OperatorUnderTest, whole: bool) -> bool:
    """Follow the gradient of a CLS token back through the blocks. Each sample tries another patch's."""
    grid, samples = subject.grid().requires_grad_(), torch.arange(SAMPLES)
    columns = torch.zeros_like(samples) if whole else torch.linspace(1, subject.patches, SAMPLES).long()
    gradient = torch.zeros_like(grid)
    gradient[samples, 0, columns] = subject.grid(seed=1)[:, 0, 0]
    for _ in range(subject.architecture.depth):
        output = subject.mixed(grid, training=True)  # cuDNN's recurrent layers have no other backward
        gradient = torch.autograd.grad(output + grid, grid, gradient)[0]
        sizes = gradient.norm(dim=-1)  # [B,C,N]
        cells = sizes[:, 1:, 1:].flatten(1) if whole else sizes[samples, 1:, columns]
        if (cells.amax(1) > FAINTEST * sizes.amax((1, 2))).all():
            return True
    return False
