"""Named bundles of overrides: the arms of `plan.arms`, and the rungs of `plan.ladder`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.config_loader import ConfigLoader

from ablations.config.keys import is_under
from ablations.errors import InputError
from ablations.studies.axes import Axis, parse_axes

OF_THE_STUDY = ("seed", "out", "fresh", "stale", "parallel", "plan", "sweep", "hydra")

Bundles = dict[str, list[Axis]]


@contextmanager
def blaming(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In {key}, '{name}': {error}" if name else str(error)) from error


def parse_bundles(key: str, stated: Any, others: dict[str, list[Axis]], loader: ConfigLoader) -> Bundles:
    """Parse named lists of overrides; None gives one empty bundle.

    `others` has the overrides that no bundle may touch, by their owner.
    """
    bundles = {}
    for name, words in stated.items() if isinstance(stated, dict) else ():
        with blaming(key, name):
            if not (isinstance(words, list) and all(isinstance(word, str) and "=" in word for word in words)):
                raise InputError("it must be a list of overrides, such as ['attn=full','model.dim=48'].")
            bundles[str(name)] = parse_axes(words, loader)
            for axis in bundles[str(name)]:
                if len(axis.values) > 1 or any(is_under(one, OF_THE_STUDY) for one in axis.settings):
                    raise InputError(f"{axis.key} belongs to the study, or has several values. Take it out.")
                for owner, axes in others.items():
                    if clashes := [min(other.settings) for other in axes if axis.overwrites(other)]:
                        raise InputError(f"{owner} sets {clashes[0]} too. Leave out one of the two.")
    return bundles or {"": []}
