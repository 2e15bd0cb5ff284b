"""A sketch of data: a hash that ignores the last bits of floats, since those depend on the processor."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64

from ablations.errors import InputError
from ablations.import_paths import PACKAGE
from ablations.store.manifest import Manifest, difference
from ablations.store.records import read_record, write_record

CHUNK = 2**14
STRIDE = 7919  # between the weights of one chunk and the next, so that their order counts
MAX_FILES = 256
NOT_DATA = (sys.prefix, sys.base_prefix, str(PACKAGE), "/proc/", "/sys/", "/etc/")
WATCHERS: list[list[str]] = []  # each gathers the paths that are opened for reading


class Sketch:
    """An exact digest of shapes and integers, and for each field of floats its norm and two projections."""

    def __init__(self, batches: Iterable[Mapping[str, Tensor]] = ()) -> None:
        self.digest, self.bytes, self.chunks = xxh3_64(), 0, 0
        self.sums: dict[str, np.ndarray] = {}
        for batch in batches:
            self.add(batch)

    def add(self, batch: Mapping[str, Tensor]) -> None:
        for name in sorted(name for name in batch if not name.startswith("_")):  # those are digests
            value = batch[name].detach().cpu().to_dense()
            self.digest.update(f"{value.dtype}{list(value.shape)}".encode())
            self.bytes += value.nbytes
            value = torch.view_as_real(value) if value.is_complex() else value
            if value.is_floating_point():
                self.project(name, value.double().numpy().ravel())
            else:
                self.digest.update(value.numpy().tobytes())

    def project(self, name: str, values: np.ndarray) -> None:
        if not (finite := np.isfinite(values)).all():
            self.digest.update(finite.tobytes())
            values = np.where(finite, values, 0)
        sums = self.sums.setdefault(name, np.zeros(3))
        for first in range(0, len(values), CHUNK):
            chunk, offset = values[first : first + CHUNK], self.chunks * STRIDE % CHUNK
            sums += chunk @ chunk, *weights()[:, offset : offset + len(chunk)] @ chunk
            self.chunks += 1

    def floats(self, title: str) -> dict[str, list[float]]:
        return {f"{title} ({name})": [row[0] ** 0.5, *row[1:].tolist()] for name, row in self.sums.items()}


@cache
def weights() -> np.ndarray:
    """[2, 2 * CHUNK], none near 0. NumPy never changes this generator's stream."""
    drawn = np.random.RandomState(0).uniform(-1, 1, (2, 2 * CHUNK))
    return drawn + np.copysign(0.5, drawn)


def first_digest(out: Path, digest: str, sketch: Sketch) -> str:
    """The digest under which `out` first saw this data, whose last bits may have been others then."""
    now = Manifest(sketch.digest.hexdigest(), digest, data=sketch.floats("data"))
    path = out / "manifests" / f"data-{now.family}-{digest}.json"
    if not now.data or not out.is_dir() or path.exists():
        return digest
    with suppress(InputError, OSError):  # at worst, other last bits then make new runs
        for other in sorted(path.parent.glob(f"data-{now.family}-*.json")):
            if not difference(stored := read_record(other, Manifest), now):
                return stored.source
        path.parent.mkdir(exist_ok=True)
        write_record(path, now)
    return digest


@contextmanager
def watching(opened: list[str]) -> Iterator[None]:
    """Add to `opened` the path of each file that Python opens for reading in this block."""
    listen()
    WATCHERS.append(opened)
    try:
        yield
    finally:
        WATCHERS.pop()


@cache  # a hook cannot be removed
def listen() -> None:
    def hook(event: str, arguments: tuple) -> None:
        if WATCHERS and event == "open" and isinstance(path := arguments[0], str | Path):
            is_data = not str(path).startswith(NOT_DATA) and not str(path).endswith((".py", ".pyc"))
            if is_data and not arguments[2] & (os.O_WRONLY | os.O_CREAT) and len(WATCHERS[-1]) < MAX_FILES:
                WATCHERS[-1] += {str(path)} - set(WATCHERS[-1])

    sys.addaudithook(hook)


def file_digests(paths: Iterable[str]) -> dict[str, str]:
    """A digest of each file's content, by its name alone, so that files may move."""
    found: dict[str, xxh3_64] = {}
    for path in filter(Path.is_file, map(Path, dict.fromkeys(paths))):
        with path.open("rb") as file:
            while block := file.read(2**24):
                found.setdefault(f"the file {path.name}", xxh3_64()).update(block)
    return {name: digest.hexdigest() for name, digest in found.items()}
