"""The synthetic task's settings and metrics. Nothing here imports torch."""

from collections.abc import Collection

from ablations.config.glossary import Glossary, Measure
from ablations.config.keys import Values
from ablations.config.rules import COUNT, SWITCH, one_of, whole
from ablations.errors import InputError
from ablations.operators.settings import ARM_EXEMPT, CELL_RULES, grid_schema, resolve_arm, unused_by_arm

SKILLS = "ablations.tasks.synthetic.skills"
NEEDS_SKILL = "task=synthetic generates its grids. Set data=recall, shift or parity."
MAX_FEATURES = 2**22  # in one grid
RULES = {
    **CELL_RULES,
    "model.bare": SWITCH | one_of("auto"),
    "data": {"bands": whole(2), "patches": COUNT, "symbols": whole(2)},
}


def settle(values: Values, overridden: Collection[str]) -> None:
    data, model = values["data"], values["model"]
    if not {"bands", "patches"} <= data.keys():
        raise InputError(NEEDS_SKILL)
    if data["bands"] * data["patches"] * (2 * data["bands"] + data.get("symbols", 0)) > MAX_FEATURES:
        raise InputError(f"A grid exceeds {MAX_FEATURES:,} numbers. Lower data.bands, patches or symbols.")
    if model["bare"] == "auto":
        model["bare"] = data["_target_"] == f"{SKILLS}.Parity"
    if model["bare"]:
        model |= {"depth": 1, "mlp_ratio": 0}
    resolve_arm(values)


def unused(values: Values, interpolated: Collection[str]) -> dict[str, str]:
    fixed = ["model.depth", "model.mlp_ratio"] if values["model"]["bare"] else []
    reason = "the bare model has one block and no MLP (model.bare=false gives the usual one)"
    return unused_by_arm(values, interpolated) | dict.fromkeys(fixed, reason)


def cautions(values: Values) -> list[str]:
    if not values["model"]["bare"]:
        return []
    skill = values["data"]["_target_"].rpartition(".")[2].lower()
    return [
        f"data={skill} uses a bare model: one block, with no MLP or final norm. An MLP can form the product "
        "that an operator lacks, and so close the gap; model.bare=false shows that."
    ]


SCHEMA = grid_schema(
    glossary=Glossary(
        measures={
            "accuracy": Measure("accuracy", "max"),
            "mass_recall": Measure("mass recall", "max"),
            "loss": Measure("loss", "min"),
        },
        stages={"finetune": "Training"},
        groups={
            "data=recall": "look-up by content",
            "data=shift": "look-up by position",
            "data=parity": "product of both axes",
        },
    ),
    rules=RULES,
    settle=settle,
    unused=unused,
    cautions=cautions,
    exempt=ARM_EXEMPT | {"task.name": "it is hashed as `task`"},
    sweep="synthetic",
)
