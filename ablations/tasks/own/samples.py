"""A user's data sets, read so that a sample depends only on its seed, and cut into the harness's batches."""

import copy
import json
import math
import random
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import yaml
from torch import Tensor
from torch.utils._pytree import TreeSpec, keystr, tree_flatten_with_path, tree_unflatten
from torch.utils.data import DataLoader, IterableDataset, default_collate
from xxhash import xxh3_64

from ablations.data.dataset import evenly
from ablations.errors import InputError, shortage
from ablations.identity.sketch import Sketch, watching
from ablations.models.initialisation import derive_seed
from ablations.tasks.own.weighted import described
from ablations.training.batches import Batch
from ablations.training.randomness import seed_all, seeded

T = TypeVar("T")

SPLITS = ("train", "val", "test")
TEXT = " as text"  # ends the name of a field that holds plain values, as the bytes of their JSON
SAMPLE_DIGESTS = "_samples"  # beside the fields of `collate`, whose padding depends on the whole batch
MAX_IDENTIFYING, IDENTIFYING_BYTES, MIN_READ = 1024, 2**24, 32  # of each split
READ_TWICE = 8
MIN_COMPARED, MAX_RELOADS = 1024, 32  # samples and loads of a split, to tell whether it is drawn from a pool
ODD_MULTIPLIER = 0x9E3779B1  # scatters integers, and maps no two to one

Read = tuple[int, int]  # a sample's index, and the seed of its random draws


