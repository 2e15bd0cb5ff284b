"""Arms A and C exactly as their formulas read: the reference for the fast forms."""

import torch

from ablations.models.attention import LessAttention


def rotated(u, sin, cos):
    """u is [B,h,r,L+1,w]; index 0 stays."""
    first, second = u[..., 1:, :].chunk(2, -1)
    turned = u[..., 1:, :] * cos[:, None, None] + torch.cat([-second, first], -1) * sin[:, None, None]
    return torch.cat([u[..., :1, :], turned.to(u.dtype)], -2)


def pool(module, z):
    """[B,R,L,w] -> [B,R,w], with a key and a value for every element."""
    if module is None:
        return z[:, :, 0]
    q = module.q_norm(module.q(z[:, :, 0]).unflatten(-1, (module.heads, -1)))
    k, v = module.kv(z).unflatten(-1, (2, module.heads, -1)).unbind(-3)
    scores = torch.einsum("brhf,brlhf->brhl", q, module.k_norm(k)) / q.shape[-1] ** 0.5
    pooled = torch.einsum("brhl,brlhf->brhf", module.attn_drop(scores.softmax(-1)), v)
    return module.proj_drop(module.proj(pooled.flatten(-2)))


def attend(module, z, angles, mask):
    q, k = module.qk(z).unflatten(-1, (2, module.heads, module.rank, -1)).permute(2, 0, 3, 4, 1, 5)
    v = module.v(z).unflatten(-1, (module.heads, module.rank, -1)).permute(0, 2, 3, 1, 4)
    if angles:
        q, k = rotated(q, *angles), rotated(k, *angles)
    scores = module.q_norm(q) @ module.k_norm(k).mT / q.shape[-1] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v


def literal_forward(arm, x, spatial_mask=None, rope=None, patch_grid=None):
    narrow = arm.low_dim_pool
    rows, columns = narrow.channel_linear(x), narrow.spatial_linear(x).transpose(1, 2)
    bands = rows[:, :, 0] + pool(narrow.channel_pool, narrow.channel_norm(rows))
    patches = columns[:, :, 0] + pool(narrow.spatial_pool, narrow.spatial_norm(columns))
    u = attend(arm.channel_branch, arm.channel_norm(bands), rope and rope[2:], None)
    v = attend(arm.spatial_branch, arm.spatial_norm(patches), rope and rope[:2], spatial_mask)
    if isinstance(arm, LessAttention):
        fused = (u[:, :, :, :, None, :, None] * v[:, :, :, None, :, None, :]).flatten(-2).mean(2)
    else:
        fused = arm.P_c(u.mean(2))[:, :, :, None] + arm.P_s(v.mean(2))[:, :, None]
    return arm.proj_drop(arm.proj(fused.permute(0, 2, 3, 1, 4).flatten(3)))
