_target_: tempered.Tempered
qkv_bias: true
proj_drop: 0.0
