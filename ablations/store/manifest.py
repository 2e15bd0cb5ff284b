"""A manifest: what a stage or a test was measured to do. Reuse, resuming and the audit compare two.

The ledger, `<out>/manifests/`, has the manifest of each revision of each family. An entry is never rewritten.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ablations.store.folders import lock_of, needing_locks
from ablations.store.records import read_record, write_record

TOLERANCE = 1e-4  # threads and instruction sets move a gradient norm by 3e-7, and a real edit by 1e-2
HALF_TOLERANCE = 5e-2  # where the code itself computes in half precision
DATA_TOLERANCE = 1e-5  # the last bits of generated data depend on the processor
TEST = "the test"  # a run has a manifest for each stage, and one under this name


@dataclass(frozen=True)
class Manifest:
    """Each key of its three tables names what was measured, in the words of a message."""

    family: str  # the hash of its stage or test, without the seed, the learning rate and any revision
    source: str  # a digest of all the code, which stands in for what could not be measured
    measured: bool = True  # false if the model cannot run on a CPU
    exact: dict[str, str] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=dict)  # lists, with null for what is not finite
    data: dict[str, Any] = field(default_factory=dict)  # likewise
    rough: list[str] = field(default_factory=list)  # those `numbers` that came from half precision


def ledger_path(out: Path, family: str, revision: int) -> Path:
    return out / "manifests" / f"{family}-{revision}.json"


def read_manifest(path: Path) -> Manifest | None:
    fix = "Restore it, or delete it to measure again."
    return read_record(path, Manifest, fix) if path.exists() else None


def enter_manifest(out: Path, manifest: Manifest, revision: int) -> Manifest:
    """Enter a manifest in the ledger unless that revision is taken, and return the entry that is there."""
    if not (path := ledger_path(out, manifest.family, revision)).exists():
        with needing_locks(path.parent), lock_of(path.with_name("entries")):
            if not path.exists():
                write_record(path, manifest)
    return read_manifest(path) or manifest


def difference(stored: Manifest, now: Manifest) -> str | None:
    """The first thing in which two manifests of one family differ. What only one holds cannot differ."""
    if stored == now:
        return None
    for name, value in stored.exact.items():
        if now.exact.get(name, value) != value:
            return name
    ours = now.data | now.numbers
    for name, values in (stored.data | stored.numbers).items():
        tolerance = DATA_TOLERANCE if name in now.data else HALF_TOLERANCE if name in now.rough else TOLERANCE
        if name in ours and not agree(values, ours[name], tolerance):
            return name
    if not (stored.measured and now.measured) and stored.source != now.source:
        return "the source code, as the model cannot be measured on a CPU"
    return None


def agree(first: list[float | None], second: list[float | None], tolerance: float) -> bool:
    """A number near zero is all rounding, so each is held against its own size plus that of its list."""
    if [value is None for value in first] != [value is None for value in second]:
        return False
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None]
    typical = math.hypot(*(a for a, _ in pairs)) / math.sqrt(len(pairs) or 1)
    return all(abs(a - b) <= tolerance * (abs(a) + typical) / 2 for a, b in pairs)
