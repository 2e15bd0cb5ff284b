"""Does a folder's record describe the run that asks for it? Its name alone does not prove that."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ablations.config.keys import as_typed, flatten
from ablations.errors import InputError
from ablations.identity.hashing import canonical
from ablations.identity.own_code import targets
from ablations.store import migrations
from ablations.store.records import read_record
from ablations.store.result import Fingerprints, Result, StageResult
from ablations.store.state import read_state


def disagreement(stored: Result, settings: dict[str, Any], fingerprints: Fingerprints) -> str | None:
    """How a stored run differs from these hashed `settings` and fingerprints.

    What its record lacks cannot differ.
    """
    theirs = flatten(stored.config)
    for key, value in settings.items():
        if canonical(theirs.get(key, value)) != canonical(value):
            return f"{key} is {as_typed(theirs[key])} there, and {as_typed(value)} here"
    if stored.fingerprints.data not in ("", fingerprints.data):
        return "its data was another"
    if changed := changed_code(stored, fingerprints):
        return f"the code of {changed[0]} was another"
    return None


def changed_code(stored: Result, now: Fingerprints) -> list[str]:
    """What has been edited since: the arm, or import paths, as far as the record has them."""
    then = stored.fingerprints
    if then.operator not in ("", now.operator):
        return [stored.arm]
    return [path for path, digest in then.own_code.items() if now.own_code.get(path, digest) != digest]


def why_not_reused(
    out: Path, name: str, paths: dict[str, str], now: Fingerprints, corrections: dict[str, str]
) -> str | None:
    """Why no earlier run of this arm and seed serves, if its code is the reason. `paths` are by setting."""
    for stored in namesakes(out, name):
        named, then = flatten(stored.config) | dict(targets(stored.config)), stored.fingerprints
        same = [path for key, path in paths.items() if named.get(key) == path]
        if same and (changed := changed_code(stored, now)):
            return f"The code of {changed[0]} has changed since {stored.folder.name}, so this is a new run."
        for path in same:
            if then.code and path not in then.own_code and now.own_code[path] != then.operator:
                return f"{stored.folder.name} does not record the code of {path}, so this is a new run."
        if same and (
            wrongs := [text for key, text in corrections.items() if key not in (then.corrections or ())]
        ):
            return f"In {stored.folder.name}, {' and '.join(wrongs)}, so this is a new run."
    return None


def namesakes(out: Path, name: str) -> Iterator[Result]:
    """The readable runs of this arm and seed."""
    for file in sorted(out.glob(f"{name}-*/result.json")):
        with suppress(OSError):
            if result := result_as_of(file.parent, file.stat().st_mtime_ns):
                yield result


@lru_cache(maxsize=1024)  # each point of a grid asks for the same records
def result_as_of(folder: Path, modified: int) -> Result | None:
    return read_state(folder).result


def name_is_taken(out: Path, name: str, arm: str, key: str, target: str, stages: Iterable[Path]) -> bool:
    """Whether `out` has a user's operator under this shipped name, in folders that do not hash its path."""
    unhashed = filter(migrations.hashed_no_target, namesakes(out, name))
    if any(flatten(stored.config).get(key, target) != target for stored in unhashed):
        return True
    for folder in stages:  # the run may have been moved away
        with suppress(InputError):
            if migrations.is_of_unknown_arm(read_record(folder / "stage.json", StageResult), arm):
                return True
    return False
