"""The settings of the group `ltm`, for any task whose arms select tiles. Nothing here imports torch."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import product

from ablations.config.keys import Values, as_typed, is_under
from ablations.config.rules import COUNT, TEXT, list_of
from ablations.errors import InputError
from ablations.kernels import SELECTORS, check_settings

POORLY_FILLED = 0.75
TILE_RULES = {
    "topk": COUNT,
    "tile": list_of(COUNT, "three positive integers in brackets, such as [1,8,8]", lambda t: len(t) == 3),
    "select": TEXT,
    "backend": TEXT,
}


def exempt_tiles(arm_key: str) -> dict[str, str]:
    repeated = {f"ltm.{key}": "the arms that use it repeat it in their own section" for key in TILE_RULES}
    return repeated | {f"{arm_key}.backend": "all back ends compute the same function"}


def resolve_tiles(values: Values, chunk: int | None = None) -> None:
    try:
        if "ltm" in values:
            check_settings(**values["ltm"], chunk=chunk)
    except ValueError as error:
        raise InputError(str(error)) from error


def unused_tiles(arm: str, interpolated: Collection[str]) -> dict[str, str]:
    if not any(is_under(key, ["ltm"]) for key in interpolated):
        return {"ltm": f"{arm} selects no tiles"}
    return {} if "ltm.select" in interpolated else {"ltm.select": f"{arm} ranks no tiles"}


def custom_selector(arm: Values) -> dict[str, str]:
    select = arm.get("select")
    is_custom = "topk" in arm and isinstance(select, str) and select not in SELECTORS
    return {"ltm.select": str(select)} if is_custom else {}


def padding_notes(grid: Sequence[int], tile: Sequence[int], resize: Callable[[int, int], str]) -> list[str]:
    """A note if padding takes much of the tiles.

    `resize` gives the overrides for so many rows and columns.
    """
    padded = [math.ceil(length / side) * side for length, side in zip(grid, tile, strict=True)]
    if (fill := math.prod(grid) / math.prod(padded)) >= POORLY_FILLED:
        return []
    sides = [[side for side in range(1, length + 1) if length % side == 0] for length in grid]
    sides[0] = [depth for depth in sides[0] if tile[0] % depth == 0]  # so that it suits the same chunks
    fitting = min(product(*sides), key=lambda other: abs(math.log(math.prod(other) / math.prod(tile))))
    larger = f", or {resize(*padded[1:])}" if padded[0] == grid[0] else ""
    return [
        f"A sample's {' x '.join(map(str, grid))} tokens fill only {fill:.0%} of the tiles of "
        f"{as_typed(list(tile))}, and the kernel computes the padding too. "
        f"To fill them, use ltm.tile={as_typed(list(fitting))}{larger}."
    ]
