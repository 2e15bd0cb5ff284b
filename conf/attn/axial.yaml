# Attention among bands, then among patches.
_target_: ablations.models.attention.axial.AxialAttention
qkv_bias: true
qk_norm: false
attn_drop: 0.0
proj_drop: 0.0
