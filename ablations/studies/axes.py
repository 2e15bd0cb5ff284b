"""A study's overrides as axes, each a key with one or more values."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser

from ablations.config.command_line import by_key, for_hydra, key_of
from ablations.config.keys import is_under
from ablations.config.mistakes import refuse_removals
from ablations.errors import InputError

MAX_POINTS = 10_000


class Axis(NamedTuple):
    key: str  # with any plus
    values: tuple[str, ...]  # as they are typed

    @property
    def words(self) -> list[str]:
        return [f"{self.key}={value}" for value in self.values]

    @property
    @lru_cache(maxsize=MAX_POINTS)  # noqa: B019 - parsing a dict is slow, and each bundle asks
    def settings(self) -> frozenset[str]:
        """The keys that it sets. A dict sets those inside it."""
        keys = by_key(self.words if self.values[0].startswith("{") else self.words[:1]).keys()
        return frozenset(keys - {key_of(self.key)} or keys)

    def overwrites(self, earlier: "Axis") -> bool:
        lists = self.settings if self.values[0].startswith("[") else ()
        return any(key in self.settings or is_under(key, lists) for key in earlier.settings)


def settings_of(axes: Iterable[Axis]) -> set[str]:
    return {key for axis in axes for key in axis.settings}


def parse_axes(overrides: list[str], loader: ConfigLoader, defaults: Iterable[Axis] = ()) -> list[Axis]:
    """Parse overrides into the grid's axes.

    Each replaces an earlier one of its key, and the `defaults` that it covers.
    """
    refuse_removals(overrides)
    axes, replaceable = list(defaults), list(defaults)
    for override in OverridesParser.create(loader).parse_overrides(list(map(for_hydra, overrides))):
        key = override.get_key_element()
        if not override.is_sweep_override():
            axis = Axis(key, (override.get_value_element_as_str(),))
        elif override.is_discrete_sweep():
            axis = Axis(key, tuple(islice(override.sweep_string_iterator(), MAX_POINTS + 1)))
        else:
            raise InputError(
                f"{override.input_line} is continuous. A study needs a list, such as {key}=1,2,3."
            )
        overwritten = [earlier for earlier in axes if axis.overwrites(earlier)]
        for earlier in overwritten:
            if not (earlier.settings <= axis.settings and (earlier.key == key or earlier in replaceable)):
                raise InputError(
                    f"{override.input_line} would overwrite {earlier.key}={','.join(earlier.values)}. "
                    "Set each key once."
                )
        axes = list(dict.fromkeys([*(axis if one in overwritten else one for one in axes), axis]))
    return axes
