"""`<out>/manifests/`: the manifest of each revision of each family. An entry is never rewritten."""

from pathlib import Path

from ablations.store.folders import lock_of, needing_locks
from ablations.store.manifest import Manifest
from ablations.store.records import read_record, write_record


def entry_path(out: Path, family: str, revision: int) -> Path:
    return out / "manifests" / f"{family}-{revision}.json"


def read_entry(path: Path) -> Manifest | None:
    return (
        read_record(path, Manifest, "Restore it, or delete it to measure again.") if path.exists() else None
    )


def write_entry(path: Path, manifest: Manifest) -> Manifest:
    """Enter a manifest unless its place is taken, and return the entry that is there."""
    if not path.exists():
        with needing_locks(path.parent), lock_of(path.with_name("entries")):
            if not path.exists():
                write_record(path, manifest)
    return read_entry(path) or manifest