class Summary(NamedTuple):
    """What evenly spaced samples of a split show."""

    digest: str
    sketch: Sketch
    extremes: list[int]  # the samples on which a model is likeliest to fail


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
        if self.divides_one_pool():
            # As in the user's own script, all splits must then see one division.
            self.seeds = dict.fromkeys(self.seeds, self.seeds["train"])
            self.sets |= {split: self.load(split) for split in self.drawing - {"train"}}
        for split in self.sets:
            if self.digests(split) != self.digests(split):
                raise InputError(
                    f"{self.call(split)} gives two samples for one index and seed, so no run would repeat. "
                    "Draw from the global generators of torch, NumPy or random, and change no stored sample."
                )

    def call(self, split: str) -> str:
        return f'{self.path}.data("{split}")'

    def load(self, split: str, seed: int | None = None) -> Any:
        with seeded(self.seeds[split] if seed is None else seed):
            before = generator_states()
            found = self.function(split, **yaml.safe_load(self.options))
            self.drawing |= {split} if generator_states() != before else set()
        if problem := problem_of(found):
            raise InputError(f"{self.call(split)} {problem}")
        return found

    def divides_one_pool(self) -> bool:
        """Whether `data` divides fixed samples at random, as `random_split` does, or else generates them.

        The splits of a pool are disjoint only under one seed, and those of a generator only under several.
        """
        total = sum(len(self.sets[split]) for split in SPLITS)

        def contents(split: str, seed: int | None = None) -> set[str]:
            samples = self.sets[split] if seed is None else self.load(split, seed)
            indices = evenly(len(samples), max(MIN_COMPARED, 4 * math.isqrt(total)))
            with seeded(0):  # one seed for all, so that augmentation changes a sample alike at any index
                reads = read(samples, ((index, 0) for index in indices))
                return {digest_of(self.collated(split, [sample])) for sample in reads}

        def repeats(split: str) -> bool:
            """Whether other seeds hold out some of the same samples, but not just the same."""
            seen = contents(split)
            reloads = math.ceil(math.sqrt(24 * total) / len(seen))  # in which a pool repeats a dozen samples
            for seed in range(min(reloads, MAX_RELOADS)):
                if not seen.isdisjoint(again := contents(split, seed)):
                    return again != seen
                seen |= again
            return False

        if not any(repeats(split) for split in ("val", "test") if split in self.drawing):
            return False
        # A generator of few different samples repeats them too, but one seed gives all its splits the same.
        val, test = (contents(split, self.seeds["train"]) for split in ("val", "test"))
        return 2 * len(val & test) < min(len(val), len(test))

    def refuse_random_collate(self) -> None:
        found, val = set(), self.sets["val"]
        for seed in range(READ_TWICE) if self.collate else ():
            with seeded(0):
                samples = list(read(val, fixed_reads("val", evenly(len(val), 4))))
                seed_all(seed)
                found.add(digest_of(self.collated("val", samples)))
        if len(found) > 1:
            raise InputError(
                f"{self.path}.collate() is random, so a score would depend on the batch size. Draw masks and "
                "noise in the Dataset's __getitem__, for one sample, and only pad in collate()."
            )

    def batch(self, split: str, reads: Iterable[Read]) -> Batch:
        with seeded(0):
            return self.collated(split, list(read(self.sets[split], reads)))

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
            return batch | {SAMPLE_DIGESTS: torch.tensor([int(digest_of(batch), 16) >> 1])}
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
            fields = "tensors, numbers or strings, alone or in tuples and dicts"
            raise InputError(f"A batch of {self.call(split)} must stack to {fields}.")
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
        leaves = [from_bytes(batch[name]) if name.endswith(TEXT) else batch[name] for name in names]
        given = tree_unflatten(leaves, layout)
        return mapping(given) if mapping else given

    def survey(self, split: str, describe: Callable[[Batch], T], limit: int, max_bytes: int) -> dict[int, T]:
        """Describe evenly spaced samples, each as a batch of one, as many as the two limits allow."""
        samples, size = self.sets[split], sum(value.nbytes for value in self.fixed(split, [0]).values())
        indices = evenly(len(samples), min(limit, max(max_bytes // max(size, 1), MIN_READ)))
        with seeded(0):
            reads = zip(indices, read(samples, fixed_reads(split, indices)), strict=True)
            return {index: describe(self.collated(split, [sample])) for index, sample in reads}

    def digests(self, split: str) -> dict[int, str]:
        return self.survey(split, digest_of, READ_TWICE, IDENTIFYING_BYTES)

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        found = {}
        for split in self.sets:
            samples = self.survey(split, dict, MAX_IDENTIFYING, IDENTIFYING_BYTES)
            digest = xxh3_64("".join(map(digest_of, samples.values())).encode()).hexdigest()
            rows = np.argmax([traits_of(sample) for sample in samples.values()], axis=0)
            found[split] = Summary(digest, Sketch(samples.values()), [list(samples)[row] for row in rows])
        return found


def problem_of(found: Any) -> str | None:
    """Why what `data` returned is no data set that we can use."""
    if isinstance(found, DataLoader):
        return "returned a DataLoader. Return its Dataset: we draw the batches."
    if isinstance(found, IterableDataset | Iterator):
        return (
            "returned an iterable data set, which cannot resume, or give all arms the same batches. "
            "Return a map-style one, with __len__ and __getitem__, or a list."
        )
    is_tensors = isinstance(found, tuple) and all(hasattr(part, "shape") for part in found)
    is_indexed = hasattr(found, "__len__") and hasattr(found, "__getitem__")
    if is_tensors or isinstance(found, dict | str) or not is_indexed:
        wanted = "a data set with __len__ and __getitem__, such as TensorDataset(inputs, targets)"
        return f"returned {described(found)}. It must return {wanted}."
    return None if len(found) else f"is empty. It needs samples for each of {', '.join(SPLITS)}."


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
    return {name: batch[name] for name in batch if name != SAMPLE_DIGESTS and not name.endswith(TEXT)}


def read(samples: Any, reads: Iterable[Read]) -> Iterator[Any]:
    """Yield samples, each under its own seed. Call it inside `seeded`, which restores the generators."""
    for index, seed in reads:
        seed_all(seed)
        yield samples[index]


def generator_states() -> tuple:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().tolist()


def fixed_reads(split: str, indices: Iterable[int]) -> Iterator[Read]:
    """Each index with a seed of its own.

    Generators keep 32 bits, so hashed seeds would collide and leak a sample.
    """
    offset = SPLITS.index(split) if split in SPLITS else derive_seed(split)
    return ((index, (3 * index + offset) * ODD_MULTIPLIER % 2**32) for index in indices)


def size_of(batch: Batch) -> int:
    return len(batch.get(SAMPLE_DIGESTS, next(iter(batch.values()))))


def digest_of(batch: Batch) -> str:
    digest = xxh3_64()
    for tensor in batch.values():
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
    rows = rows.cpu()
    return json.loads(bytes(rows.numpy())) if rows.ndim == 1 else [from_bytes(row) for row in rows]
