# Attention among the patches of each band.
_target_: ablations.models.attention.patches.PatchAttention
qkv_bias: true
qk_norm: false
attn_drop: 0.0
proj_drop: 0.0
