"""Parse a study's overrides into axes, and those of `plan.arms` and `plan.ladder` into named bundles."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser

from ablations.config.command_line import by_key, for_hydra, key_of
from ablations.config.keys import Values, is_under
from ablations.config.mistakes import refuse_removals
from ablations.console import say
from ablations.errors import InputError

MAX_POINTS = 10_000
MIN_RUNGS, MAX_RUNGS = 2, 6
OF_THE_STUDY = ("seed", "out", "fresh", "stale", "parallel", "plan", "sweep", "hydra")


class Axis(NamedTuple):
    key: str  # with any plus
    values: tuple[str, ...]  # as they are typed

    def __str__(self) -> str:
        return f"{self.key}={','.join(self.values)}"

    @property
    @lru_cache(maxsize=MAX_POINTS)  # noqa: B019 - parsing a dict is slow, and each bundle asks
    def keys(self) -> frozenset[str]:
        """The keys that it sets. A dict sets those inside it."""
        values = self.values if self.values[0].startswith("{") else self.values[:1]
        keys = by_key([f"{self.key}={value}" for value in values]).keys()
        return frozenset(keys - {key_of(self.key)} or keys)

    def overwrites(self, earlier: "Axis") -> bool:
        lists = self.keys if self.values[0].startswith("[") else ()
        return any(key in self.keys or is_under(key, lists) for key in earlier.keys)


Bundles = dict[str, list[Axis]]  # by name; each of their axes has one value


def keys_of(axes: Iterable[Axis]) -> set[str]:
    return {key for axis in axes for key in axis.keys}


def parse_axes(overrides: list[str], loader: ConfigLoader, defaults: Iterable[Axis] = ()) -> list[Axis]:
    """Each override replaces an earlier one of its key, and the `defaults` that it covers."""
    refuse_removals(overrides)
    axes, replaceable = list(defaults), list(defaults)
    for override in OverridesParser.create(loader).parse_overrides(list(map(for_hydra, overrides))):
        key = override.get_key_element()
        if not override.is_sweep_override():
            axis = Axis(key, (override.get_value_element_as_str(),))
        elif override.is_discrete_sweep():
            axis = Axis(key, tuple(islice(override.sweep_string_iterator(), MAX_POINTS + 1)))
        else:
            raise InputError(f"{override.input_line} is continuous. List the values, as in {key}=1,2,3.")
        overwritten = [earlier for earlier in axes if axis.overwrites(earlier)]
        for earlier in overwritten:
            if not (earlier.keys <= axis.keys and (earlier.key == key or earlier in replaceable)):
                raise InputError(f"{override.input_line} would overwrite {earlier}. Set each key once.")
        axes = list(dict.fromkeys([*(axis if one in overwritten else one for one in axes), axis]))
    return axes


@contextmanager
def blaming(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In {key}, '{name}': {error}" if name else str(error)) from error


def parse_bundles(key: str, stated: Any, others: Bundles, loader: ConfigLoader) -> Bundles:
    """None gives one empty bundle. `others` has the overrides that no bundle may touch, by their owner."""
    bundles = {}
    for name, words in stated.items() if isinstance(stated, dict) else ():
        with blaming(key, name):
            if not (isinstance(words, list) and all(isinstance(word, str) and "=" in word for word in words)):
                raise InputError("it must be a list of overrides, such as ['attn=full','model.dim=48'].")
            bundles[str(name)] = parse_axes(words, loader)
            for axis in bundles[str(name)]:
                if len(axis.values) > 1 or any(is_under(one, OF_THE_STUDY) for one in axis.keys):
                    raise InputError(f"{axis.key} belongs to the study, or has several values. Take it out.")
                for owner, axes in others.items():
                    if clashes := [min(other.keys) for other in axes if axis.overwrites(other)]:
                        raise InputError(f"{owner} sets {clashes[0]} too. Leave out one of the two.")
    return bundles or {"": []}


def parse_ladder(values: Values, others: Bundles, loader: ConfigLoader) -> Bundles:
    """Parse `plan.ladder` of the study's `values`."""
    if not isinstance(stated := values["plan"].get("ladder"), dict):
        return {"": []}
    if not MIN_RUNGS <= len(stated) <= MAX_RUNGS:
        raise InputError(f"plan.ladder takes {MIN_RUNGS} to {MAX_RUNGS} rungs, but has {len(stated)}.")
    if values["plan"].get("looks"):
        raise InputError(
            "plan.ladder cannot be combined with plan.looks: a trend needs the same seeds on every rung. "
            "Set plan.looks=null, and list the seeds."
        )
    rungs = parse_bundles("plan.ladder", stated, others, loader)
    if any(is_under(key, ["evaluation", "task"]) for rung in rungs.values() for key in keys_of(rung)):
        raise InputError("All rungs of plan.ladder must be scored alike, so none may set task or evaluation.")
    steps = values["presets"]["other_stages"].get("steps")
    if steps and "plan.ladder" not in {axis.key for axis in others["the command"]}:
        say("The debug preset shortens the rungs too.")
        for position, rung in enumerate(rungs.values(), 1):
            rung[:] = [capped(axis, position * steps) for axis in rung]
    return rungs


def capped(axis: Axis, steps: int) -> Axis:
    """The axis, unless it gives a stage epochs or more than these steps."""
    (stage, _, name), (text,) = axis.key.rpartition("."), axis.values
    too_long = name == "epochs" or (name == "steps" and not (text.isdecimal() and int(text) <= steps))
    return Axis(f"{stage}.steps", (str(steps),)) if too_long else axis
