"""The settings of the group `attn`, and of the positions that its arms get. Nothing here imports torch."""

import re
from collections.abc import Collection
from functools import partial

from ablations.config.keys import Values, flatten
from ablations.config.rules import (
    BELOW_ONE,
    COUNT,
    NOT_NEGATIVE,
    NULL,
    POSITIVE,
    SWITCH,
    Rule,
    list_of,
    one_of,
)
from ablations.config.schema import Schema
from ablations.errors import InputError
from ablations.operators.tiles import TILE_RULES, custom_selector, exempt_tiles, resolve_tiles, unused_tiles

BUILT_IN_ARMS = {
    name: f"ablations.models.attention.{name}.{kind}"
    for name, kind in {
        "less": "LessAttention",
        "full": "FullAttention",
        "additive": "AdditiveAttention",
        "sparse": "SparseAttention",
        "none": "NoMixing",
        "mean": "MeanMixing",
        "bands": "BandAttention",
        "patches": "PatchAttention",
        "axial": "AxialAttention",
        "linear": "LinearAttention",
    }.items()
}

IMPORT_PATH = re.compile(r"\w+([.:]\w+)+(?<!\.py)")  # and not a file's name
SCALE = one_of("auto") | NOT_NEGATIVE
FUSION_KEYS = ("fusion", "fusion_init_scale")
WIDTHS = dict.fromkeys(["dim", "depth", "num_heads"], COUNT)
POSITION_RULES = {
    "positions": one_of("rotary", "absolute"),
    "rope_base": POSITIVE,
    "rope_period": POSITIVE | NULL,
    "wavelength_range_nm": list_of(
        POSITIVE, "[low,high], both above 0", lambda r: len(r) == 2 and r[0] < r[1]
    ),
    "wavelength_code": NOT_NEGATIVE,
}
ARM_RULES = {
    "fusion_init_scale": SCALE,
    "attn": {
        **dict.fromkeys(["channel_head_dim", "rank"], COUNT),
        **dict.fromkeys(["skip_pool", "qkv_bias", "qk_norm"], SWITCH),
        **dict.fromkeys(["attn_drop", "proj_drop"], BELOW_ONE),
        "spatial_head_dim": COUNT | NULL,
        "fusion_init_scale": SCALE,
        "module": Rule(
            lambda path: isinstance(path, str) and bool(IMPORT_PATH.fullmatch(path)),
            "the import path of a class, such as mine.Gated for the class Gated in mine.py",
        ),
        "over": one_of("grid", "bands", "patches", "axial"),
        "interface": Rule(lambda version: version in (1, 2), "1 or 2"),
    },
    "ltm": TILE_RULES,
}
CELL_RULES = {  # of a task with one stage, whose model is a `CellTransformer`
    **ARM_RULES,
    "task.stages": Rule(lambda stages: stages == ["finetune"], "[finetune]"),
    "model": {
        **WIDTHS,
        **POSITION_RULES,
        "mlp_ratio": POSITIVE,
        "layer_scale": POSITIVE | NULL,
        "drop_path": BELOW_ONE,
    },
}
ARM_EXEMPT = exempt_tiles("attn") | {
    "fusion_init_scale": "the arms that use it repeat it in their own section"
}


def resolve_arm(values: Values) -> None:
    if values["attn"].get("_target_") in BUILT_IN_ARMS.values():
        values["attn"].pop("options", None)  # added for a mixer in the same study
    options = values["attn"].get("options") if "module" in values["attn"] else None
    if not isinstance(options, dict | None) or any("_target_" in key for key in flatten(options or {})):
        raise InputError("attn.options takes plain values by name, such as +attn.options.kernel=3.")
    resolve_tiles(values)


def unused_by_arm(values: Values, interpolated: Collection[str]) -> dict[str, str]:
    arm = f"attn={values['arm']}"
    found = unused_tiles(arm, interpolated)
    if "fusion_init_scale" not in interpolated:
        found |= dict.fromkeys(FUSION_KEYS, f"{arm} has no additive fusion")
    if "options" not in values["attn"]:
        found["attn.options"] = f"{arm} is no mixer"
    return found


grid_schema = partial(
    Schema,
    arm_key="attn",
    open_sections=("attn", "data"),
    added={"attn.select": "mean"},
    exempt=ARM_EXEMPT,
    shipped_arms=BUILT_IN_ARMS,
    module_key="attn.module",
    own_parts=custom_selector,
    mlp_keys=("model.mlp_ratio", "model.dim"),
    baseline="less",
    checks=("Scale", "Structure"),
    check_keys={"Scale": FUSION_KEYS},
    weight_keys=("model.layer_scale",),
    group_keys={"fusion": "fusion_init_scale"},
)
