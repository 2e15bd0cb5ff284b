"""One process at a time works in a run's or a stage's folder."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from ablations.store.folders import lock_of, needing_locks
from ablations.training.ranks import Ranks


@contextmanager
def holding(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Wait until no other process works in the folder, then keep others out."""
    lock = lock_of(folder)

    def acquire() -> bool:
        with suppress(Timeout), needing_locks(folder):
            lock.acquire(timeout=1)
            folder.mkdir(parents=True, exist_ok=True)
            for draft in folder.glob(".*.draft*"):  # left by a process that was killed
                draft.unlink()
        return lock.is_locked

    try:
        # Short tries, so that waiting ranks neither time out nor miss a signal.
        for attempt in itertools.count():
            if ranks.from_leader(acquire):
                break
            if attempt == 0:
                ranks.say(f"Waiting for the process that works on {folder}.")
            ranks.raise_if_stopped()
        yield
    finally:
        lock.release()
