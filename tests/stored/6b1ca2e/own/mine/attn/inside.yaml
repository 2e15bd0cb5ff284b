_target_: models.attention.inside.Tempered
qkv_bias: true
proj_drop: 0.0
