"""The infill task's settings and metrics. Nothing here imports torch."""

from collections.abc import Collection

from ablations.config.glossary import Glossary, Measure
from ablations.config.keys import Values
from ablations.config.rules import COUNT, NULL, number, one_of
from ablations.data.settings import IMAGE_KEYS, IMAGE_RULES
from ablations.errors import InputError
from ablations.operators.settings import CELL_RULES, grid_schema, resolve_arm, unused_by_arm

CUBES = (
    "ablations.data.indian_pines.indian_pines",
    "ablations.data.scene.scene_from_files",
    "ablations.data.chips.Chips",
)
LABEL_FILES = ("labels", "train_labels", "test_labels")
# The data's settings that only the spectral task reads, and why this one does not.
NOT_READ = {
    **dict.fromkeys(
        [*LABEL_FILES, *(f"{key}_variable" for key in LABEL_FILES), "unlabelled"],
        "task=infill needs no labels",
    ),
    "train_bands": "task=infill draws from all bands",
}
MOSAIC = "finetune.mosaic"  # data=chips turns it off, for the spectral task
RULES = {
    **CELL_RULES,
    "model.patch_size": COUNT,
    "infill": {
        "hide": one_of("cells", "bands", "patches"),
        "share": number(lambda fraction: 0 < fraction < 1, "above 0 and below 1"),
        "bands": COUNT | one_of("auto"),
    },
    "data": IMAGE_RULES,
    MOSAIC: COUNT | NULL,
}


def settle(values: Values, overridden: Collection[str]) -> None:
    data, patch_size = values["data"], values["model"]["patch_size"]
    if data.get("_target_") not in CUBES:
        raise InputError("task=infill masks parts of a cube. Set data=indian_pines, scene or chips.")
    if (window := data["window"]) % patch_size:
        raise InputError(f"model.patch_size={patch_size} does not divide data.window={window}. Change one.")
    # Labels that a data file of the user's names stay, so that the run can say that it leaves them out.
    for key in NOT_READ:
        if key not in LABEL_FILES or not data.get(key):
            data.pop(key, None)
    values["finetune"].pop("mosaic", None)
    resolve_arm(values)


def unused(values: Values, interpolated: Collection[str]) -> dict[str, str]:
    of_data = {f"data.{key}": reason for key, reason in NOT_READ.items()}
    return unused_by_arm(values, interpolated) | of_data | {MOSAIC: "task=infill trains on whole windows"}


SCHEMA = grid_schema(
    glossary=Glossary(
        measures={
            "mse": Measure("mean squared error", "min", margin=0.005),
            "mass_recall": Measure("mass recall", "max"),
        },
        stages={"finetune": "Training"},
        groups={
            "infill.hide=cells": "dead or noisy pixels",
            "infill.hide=bands": "a sensor with fewer bands",
            "infill.hide=patches": "cloud",
        },
    ),
    rules=RULES,
    settle=settle,
    unused=unused,
    fingerprinted=IMAGE_KEYS,
    sweep="infill",
    batch_keys=("infill", "model.patch_size"),
)
