# One softmax over the whole grid.
_target_: ablations.models.attention.full.FullAttention
qkv_bias: true
qk_norm: false
attn_drop: 0.0
proj_drop: 0.0
