"""The Scale and Structure checks: whether `additive` and `sparse` behave as their definitions say."""

import copy

import torch

from ablations.models.attention import AdditiveAttention, FullAttention, GridAttention, SparseAttention
from ablations.models.spectral.calibration import Forward, fused_stds, kronecker_twin
from ablations.store.study import Check, Outcome

SCALE_TOLERANCE = 0.1
STRUCTURE_TOLERANCE = 1e-4
BANDS, ROWS, COLUMNS = 5, 3, 4


def scale_checks(network: torch.nn.Module, forward: Forward, arm: GridAttention, seed: int) -> list[Check]:
    if not isinstance(arm, AdditiveAttention):
        return []
    if arm.channel_head_dim * arm.spatial_head_dim != arm.head_dim:
        return [Check("Scale", "warning", "less cannot have these branch widths, so nothing was compared.")]
    ours = fused_stds(network, forward)
    theirs = fused_stds(kronecker_twin(network, seed), forward)
    ratios = [ours[name] / theirs[name] for name in ours]
    close = all(abs(ratio - 1) <= SCALE_TOLERANCE for ratio in ratios)
    outcome: Outcome = "passed" if close else "failed" if arm.fusion_init_scale == "auto" else "warning"
    span = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [Check("Scale", outcome, f"its blocks start with {span} times the standard deviation of less.")]


@torch.no_grad()
def structure_checks(arm: GridAttention) -> list[Check]:
    if not isinstance(arm, AdditiveAttention | SparseAttention):
        return []
    arm = copy.deepcopy(arm).cpu().eval()
    grid = torch.randn(2, BANDS + 1, ROWS * COLUMNS + 1, arm.dim, generator=torch.Generator().manual_seed(0))
    if isinstance(arm, AdditiveAttention):
        for parameter in arm.P_c.parameters():
            parameter.zero_()
        found = arm(grid)
        expected, claim = found[:, :1], "with P_c zeroed, the output {} the same for all bands."
    else:
        arm.topk, arm.backend = grid.shape[1] * grid.shape[2], "auto"
        qk_norm = not isinstance(arm.q_norm, torch.nn.Identity)
        full = FullAttention(arm.dim, arm.num_heads, qkv_bias=arm.qkv.bias is not None, qk_norm=qk_norm)
        full.load_state_dict(arm.state_dict())
        found = arm(grid, patch_grid=(ROWS, COLUMNS))
        expected, claim = full(grid), "with every tile, the output {} that of full."
    holds = (found - expected).norm() <= STRUCTURE_TOLERANCE * found.norm()
    return [Check("Structure", "passed" if holds else "failed", claim.format("is" if holds else "is not"))]
