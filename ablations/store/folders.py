"""Who may write in a run's or a stage's folder."""

import errno
import fcntl
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from ablations.console import say
from ablations.errors import InputError

if TYPE_CHECKING:
    from ablations.training.ranks import Ranks

SHARED_FOLDERS = ("", "stages", "studies", "pilots", "timings", "code", "plans", "manifests")  # under `out`


def check_writable(out: Path) -> None:
    """Refuse an `out` in which a run could not be stored, as where a colleague has made its folders."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=out) as file, needing_locks(out):
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        raise InputError(f"Cannot write in out={out}: {error.strerror}. Name a writable folder.") from error
    for folder in (out / name / inner for name in SHARED_FOLDERS for inner in ("", ".locks")):
        if folder.is_dir() and not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
            raise InputError(closed(folder))


def closed(path: object) -> str:
    return (
        f"{path} is closed to you. Choose another `out`, or have its owner run `chmod -R g+w` on theirs.\n"
        "To share an `out`, give it your group's setgid bit, and launch with `umask 002`."
    )


@contextmanager
def needing_locks(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise InputError(
            f"The file system of {folder} has no flock ({error.strerror}), so two jobs could train "
            "one run. Put `out` on another, or have it mounted with locks."
        ) from error


def lock_of(folder: Path) -> FileLock:
    """The lock that guards a run or a stage. The system frees it when its holder dies."""
    # Outside the folder, so that it stays put when the folder is set aside.
    # A soft lock would outlive a killed holder on another host.
    return FileLock(folder.parent / ".locks" / folder.name, fallback_to_soft=False)


@contextmanager
def holding(folder: Path, ranks: "Ranks") -> Iterator[None]:
    """Wait until no other process works in the folder, then keep others out."""
    lock, has_waited = lock_of(folder), False

    def acquire() -> bool:
        with suppress(Timeout), needing_locks(folder):
            lock.acquire(timeout=1)  # briefly, so that waiting ranks neither time out nor miss a signal
            folder.mkdir(parents=True, exist_ok=True)
            for temporary in folder.glob(".*.draft*"):  # left by a process that was killed
                temporary.unlink()
        return lock.is_locked

    try:
        while not ranks.from_leader(acquire):
            if not has_waited:
                ranks.say(f"Waiting for the process that works on {folder}.")
            has_waited = True
            ranks.raise_if_stopped()
        yield
    finally:
        lock.release()


def is_held(folder: Path) -> bool:
    try:
        with lock_of(folder).acquire(blocking=False):
            return False
    except Timeout:
        return True
    except OSError:
        return True  # a colleague's folder, or a read-only copy: take the record at its word


def set_aside(folders: Iterable[Path], out: Path) -> None:
    existing = sorted({folder for folder in folders if folder.exists()})
    if busy := [folder for folder in existing if is_held(folder)]:
        raise InputError(f"fresh=true cannot move {busy[0]}: a process works on it. Stop that process first.")
    if existing:
        (out / "replaced").mkdir(exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-"), dir=out / "replaced"))
        for folder in existing:
            folder.rename(aside / folder.name)
        say(f"Starting over. The old folders are in {aside}.")
