# Full attention, limited to the top-k tiles.
_target_: ablations.models.attention.sparse.SparseAttention
topk: ${ltm.topk}
tile: ${ltm.tile}
select: ${oc.select:ltm.select,mean}
backend: ${ltm.backend}
qkv_bias: true
qk_norm: false
attn_drop: 0.0
proj_drop: 0.0
