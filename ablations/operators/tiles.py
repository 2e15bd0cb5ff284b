"""The settings of the group `ltm`, for any task whose arms select tiles. Nothing here imports torch."""

from collections.abc import Collection

from ablations.config.keys import is_under
from ablations.config.rules import COUNT, TEXT, list_of
from ablations.config.schema import Values
from ablations.errors import InputError
from kernels import SELECTORS, check_settings

TILE_RULES = {
    "topk": COUNT,
    "tile": list_of(COUNT, "three positive integers in brackets, such as [1,8,8]", lambda t: len(t) == 3),
    "select": TEXT,
    "backend": TEXT,
}


def exempt_tiles(arm_key: str) -> dict[str, str]:
    repeated = {f"ltm.{key}": "the arms that use it repeat it in their own section" for key in TILE_RULES}
    return repeated | {f"{arm_key}.backend": "all back ends compute the same function"}


def settle_tiles(values: Values, arm_key: str, chunk: int | None = None) -> None:
    try:
        if "ltm" in values:
            check_settings(**values["ltm"], chunk=chunk)
    except ValueError as error:
        raise InputError(str(error)) from error
    # Left to the default, so that the runs and the users' classes from before this key still fit.
    if values[arm_key].get("select") == "mean":
        del values[arm_key]["select"]


def unused_tiles(arm: str, interpolated: Collection[str]) -> dict[str, str]:
    if not any(is_under(key, ["ltm"]) for key in interpolated):
        return {"ltm": f"{arm} selects no tiles"}
    return {} if "ltm.select" in interpolated else {"ltm.select": f"{arm} ranks no tiles"}


def own_selector(arm: Values) -> dict[str, str]:
    select = arm.get("select")
    return (
        {"ltm.select": select}
        if "topk" in arm and isinstance(select, str) and select not in SELECTORS
        else {}
    )
