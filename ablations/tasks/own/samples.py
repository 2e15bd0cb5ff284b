"""A user's data sets, read so that a sample depends only on its seed, and cut into the harness's batches."""

import copy
import json
import random
from collections import UserDict
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor
from torch.utils._pytree import TreeSpec, keystr, tree_flatten_with_path, tree_unflatten
from torch.utils.data import DataLoader, IterableDataset, default_collate
from xxhash import xxh3_64

from ablations.data.imagery import evenly
from ablations.errors import InputError
from ablations.identity.sketch import Sketch, watching
from ablations.models.initialisation import derive_seed
from ablations.shortages import shortage
from ablations.tasks.own.pools import divides_one_pool
from ablations.tasks.own.weighted import described
from ablations.training.batches import Batch, Batches
from ablations.training.randomness import seed_all, seeded

SPLITS = ("train", "val", "test")
TEXT = " as text"  # ends the name of a field that holds plain values, as the bytes of their JSON
SAMPLE_DIGESTS = "_samples"  # beside the fields of `collate`, whose padding depends on the whole batch
MAX_IDENTIFYING, IDENTIFYING_BYTES, MIN_READ = 1024, 2**24, 32  # of each split
READ_TWICE = 8
ODD_MULTIPLIER = 0x9E3779B1  # scatters whole numbers, and maps no two to one
MAX_SHUFFLED = 2**24  # an order of more samples would take too much memory

Read = tuple[int, int]  # a sample's index, and the seed of its random draws


