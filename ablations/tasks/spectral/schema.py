"""The spectral task's settings and metrics. Nothing here imports torch."""

from collections.abc import Collection
from pathlib import Path

from ablations.config.glossary import Glossary, Measure, Subset
from ablations.config.keys import Values, assign, flatten
from ablations.config.rules import (
    BELOW_ONE,
    COUNT,
    NOT_NEGATIVE,
    NULL,
    PATH,
    POSITIVE,
    SWITCH,
    TEXT,
    Rule,
    list_of,
    number,
    one_of,
    whole,
)
from ablations.data.settings import FILES, IMAGE_KEYS, IMAGE_RULES
from ablations.errors import InputError
from ablations.operators.settings import (
    ARM_EXEMPT,
    CELL_RULES,
    FUSION_KEYS,
    POSITION_RULES,
    WIDTHS,
    grid_schema,
    resolve_arm,
    unused_by_arm,
)

STAGES = {"pretrain": "Pretraining", "finetune": "Fine-tuning"}
# How an encoder reads its input. With `init_from`, the checkpoint sets these.
CONVENTIONS = {
    **POSITION_RULES,
    "attention_radius_m": NOT_NEGATIVE | NULL,
    "input_scaling": one_of("standard", "clipped"),
}
CUTTING = ("window", "block", "gap", "split_seed", "unlabelled", "task", "quadrants")
FRACTION = number(lambda value: 0 < value <= 1, "above 0 and at most 1")
SAMPLING = {
    "band_share": list_of(FRACTION, "[low,high] within (0,1]", lambda r: len(r) == 2 and r[0] <= r[1]),
    "random_crops": SWITCH,
    "flips": SWITCH,
    "mosaic": COUNT | NULL,
}
MASKING = {"hidden_bands": BELOW_ONE, "hidden_patches": BELOW_ONE}
RULES = {
    **CELL_RULES,
    "task.stages": Rule(lambda stages: stages == list(STAGES), "[pretrain,finetune]"),
    "init_from": PATH | NULL,
    "pretrain": SAMPLING | MASKING | {"steps": whole(0) | NULL},
    "finetune": {
        **SAMPLING,
        "readout": one_of("mean", "cls"),
        "head": one_of("linear", "conv") | NULL,
        "norm_pieces": COUNT | NULL,
        "dropout": SWITCH | NULL,
        "freeze_encoder": SWITCH,
    },
    **flatten({"model": CONVENTIONS | {"patch_size": COUNT, "mlp_drop": BELOW_ONE | NULL}}),
    "decoder": WIDTHS,
    "data": {
        **IMAGE_RULES,
        "quadrants": SWITCH | NULL,
        "statistics": Rule(TEXT.accepts, "pretraining, or a file") | NULL,
        "cache": PATH | NULL,
        "cache_gb": POSITIVE | NULL,
    },
}
# Settings that were added later -> their old behaviour, which is stored as null to keep folders' names.
AS_NULL = {
    "finetune.head": "linear",
    "finetune.dropout": True,
    "model.mlp_drop": 0,
    "data.quadrants": False,
    "data.train_bands": "id",
}


def settle(values: Values, overridden: Collection[str]) -> None:
    if values.get("init_from"):
        if "pretrain.steps" in overridden and values["pretrain"]["steps"] != 0:
            raise InputError("init_from replaces pretraining. Leave out pretrain.steps, or init_from.")
        values["pretrain"]["steps"] = 0
    resolve_arm(values)
    for key, value in flatten(values).items():
        if key in AS_NULL and value == AS_NULL[key]:
            assign(values, key, None)
    if (statistics := values["data"].get("statistics")) not in (None, "pretraining"):
        values["data"]["statistics"] = str(Path(statistics).expanduser().absolute())
    finetune = values["finetune"]
    count, batch_size = finetune.get("norm_pieces") or 1, finetune["batch_size"]
    if count == 1 or finetune.get("head") != "conv":
        finetune["norm_pieces"] = None
    elif batch_size % min(count, batch_size):
        raise InputError(f"finetune.norm_pieces={count} must divide finetune.batch_size={batch_size}.")


