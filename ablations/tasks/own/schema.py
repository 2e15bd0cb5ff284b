"""The settings and measures of `task=own`. Nothing here imports torch."""

import re
from collections.abc import Collection

from ablations.config.glossary import Direction, Glossary, Measure
from ablations.config.keys import Values
from ablations.config.rules import SWITCH, TEXT, Rule, list_of
from ablations.config.schema import Schema
from ablations.errors import InputError

# Words in the name of a score that leave no doubt about it. Any other needs `plan.direction`.
BETTER: dict[Direction, set[str]] = {
    "max": {"accuracy", "acc", "top1", "top5", "f1", "iou", "miou", "dice", "psnr", "ssim", "reward"},
    "min": {"loss", "error", "err", "mse", "mae", "nll", "perplexity", "ppl", "bits", "bpc", "bpb"},
}
TESTS = list_of(
    Rule(lambda name: isinstance(name, str) and bool(re.fullmatch(r"[\w-]+", name)), "a name"),
    "a list of different names besides train, val and test, such as [long]",
    lambda names: len(set(names) - {"train", "val", "test"}) == len(names),
)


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
    rules={"own": {"module": TEXT, "tests": TESTS, "allow_leaks": SWITCH, "allow_lookahead": SWITCH}},
    open_sections=("own.options",),
    settle=settle,
    unused=unused,
    exempt={
        **dict.fromkeys(["own.allow_leaks", "own.allow_lookahead"], "it decides whether a study may start"),
        "own.tests": "the data that it gives is hashed for the run, and changes no stage",
    },
    code_keys=("own.module",),
    weight_keys=("own.options",),
)
