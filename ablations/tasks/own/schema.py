"""The settings and measures of `task=own`. Nothing here imports torch."""

import re
from collections.abc import Collection

from ablations.config.glossary import Direction, Glossary, Measure
from ablations.config.rules import SWITCH, TEXT
from ablations.config.schema import Schema, Values
from ablations.errors import InputError

# Words in the name of a score that leave no doubt about it. Any other needs `plan.direction`.
BETTER: dict[Direction, set[str]] = {
    "max": {"accuracy", "acc", "top1", "top5", "f1", "iou", "miou", "dice", "psnr", "ssim", "reward"},
    "min": {"loss", "error", "err", "mse", "mae", "nll", "perplexity", "ppl", "bits", "bpc", "bpb"},
}


def direction_of(score: str) -> Direction | None:
    found = [way for way, words in BETTER.items() if words & set(re.split(r"[\W_]", score.lower()))]
    return found[0] if len(found) == 1 else None


def settle(values: Values, overridden: Collection[str]) -> None:
    own = values["own"]
    module = own["module"].removeprefix("./").removesuffix(".py").replace("/", ".")
    if not all(re.fullmatch(r"[\w-]+", part) for part in module.split(".")):
        raise InputError(
            f"own.module={own['module']} names no module. Give one that is installed or lies under the "
            "current folder, such as lm or experiments/lm.py."
        )
    if not isinstance(own["options"], dict):
        raise InputError("own.options is a section, not one value. Add a key: +own.options.NAME=VALUE.")
    own["module"] = values["arm"] = module


def unused(values: Values, interpolated: Collection[str]) -> dict[str, str]:
    return {
        "trainer.activation_checkpointing": "with task=own, your model calls torch.utils.checkpoint itself"
    }


SCHEMA = Schema(
    arm_key="own.module",
    glossary=Glossary({"loss": Measure("loss", "min")}, stages={"fit": "Training"}),
    rules={"own": {"module": TEXT, "allow_leaks": SWITCH}},
    open_sections=("own.options",),
    settle=settle,
    unused=unused,
    exempt={"own.allow_leaks": "it only decides whether a study may start"},
    code_keys=("own.module",),
    weight_keys=("own.options",),
)
