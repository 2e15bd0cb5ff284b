"""What every reader shares: limits, errors that name the file, and a small pool of open files."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ablations.errors import InputError

MAX_BANDS = 4096
MAX_WHOLE_BYTES = 4 * 2**30  # for what cannot be read in part: a MATLAB v5 array, a compressed block, a PNG
MAX_TEXT_BYTES = 64 * 2**20
MAX_OPEN_FILES = 8


def existing(path: str | Path, key: str = "the path") -> Path:
    """The absolute path of a file that holds something, so that a change of folder does no harm."""
    file = Path(path).expanduser().absolute()
    with reading(file):
        if not file.is_file():
            fault = "is not a file" if file.exists() else "does not exist"
            raise InputError(f"{path} {fault}. Check {key}.", (key,))
        if not file.stat().st_size:
            raise InputError(f"{path} is empty. Copy or export it again.")
    return file


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Name the file in any failure: on damaged bytes, the libraries raise errors of nearly every type."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and permissions.") from error
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200].rstrip(".")
        raise InputError(
            f"Cannot read {path} ({cause}). It is truncated, damaged or in another format: "
            "copy or export it again."
        ) from error


def files_under(root: Path) -> Iterator[Path]:
    """The files beneath a folder, through links too. Hidden ones, such as macOS's `._` twins, are no data."""
    if root.is_symlink() and any(root.samefile(above) for above in root.parents):
        raise InputError(f"{root} links to a folder that holds it. Remove the link.")
    with reading(root):
        visible = sorted(path for path in root.iterdir() if not path.name.startswith("."))
    for path in visible:
        yield from files_under(path) if path.is_dir() else [path]


def check_complete(path: Path, needed: int) -> None:
    size = path.stat().st_size
    if size < needed:
        raise InputError(f"{path} is truncated: it has {size:,} bytes but needs {needed:,}. Copy it again.")


def check_bands(name: str, bands: int) -> None:
    if bands > MAX_BANDS:
        raise InputError(
            f"{name} has {bands:,} bands, over the limit of {MAX_BANDS:,}. "
            "Save fewer, or if the axes are mixed up, set data.band_axis.",
            ("data.band_axis",),
        )


def check_whole(what: str, size: int, fix: str) -> None:
    if size > MAX_WHOLE_BYTES:
        raise InputError(
            f"{what} must be read whole, and its {size / 2**30:.1f} GiB exceed the limit of "
            f"{MAX_WHOLE_BYTES // 2**30} GiB. {fix}"
        )


def read_text(path: Path, strict: bool = False) -> str:
    """Read UTF-8 text. Unless `strict`, a stray byte in a title does not spoil the numbers under it."""
    with reading(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} has over {MAX_TEXT_BYTES // 2**20} MiB of text. Check the path.")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text or (strict and "\ufffd" in text):
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 text or CSV.")
    return text


def version(path: Path) -> tuple[int, int, int]:
    """A part of every cache key, so that a file which was written again is read again."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Stamp(NamedTuple):
    """A file's size and time when it was opened. Not its inode, which some network mounts make up anew."""

    path: Path
    size_and_time: tuple[int, ...]

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        with reading(path):
            return cls(path, version(path)[1:])


@contextmanager
def unchanged(stamp: Stamp | None) -> Iterator[None]:
    """Refuse a read of a file that has changed, since the data's fingerprint describes it as it was."""
    try:
        yield
    finally:
        if stamp and Stamp.of(stamp.path) != stamp:
            raise InputError(
                f"{stamp.path} has changed while it was in use. Repeat the command: it continues if the "
                "contents are as they were, and otherwise makes new runs."
            )


_lock = threading.Lock()
_pool: dict[tuple[Any, ...], Any] = {}  # files and their ExitStacks, least recently used first


@contextmanager
def pooled(opener: Callable[..., AbstractContextManager[Any]], path: Path, *arguments: str) -> Iterator[Any]:
    """Borrow `opener(path, *arguments)`, which stays open, with its decoded blocks, for the next read."""
    key, stack = (path, version(path), opener, arguments), ExitStack()
    with _lock:
        _pool[key] = _pool.pop(key, ()) or (stack.enter_context(opener(path, *arguments)), stack)
        if len(_pool) > MAX_OPEN_FILES:
            _pool.pop(next(iter(_pool)))[1].close()
        yield _pool[key][0]


def close_pooled() -> None:
    with _lock:
        while _pool:
            _pool.popitem()[1][1].close()


atexit.register(close_pooled)  # once h5py is torn down, closing a file would print a traceback
# A loader's workers would share the position of each inherited file, and read each other's bytes.
# Of the hooks before a fork, the last one registered runs first.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
os.register_at_fork(before=close_pooled)
