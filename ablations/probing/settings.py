"""The settings that a probe tries, and what each costs. Nothing here needs torch."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product, starmap
from math import ceil, inf, prod
from numbers import Real
from typing import Any, NamedTuple

from ablations.errors import InputError
from ablations.kernels.settings import check_causal, check_settings, tile_boxes, topk_for

Shape = tuple[int, ...]  # frames, rows, columns. A sequence has no grid, and its tiles have one side
Select = str | Callable[..., Any]

FRACTIONS = (0.125, 0.25, 0.5, 0.75)
SELECTORS = ("mean", "minmax")
MAX_ERROR = 0.2
TEXT_TOKENS, TEXT_TILES = 2048, ((8,), (32,))
MAX_RISE = 0.05  # nats
WINDOW = "recent"
TILE_SLOTS = (128, 64, 16)  # the Triton kernels take these
MIN_TILES = 16  # with fewer there is little to choose among
MAX_SETTINGS = 256
MAX_TOKENS = 2**22


@contextmanager
def as_input_errors(*kinds: type[Exception]) -> Iterator[None]:
    """The kernels know nothing of InputError, and name their settings as a run's config does."""
    try:
        yield
    except kinds as error:
        raise InputError(re.sub(r"\bltm\.(?=\w+=)", "", str(error))) from error


def check_max_error(max_error: Any) -> None:
    if not (isinstance(max_error, Real) and 0 <= float(max_error) < inf):
        raise InputError(f"max_error={max_error!r} is no tolerance.\nGive a number from 0 up, such as 0.2.")


def spelled(shape: Iterable[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape))


def name_of(thing: Any) -> str:
    return thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)


class Layout(NamedTuple):
    """A model's tokens: `prefix` of them, then the grid."""

    grid: Shape
    prefix: int

    def tiles(self, tile: Shape) -> int:
        return len(tile_boxes(self.grid, tile))


class Setting(NamedTuple):
    tile: Shape
    select: Select
    keep: float
    topk: int
    density: float  # the pairs of tokens computed, padding included, over those of dense attention

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `use_ltm`, other than the layout."""
        tile = self.tile if self.tile[1:] else self.tile[0]
        return {"tile": tile, "topk": self.topk, "select": self.select}

    @property
    def family(self) -> str:
        """The name that its other fractions have too."""
        return f"{spelled(self.tile[-2:] if self.tile[0] == 1 else self.tile)} {name_of(self.select)}"


def compact_tile(grid: Shape, slots: int) -> Shape | None:
    """The tile of that many slots which is nearest to a cube and fits the grid; then the least padded."""
    sides = [[2**power for power in range(length.bit_length())] for length in grid]
    fitting = [tile for tile in product(*sides) if prod(tile) == slots]
    return min(fitting, key=lambda tile: (sum(tile), len(tile_boxes(grid, tile)), tile), default=None)


def default_tiles(grid: Shape) -> list[Shape]:
    """The two largest tiles that leave a choice, smaller first. Small grids go down to 4 slots."""
    tiles = filter(None, (compact_tile(grid, slots) for slots in (*TILE_SLOTS, 4)))
    useful = [tile for tile in tiles if len(tile_boxes(grid, tile)) >= MIN_TILES]
    return useful[:2][::-1] or [compact_tile(grid, 4) or (1, 1, 1)]


def one_or_more(given: Any) -> Iterable[Any]:
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def plan_settings(layout: Layout, tiles: Any, keep: Any, select: Any, backend: str) -> list[Setting]:
    """Every tile with every selector and kept fraction. Bad values raise a ValueError."""
    (grid, prefix), tokens = layout, layout.prefix + prod(layout.grid)
    if prod(grid) > MAX_TOKENS:
        raise InputError(f"A grid of {spelled(grid)} has over {MAX_TOKENS:,} tokens. Count them, not pixels.")

    def setting(tile: Shape, selector: Select, fraction: float) -> Setting:
        check_settings(tile=tile, topk=1, select=selector, backend=backend)
        if any(side > 2 * length for side, length in zip(tile, grid, strict=True)):
            raise InputError(
                f"A tile of {spelled(tile)} on a grid of {spelled(grid)} is mostly padding.\n"
                "Give its frames, rows and columns, each within the grid's."
            )
        topk, slots = topk_for(fraction, grid, tile), int(prod(tile))
        listed = topk + ceil(prefix / slots)  # the prefix's keys fill tiles of their own
        density = (layout.tiles(tile) * listed * slots**2 + prefix * tokens) / tokens**2
        return Setting(tuple(map(int, tile)), selector, float(fraction), topk, density)

    tiles = default_tiles(grid) if tiles is None else tiles
    return checked_settings(starmap(setting, product(tiles, one_or_more(select), one_or_more(keep))))


def plan_text_settings(
    tokens: int, tiles: Sequence[Shape] | None, keep: Sequence[float], select: Sequence[Select]
) -> list[Setting]:
    """For each kept fraction, every tile with every selector, and then a window of as many tokens."""

    def setting(tile: Shape, selector: Select, fraction: float) -> Setting:
        size = check_causal(tile if tile[1:] else tile[0], 2, True, "auto")
        if (topk := topk_for(fraction, (1, 1, tokens), (1, 1, size))) < 3:
            raise InputError(
                f"Keeping {fraction:g} of {tokens:,} tokens leaves no tile of {size} to choose, as a query "
                "keeps the first tile and its own.\nGive smaller --tiles, or a larger --keep or --tokens."
            )
        pairs = sum(min(at // size, topk - 1) * size + at % size + 1 for at in range(tokens))
        return Setting(tile, selector, fraction, topk, 2 * pairs / (tokens * (tokens + 1)))

    suitable = [tile for tile in TEXT_TILES if topk_for(min(keep), (1, 1, tokens), (1, 1, *tile)) >= 3]
    tiles = tiles or suitable or TEXT_TILES
    families = [*product(tiles, select), (min(tiles), WINDOW)]
    return checked_settings(setting(*family, fraction) for fraction in keep for family in families)


def checked_settings(settings: Iterable[Setting]) -> list[Setting]:
    """Drop repeats, and refuse what is too much to try or could not be told apart."""
    found: dict[Setting, None] = {}
    for setting in settings:
        found[setting] = None
        if len(found) > MAX_SETTINGS:
            raise InputError(f"A probe takes up to {MAX_SETTINGS} settings. Give fewer tiles or fractions.")
    if not found:
        raise InputError("There is nothing to try. Give at least one tile, one fraction and one selector.")
    used = {setting.select for setting in found}
    if len(set(map(name_of, used))) < len(used):
        raise InputError("Two selectors have one name, so their rows would look alike. Rename one.")
    return list(found)
