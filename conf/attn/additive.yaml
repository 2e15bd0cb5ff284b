# Additive fusion.
_target_: ablations.models.attention.additive.AdditiveAttention
fusion_init_scale: ${fusion_init_scale}
channel_head_dim: 4
spatial_head_dim: null # dim / num_heads / channel_head_dim
rank: 1
skip_pool: false
qkv_bias: true
qk_norm: false
attn_drop: 0.0
proj_drop: 0.0
