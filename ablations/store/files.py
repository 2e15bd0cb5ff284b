"""Files are written whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNSYNCED = ("progress.json",)  # training writes these once a second, and must not wait for the disk


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a draft path, which takes the place of `path` once the block has succeeded."""
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.draft{path.suffix}")
    try:
        yield draft
        if path.name not in UNSYNCED:
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8")
