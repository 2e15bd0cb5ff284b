"""A user's data sets, read so that a sample depends only on its seed, and cut into the harness's batches."""

import json
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import yaml
from torch import Tensor
from torch.utils._pytree import TreeSpec, keystr, tree_flatten_with_path, tree_unflatten
from torch.utils.data import DataLoader, IterableDataset, default_collate
from xxhash import xxh3_64

from ablations.data.imagery import evenly
from ablations.errors import InputError
from ablations.models.initialisation import derive_seed
from ablations.shortages import shortage
from ablations.tasks.own.functions import described
from ablations.training.batches import Batch, Batches
from ablations.training.randomness import seed_all, seeded

SPLITS = ("train", "val", "test")
TEXT = " as text"  # ends the name of a field that holds strings, each as the bytes of its JSON
MOST_IDENTIFYING, IDENTIFYING_BYTES, FEWEST_READ = 1024, 2**24, 32  # of each split
READ_TWICE = 8
ODD_MULTIPLIER = 0x9E3779B1  # scatters whole numbers, and maps no two to one
MOST_SHUFFLED = 2**24  # an order of more samples would take too much memory

Read = tuple[int, int]  # a sample's index, and the seed of its random draws


class Splits:
    """The three data sets of one `data` function with one choice of options."""

    def __init__(self, source: tuple[Callable[..., Any], str, str]) -> None:
        """Load all three splits. `source` is the function, its module's name, and its options as YAML."""
        self.function, self.path, self.options = source
        self.sets = {split: self.load(split) for split in SPLITS}
        self.layouts: dict[tuple[str, ...], TreeSpec] = {}  # by the names of a batch's fields
        for split in SPLITS:
            if self.digests(split, READ_TWICE) != self.digests(split, READ_TWICE):
                raise InputError(
                    f"{self.call(split)} gives two samples for one index and seed, so no run would repeat. "
                    "Draw from the global generators of torch, NumPy or random, and change no stored sample."
                )

    def call(self, split: str) -> str:
        return f'{self.path}.data("{split}")'

    def load(self, split: str) -> Any:
        with seeded(derive_seed("data", split)):
            found = self.function(split, **yaml.safe_load(self.options))
        if isinstance(found, DataLoader):
            raise InputError(
                f"{self.call(split)} returned a DataLoader. Return its Dataset: we draw the batches."
            )
        if isinstance(found, IterableDataset | Iterator):
            raise InputError(
                f"{self.call(split)} returned an iterable data set, which cannot resume, or give all arms "
                "the same batches. Return a map-style one, with __len__ and __getitem__, or a list."
            )
        is_tensors = isinstance(found, tuple) and all(hasattr(part, "shape") for part in found)
        if (
            is_tensors
            or isinstance(found, dict | str)
            or not hasattr(found, "__len__")
            or not hasattr(found, "__getitem__")
        ):
            raise InputError(
                f"{self.call(split)} returned {described(found)}. It must return a data set with __len__ and "
                "__getitem__, such as TensorDataset(inputs, targets)."
            )
        if not len(found):
            raise InputError(
                f"{self.call(split)} is empty. It needs samples for each of {', '.join(SPLITS)}."
            )
        return found

    def read(self, split: str, reads: Iterable[Read]) -> Iterator[Any]:
        """Yield samples, each under its own seed. Call it inside `seeded`, which restores the generators."""
        for index, seed in reads:
            seed_all(seed)
            yield self.sets[split][index]

    def batch(self, split: str, reads: Iterable[Read]) -> Batch:
        with seeded(0):
            return self.collated(split, list(self.read(split, reads)))

    def fixed(self, split: str, indices: Iterable[int]) -> Batch:
        """A batch of these samples, with the same draws for every seed and arm."""
        return self.batch(split, fixed_reads(split, indices))

    def collated(self, split: str, samples: list[Any]) -> Batch:
        """Stack samples as a DataLoader would, and flatten the result to tensors by name."""
        try:
            stacked = default_collate(samples)
        except (TypeError, RuntimeError, KeyError) as error:
            if shortage(error):
                raise
            raise InputError(
                f"The samples of {self.call(split)} do not stack: {error}\nEach needs the same fields, as "
                "tensors, arrays, numbers or strings. Pad or crop each field to one shape."
            ) from error
        leaves, layout = tree_flatten_with_path(
            dict(stacked) if isinstance(stacked, UserDict) else stacked, is_text
        )
        batch = {
            f"batch{keystr(path)}{TEXT * is_text(leaf)}": as_bytes(leaf) if is_text(leaf) else leaf
            for path, leaf in leaves
        }
        if not batch or not all(isinstance(value, Tensor) for value in batch.values()):
            raise InputError(
                f"The samples of {self.call(split)} must be tensors, arrays, numbers or strings, alone or in "
                "tuples and dicts."
            )
        self.layouts.setdefault(tuple(batch), layout)
        return batch

    def as_given(self, batch: Batch) -> Any:
        """The batch in the form of the user's samples."""
        if (layout := self.layouts.get(tuple(batch))) is None:  # a loader's worker has met it first
            raise InputError(f"Only some samples of {self.path}.data() have the fields {', '.join(batch)}.")
        return tree_unflatten([as_text(v) if k.endswith(TEXT) else v for k, v in batch.items()], layout)

    def spread(self, split: str, most: int, most_bytes: int) -> list[int]:
        """Evenly spaced indices, of as many samples as the two limits allow."""
        size = sum(value.nbytes for value in self.fixed(split, [0]).values())
        return evenly(len(self.sets[split]), min(most, max(most_bytes // max(size, 1), FEWEST_READ)))

    def digests(self, split: str, most: int) -> list[str]:
        with seeded(0):
            samples = self.read(split, fixed_reads(split, self.spread(split, most, IDENTIFYING_BYTES)))
            return [digest_of(self.collated(split, [sample]).values()) for sample in samples]

    @cached_property
    def identity(self) -> dict[str, Sequence[Any]]:
        """Each split's length, and a digest of a spread of its samples."""
        return {
            split: [
                len(samples),
                xxh3_64("".join(self.digests(split, MOST_IDENTIFYING)).encode()).hexdigest(),
            ]
            for split, samples in self.sets.items()
        }


class OwnBatches(Batches):
    def __init__(self, splits: Splits, seed: int, stage: str, batch_size: int) -> None:
        super().__init__(seed, stage, batch_size, len(splits.sets["train"]))
        self.splits = splits

    def training(self, step: int, positions: range) -> Batch:
        seeds = (derive_seed(self.seed, self.stage, "sample", step, position) for position in positions)
        indices = (self.sample_index(step, position) for position in positions)
        return self.splits.batch("train", zip(indices, seeds, strict=True))

    def sample_index(self, step: int, position: int) -> int:
        if self.epoch_size > MOST_SHUFFLED:
            return derive_seed(self.seed, self.stage, "index", step, position) % self.epoch_size
        return super().sample_index(step, position)


def fixed_reads(split: str, indices: Iterable[int]) -> Iterator[Read]:
    """Each index with a seed of its own.

    Generators keep 32 bits, so hashed seeds would collide and leak a sample.
    """
    return ((index, (3 * index + SPLITS.index(split)) * ODD_MULTIPLIER % 2**32) for index in indices)


def size_of(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = xxh3_64()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def is_text(field: object) -> bool:
    return isinstance(field, list | tuple) and bool(field) and all(isinstance(item, str) for item in field)


def as_bytes(texts: Sequence[str]) -> Tensor:
    """[B,L], padded with the spaces that JSON ignores."""
    rows = [json.dumps(text).encode() for text in texts]
    width = max(map(len, rows))
    return torch.tensor([list(row.ljust(width)) for row in rows], dtype=torch.uint8)


def as_text(rows: Tensor) -> list[str]:
    return [json.loads(bytes(row)) for row in rows.cpu().numpy()]
