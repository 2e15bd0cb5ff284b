_target_: models.attention.full.FullAttention
qkv_bias: false
proj_drop: 0.0
