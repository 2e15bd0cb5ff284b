"""Does a folder's record describe the run that asks for it? Its name alone does not prove that."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablations.config.keys import as_typed, flatten
from ablations.config.own_arm import targets
from ablations.errors import InputError
from ablations.store.identity import canonical
from ablations.store.records import read_record
from ablations.store.result import Fingerprints, Result, StageResult
from ablations.store.state import read_state

ARMS_OF_0_1_0 = ("less", "full", "additive", "sparse", "window", "ltm", "random", "dense")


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
    """What has been edited since: the arm, or import paths. Older records hold the arm's code alone."""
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
        if same and corrections and then.corrections is None:
            return f"In {stored.folder.name}, {' and '.join(corrections.values())}, so this is a new run."
    return None


def namesakes(out: Path, name: str, lacking: bytes | None = None) -> Iterator[Result]:
    """The readable runs of this arm and seed. Skipping records by a text is far quicker than reading them."""
    for file in sorted(out.glob(f"{name}-*/result.json")):
        with suppress(OSError):
            if not (lacking and lacking in file.read_bytes()) and (result := read_state(file.parent).result):
                yield result


def taken_in_0_1_0(out: Path, name: str, arm: str, key: str, target: str, stages: Iterable[Path]) -> bool:
    """Whether release 0.1.0 stored a user's operator under this shipped name. It did not hash `_target_`."""
    released = namesakes(out, name, lacking=b'"parallel":')  # a setting that it did not have
    if any(flatten(stored.config).get(key, target) != target for stored in released):
        return True
    for folder in () if arm in ARMS_OF_0_1_0 else stages:  # the run may have been moved away
        with suppress(InputError):
            stage = read_record(folder / "stage.json", StageResult)
            if stage.status == "finished" and not stage.consumed:  # which it did not record
                return True
    return False
