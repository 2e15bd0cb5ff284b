"""What the schemas of all tasks on a grid of bands x patches declare alike. Nothing here imports torch."""

from functools import partial

from ablations.config.schema import Schema
from ablations.operators.settings import ARM_EXEMPT, FUSION_KEYS, SHIPPED_ARMS
from ablations.operators.tiles import own_selector

grid_schema = partial(
    Schema,
    arm_key="attn",
    open_sections=("attn", "data"),
    added={"attn.select": "mean"},
    exempt=ARM_EXEMPT,
    shipped_arms=SHIPPED_ARMS,
    module_key="attn.module",
    own_parts=own_selector,
    mlp_keys=("model.mlp_ratio", "model.dim"),
    baseline="less",
    checks=("Scale", "Structure"),
    check_keys={"Scale": FUSION_KEYS},
    weight_keys=("model.layer_scale",),
    group_keys={"fusion": "fusion_init_scale"},
)
