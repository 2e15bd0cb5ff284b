"""Do `additive` and `sparse` start and behave as their definitions say?"""

import copy

import torch

from ablations.models.attention import AdditiveAttention, FullAttention, GridAttention, SparseAttention
from ablations.models.spectral.calibration import Forward, fused_deviations, kronecker_twin
from ablations.store.study import Check, Outcome

SCALE_TOLERANCE = 0.1
STRUCTURE_TOLERANCE = 1e-4
BANDS, PATCH_GRID = 5, (3, 4)


def structure_checks(arm: GridAttention) -> list[Check]:
    if isinstance(arm, AdditiveAttention):
        return [additive_structure(arm)]
    return [sparse_structure(arm)] if isinstance(arm, SparseAttention) else []


def scale_checks(network: torch.nn.Module, forward: Forward, arm: GridAttention, seed: int) -> list[Check]:
    return [scale_check(network, forward, arm, seed)] if isinstance(arm, AdditiveAttention) else []


def scale_check(network: torch.nn.Module, forward: Forward, arm: AdditiveAttention, seed: int) -> Check:
    if arm.channel_head_dim * arm.spatial_head_dim != arm.head_dim:
        return Check(
            "Scale", "warning", "less cannot be built at these branch widths, so nothing was compared."
        )
    ours = fused_deviations(network, forward)
    theirs = fused_deviations(kronecker_twin(network, seed), forward)
    ratios = [ours[name] / theirs[name] for name in ours]
    close = all(abs(ratio - 1) <= SCALE_TOLERANCE for ratio in ratios)
    outcome: Outcome = "passed" if close else "failed" if arm.fusion_init_scale == "auto" else "warning"
    return Check(
        "Scale",
        outcome,
        f"its blocks start with {min(ratios):.2f} to {max(ratios):.2f} times the deviation of less.",
    )


@torch.no_grad()
def additive_structure(arm: AdditiveAttention) -> Check:
    arm = copy.deepcopy(arm).cpu().eval()
    for parameter in arm.P_c.parameters():
        parameter.zero_()
    output = arm(random_grid(arm.dim))
    return structure_check(output, output[:, :1], "with P_c zeroed, the output", "the same for all bands")


@torch.no_grad()
def sparse_structure(arm: SparseAttention) -> Check:
    arm = copy.deepcopy(arm).cpu().eval()
    grid = random_grid(arm.dim)
    arm.topk, arm.backend = grid.shape[1] * grid.shape[2], "auto"
    qk_norm = not isinstance(arm.q_norm, torch.nn.Identity)
    full = FullAttention(arm.dim, arm.num_heads, qkv_bias=arm.qkv.bias is not None, qk_norm=qk_norm)
    full.load_state_dict(arm.state_dict())
    return structure_check(
        arm(grid, patch_grid=PATCH_GRID), full(grid), "with every tile, the output", "that of full"
    )


def structure_check(found: torch.Tensor, expected: torch.Tensor, subject: str, claim: str) -> Check:
    holds = (found - expected).norm() <= STRUCTURE_TOLERANCE * found.norm()
    return Check(
        "Structure", "passed" if holds else "failed", f"{subject} is {'' if holds else 'not '}{claim}."
    )


def random_grid(dim: int) -> torch.Tensor:
    patches = PATCH_GRID[0] * PATCH_GRID[1]
    return torch.randn(2, BANDS + 1, patches + 1, dim, generator=torch.Generator().manual_seed(0))
