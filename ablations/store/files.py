"""Files are written whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNSYNCED = ("progress.json",)  # training writes these once a second, and must not wait for the disk


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once the block has succeeded."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.draft{path.suffix}")
    try:
        yield temporary
        if path.name not in UNSYNCED:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def copy_file(source: Path, path: Path) -> None:
    with atomically(path) as temporary:
        shutil.copyfile(source, temporary)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