class Splits:
    """The data sets of one `data` function with one choice of options."""

    def __init__(self, source: tuple[ModuleType, str, str, tuple[str, ...]]) -> None:
        """Load all splits. `source` is the module, its name, the options as YAML, and the further tests."""
        module, self.path, self.options, self.tests = source
        self.function, collate = module.data, getattr(module, "collate", None)
        self.collate = collate if callable(collate) else None
        self.layouts: dict[tuple[str, ...], tuple[TreeSpec, type | None]] = {}  # by a batch's fields
        self.seeds = {split: derive_seed("data", split) for split in (*SPLITS, *self.tests)}
        self.drawing: set[str] = set()  # the splits whose loading draws from the global generators
        self.files: list[str] = []  # those that loading opened
        with watching(self.files):
            self.sets = {split: self.load(split) for split in self.seeds}
        self.refuse_random_collate()
        total = sum(len(self.sets[split]) for split in SPLITS)
        if divides_one_pool(self.contents, self.drawing, total, self.seeds["train"]):
            # As in the user's own script, all splits must then see one division.
            self.seeds = dict.fromkeys(self.seeds, self.seeds["train"])
            self.sets |= {split: self.load(split) for split in self.drawing - {"train"}}
        for split in self.sets:
            if self.digests(split, READ_TWICE) != self.digests(split, READ_TWICE):
                raise InputError(
                    f"{self.call(split)} gives two samples for one index and seed, so no run would repeat. "
                    "Draw from the global generators of torch, NumPy or random, and change no stored sample."
                )

    def call(self, split: str) -> str:
        return f'{self.path}.data("{split}")'

    def contents(self, split: str, seed: int | None, most: int) -> set[str]:
        """Digests of a spread of the split, as it is or as `data` gives it under another seed."""
        samples = self.sets[split] if seed is None else self.load(split, seed)
        with seeded(0):  # one seed for all, so that augmentation changes a sample alike at any index
            reads = read(samples, ((index, 0) for index in evenly(len(samples), most)))
            return {digest_of(self.collated(split, [sample]).values()) for sample in reads}

    def refuse_random_collate(self) -> None:
        found = set()
        for seed in range(READ_TWICE) if self.collate else ():
            with seeded(0):
                samples = list(self.read("val", fixed_reads("val", evenly(len(self.sets["val"]), 4))))
                seed_all(seed)
                found.add(digest_of(self.collated("val", samples).values()))
        if len(found) > 1:
            raise InputError(
                f"{self.path}.collate() is random, so a score would depend on the batch size. Draw masks and "
                "noise in the Dataset's __getitem__, for one sample, and only pad in collate()."
            )

    def load(self, split: str, seed: int | None = None) -> Any:
        with seeded(self.seeds[split] if seed is None else seed):
            before = generator_states()
            found = self.function(split, **yaml.safe_load(self.options))
            self.drawing |= {split} if generator_states() != before else set()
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
        return read(self.sets[split], reads)

    def batch(self, split: str, reads: Iterable[Read]) -> Batch:
        with seeded(0):
            return self.collated(split, list(self.read(split, reads)))

    def fixed(self, split: str, indices: Iterable[int]) -> Batch:
        """A batch of these samples, with the same draws for every seed and arm."""
        return self.batch(split, fixed_reads(split, indices))

    def collated(self, split: str, samples: list[Any]) -> Batch:
        """Stack samples as a DataLoader would, and flatten the result to tensors by name."""
        if self.collate is None:
            return self.flattened(split, self.stacked(split, samples))
        # Copies, since collators take keys out of their samples.
        batch = self.flattened(split, self.collate([copy.copy(sample) for sample in samples]))
        if len(samples) == 1:
            return batch | {SAMPLE_DIGESTS: torch.tensor([int(digest_of(batch.values()), 16) >> 1])}
        alone = [self.collated(split, [sample])[SAMPLE_DIGESTS] for sample in samples]
        return batch | {SAMPLE_DIGESTS: torch.cat(alone)}

    def stacked(self, split: str, samples: list[Any]) -> Any:
        try:
            return default_collate(samples)
        except (TypeError, RuntimeError, KeyError) as error:
            if shortage(error):
                raise
            raise InputError(
                f"The samples of {self.call(split)} do not stack: {error}\nEach needs the same fields, as "
                "tensors, arrays, numbers or strings. Pad or crop each field, or write collate(samples)."
            ) from error

    def flattened(self, split: str, stacked: Any) -> Batch:
        mapping = type(stacked) if isinstance(stacked, UserDict) else None
        leaves, layout = tree_flatten_with_path(dict(stacked) if mapping else stacked, is_plain)
        batch = {
            f"batch{keystr(path)}{TEXT * is_plain(leaf)}": as_bytes(leaf) if is_plain(leaf) else leaf
            for path, leaf in leaves
        }
        if not batch or not all(isinstance(value, Tensor) for value in batch.values()):
            raise InputError(
                f"A batch of {self.call(split)} must stack to tensors, numbers or strings, alone or in "
                "tuples and dicts."
            )
        self.layouts.setdefault(tuple(batch), (layout, mapping))
        return batch

    def as_given(self, batch: Batch) -> Any:
        """The batch in the form of the user's samples."""
        names = tuple(name for name in batch if name != SAMPLE_DIGESTS)
        if names not in self.layouts:  # a loader's worker has met it first
            self.fixed("train", [0] * size_of(batch))
        if names not in self.layouts:
            raise InputError(f"Only some samples of {self.path}.data() have the fields {', '.join(names)}.")
        layout, mapping = self.layouts[names]
        given = tree_unflatten(
            [from_bytes(batch[k]) if k.endswith(TEXT) else batch[k] for k in names], layout
        )
        return mapping(given) if mapping else given

    def spread(self, split: str, most: int, most_bytes: int) -> list[int]:
        """Evenly spaced indices, of as many samples as the two limits allow."""
        size = sum(value.nbytes for value in self.fixed(split, [0]).values())
        return evenly(len(self.sets[split]), min(most, max(most_bytes // max(size, 1), MIN_READ)))

    def singly(self, split: str, indices: list[int]) -> Iterator[Batch]:
        """Yield each of these samples as a batch. Call it inside `seeded`."""
        return (self.collated(split, [sample]) for sample in self.read(split, fixed_reads(split, indices)))

    def digests(self, split: str, most: int) -> list[str]:
        with seeded(0):
            samples = self.singly(split, self.spread(split, most, IDENTIFYING_BYTES))
            return [digest_of(sample.values()) for sample in samples]

    @cached_property
    def spreads(self) -> dict[str, tuple[str, Sketch]]:
        """A digest and a sketch of a spread of each split's samples."""
        found = {}
        for split in self.sets:
            with seeded(0):
                samples = list(self.singly(split, self.spread(split, MAX_IDENTIFYING, IDENTIFYING_BYTES)))
            digests = "".join(digest_of(sample.values()) for sample in samples)
            found[split] = xxh3_64(digests.encode()).hexdigest(), Sketch(samples)
        return found

    @cached_property
    def extremes(self) -> dict[str, list[int]]:
        """Of a spread of each split, the samples on which a model is likeliest to fail."""
        found = {}
        for split in self.sets:
            indices = self.spread(split, MAX_IDENTIFYING, IDENTIFYING_BYTES)
            with seeded(0):
                traits = np.array([traits_of(sample) for sample in self.singly(split, indices)])
            found[split] = [indices[row] for row in traits.argmax(0)]
        return found


def traits_of(sample: Batch) -> np.ndarray:
    """A sample's size, and its counts of values that are not finite, negative integers (as -100) and 0."""
    traits = np.zeros(4, int)
    for field in tensors_of(sample).values():
        values = field.real.float().numpy(force=True)
        counted = ~np.isfinite(values), (values < 0) & (not field.is_floating_point()), values == 0
        traits += values.size, *map(np.count_nonzero, counted)
    return traits


def tensors_of(batch: Batch) -> Batch:
    """The fields that the user's functions get as tensors."""
    return {
        name: value for name, value in batch.items() if name != SAMPLE_DIGESTS and not name.endswith(TEXT)
    }


def read(samples: Any, reads: Iterable[Read]) -> Iterator[Any]:
    """Yield samples, each under its own seed. Call it inside `seeded`, which restores the generators."""
    for index, seed in reads:
        seed_all(seed)
        yield samples[index]


def generator_states() -> tuple:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().tolist()


class OwnBatches(Batches):
    def __init__(self, splits: Splits, seed: int, stage: str, batch_size: int) -> None:
        super().__init__(seed, stage, batch_size, len(splits.sets["train"]))
        self.splits = splits

    def training(self, step: int, positions: range) -> Batch:
        seeds = (derive_seed(self.seed, self.stage, "sample", step, position) for position in positions)
        indices = (self.sample_index(step, position) for position in positions)
        return self.splits.batch("train", zip(indices, seeds, strict=True))

    def digest(self, step: int, positions: range, batch: Batch) -> int:
        fields = {SAMPLE_DIGESTS: batch[SAMPLE_DIGESTS]} if SAMPLE_DIGESTS in batch else batch
        return super().digest(step, positions, fields)

    def sample_index(self, step: int, position: int) -> int:
        if self.epoch_size > MAX_SHUFFLED:
            return derive_seed(self.seed, self.stage, "index", step, position) % self.epoch_size
        return super().sample_index(step, position)


def fixed_reads(split: str, indices: Iterable[int]) -> Iterator[Read]:
    """Each index with a seed of its own.

    Generators keep 32 bits, so hashed seeds would collide and leak a sample.
    """
    offset = SPLITS.index(split) if split in SPLITS else derive_seed(split)
    return ((index, (3 * index + offset) * ODD_MULTIPLIER % 2**32) for index in indices)


def size_of(batch: Batch) -> int:
    return len(batch.get(SAMPLE_DIGESTS, next(iter(batch.values()))))


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = xxh3_64()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def is_plain(field: object) -> bool:
    """Whether a field is a Python value, or a list of them with one for each sample."""
    items = field if isinstance(field, list | tuple) and field else [field]
    return all(isinstance(item, str | int | float | None) for item in items)


def as_bytes(field: Any) -> Tensor:
    """[B,L] for a list and [L] for one value, padded with the spaces that JSON ignores."""
    if not isinstance(field, list | tuple):
        return as_bytes([field])[0]
    rows = [json.dumps(item).encode() for item in field]
    width = max(map(len, rows))
    return torch.tensor([list(row.ljust(width)) for row in rows], dtype=torch.uint8)


def from_bytes(rows: Tensor) -> Any:
    return (
        json.loads(bytes(rows.cpu().numpy())) if rows.ndim == 1 else [from_bytes(row) for row in rows.cpu()]
    )
