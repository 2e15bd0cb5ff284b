# Attention among the bands of each patch.
_target_: ablations.models.attention.bands.BandAttention
qkv_bias: true
qk_norm: false
attn_drop: 0.0
proj_drop: 0.0