def has_labels(values: Values) -> bool:
    data = values.get("data", {})
    return bool(data.get("labels", True) or data.get("train_labels"))


def unused(values: Values, interpolated: Collection[str]) -> dict[str, str]:
    found = unused_by_arm(values, interpolated)
    if values.get("init_from"):
        settled = [*FUSION_KEYS, "attn.fusion_init_scale", *(f"model.{name}" for name in CONVENTIONS)]
        found |= dict.fromkeys(settled, "the checkpoint in init_from settles it")
    if values["pretrain"]["steps"] == 0:
        skipped = ["decoder", *(f"pretrain.{key}" for key in values["pretrain"] if key != "steps")]
        found |= dict.fromkeys(skipped, "pretraining is skipped")
    if values["finetune"].get("head") != "conv":
        found["finetune.norm_pieces"] = "only finetune.head=conv has a BatchNorm"
    if values["data"].get("task") == "enmap_corine":
        found["finetune.head"] = found["finetune.norm_pieces"] = "enmap_corine has no class map to predict"
    else:
        found["data.quadrants"] = "only enmap_corine has samples of another kind"
    if values["data"].get("train_labels"):
        found |= dict.fromkeys(["data.block", "data.gap"], "fixed masks take the place of blocks")
    if not has_labels(values):
        found["finetune"] = "without data.labels there is no fine-tuning"
    return found


def cautions(values: Values) -> list[str]:
    flat = flatten(values)
    skipped = {"pretrain": flat.get("pretrain.steps") == 0, "finetune": not has_labels(values)}
    return [
        f"{title} uses mosaics of unrelated crops, so an arm can gain little from mixing patches. "
        f"{stage}.mosaic=null trains on whole windows."
        for stage, title in STAGES.items()
        if not skipped[stage] and 0 < (flat.get(f"{stage}.mosaic") or 0) < flat.get("data.window", 0)
    ]


def other_data(trained: Values, given: Values, named: Collection[str]) -> Values:
    """The settings of other data for `eval.py`, cut up as the run's was unless overrides say otherwise."""
    cutting = CUTTING if given["_target_"] == trained["_target_"] else ["window"]
    inherited = trained.keys() & given.keys() & {*cutting, "train_bands"}
    stated = {key: given[key] for key in given if given[key] is not None or key not in FILES or key in named}
    return stated | {key: trained[key] for key in inherited if key not in named}


SCHEMA = grid_schema(
    glossary=Glossary(
        measures={
            "miou": Measure("mIoU", "max"),
            "oa": Measure("accuracy", "max"),
            "aa": Measure("average accuracy", "max"),
            "kappa": Measure("kappa", "max"),
            "map": Measure("mAP", "max"),
            "mass_recall": Measure("mass recall", "max"),
            "loss": Measure("loss", "min"),
        },
        subsets={
            name: Subset("band set", f"{word} bands", word)
            for name, word in {"id": "training", "shift": "shifted", "unseen": "unseen", "all": "all"}.items()
        },
        stages=STAGES,
    ),
    rules=RULES,
    settle=settle,
    unused=unused,
    cautions=cautions,
    exempt={
        **ARM_EXEMPT,
        "task.name": "no other task has these sections",
        "init_from": "its weights are hashed",
        "data.train_bands": "it is hashed as `train_bands`",
    },
    fingerprinted=IMAGE_KEYS,
    stage_of={"decoder": "pretrain"},
    sweep="abc",
    first_sweep="infill",
    batch_keys=(
        *(f"{stage}.{key}" for stage in STAGES for key in SAMPLING | MASKING),
        *("pretrain.steps", "init_from", "model.patch_size", "model.input_scaling"),
    ),
    weight_keys=("init_from", "model.layer_scale"),
    named_sections=("decoder",),
    eval_rules={
        "wavelength_range_nm": CONVENTIONS["wavelength_range_nm"] | NULL,
        "normalise_by": one_of("run", "data"),
        "sensor": TEXT | NULL,
    },
    other_data=other_data,
)
