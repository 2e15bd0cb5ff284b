"""Is a held-out sample among the training samples, whole or as an overlapping window?"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ablations.data.imagery import evenly
from ablations.store.study import Check
from ablations.tasks.own.samples import READ_TWICE, Splits, digest_of, tensors_of
from ablations.tasks.own.windows import overlapping, sequences_in
from ablations.training.randomness import seeded

MAX_SEARCHED, SEARCHED_BYTES = 2**16, 2**30  # of each split
SMALLEST_INPUT = 16  # numbers in a field, beside which single numbers and strings count as labels or names
MAX_WINDOWS = 256  # of a held-out split, whose overlaps are looked for
MAX_OVERLAPPING = 1 / 3  # of those. Real text repeats a passage now and then
IF_MEANT = "If they are meant, set own.allow_leaks=true."


class Contents(NamedTuple):
    digests: dict[int, str]  # of each sample's input, by its index
    sequences: dict[str, list[np.ndarray]]  # by field and axis


def leakage_check(splits: Splits) -> Check:
    searched = {split: splits.spread(split, MAX_SEARCHED, SEARCHED_BYTES) for split in splits.sets}
    held_out = {split: contents(splits, split, indices) for split, indices in searched.items()}
    train = held_out.pop("train")
    trained = {digest: index for index, digest in train.digests.items()}
    leaks = [
        f"{split}[{index}], which is train[{trained[digest]}]"
        for split, found in held_out.items()
        for index, digest in found.digests.items()
        if digest in trained
    ]
    if leaks:
        return Check(
            "Leakage",
            "failed",
            f"Training has {len(leaks):,} of the held-out samples, such as {leaks[0]}. If data() splits at "
            f"random, give it a generator with a fixed seed. {IF_MEANT}",
        )
    for split, found in held_out.items():
        for field, sequences in found.sequences.items():
            tried = [sequences[index] for index in evenly(len(sequences), MAX_WINDOWS)]
            count = overlapping(tried, train.sequences.get(field, []))
            if count > MAX_OVERLAPPING * len(tried) + len(tried) ** 0.5:  # with two standard errors
                return Check(
                    "Leakage",
                    "failed",
                    f"Of {len(tried)} samples of {split}, {count} overlap a training sample in {field}. If "
                    f"they are windows of one sequence, split it first, and then cut them. {IF_MEANT}",
                )
    read, total = sum(map(len, searched.values())), sum(map(len, splits.sets.values()))
    if read < total:
        return Check(
            "Leakage", "unverified", f"None found, but only {read:,} of {total:,} samples were compared."
        )
    if is_augmented(splits):
        return Check(
            "Leakage", "unverified", "None found, but training samples are random, which can hide one."
        )
    return Check("Leakage", "passed", "No held-out sample equals or overlaps a training sample.")


def contents(splits: Splits, split: str, indices: list[int]) -> Contents:
    found, sizes = Contents({}, defaultdict(list)), {}
    with seeded(0):
        for index, fields in zip(indices, splits.singly(split, indices), strict=True):
            arrays = {name: value for name, value in tensors_of(fields).items() if value.numel() > 1}
            has_input = any(value.numel() >= SMALLEST_INPUT for value in arrays.values())
            found.digests[index] = digest_of((arrays if has_input else fields).values())
            sizes[index] = max((value.numel() for value in arrays.values()), default=1)
            for name, sequence in sequences_in(arrays):
                found.sequences[name].append(sequence)
    # Among samples of many lengths, the very short ones recur by chance, as a line that says "Yes." does.
    shortest = min(SMALLEST_INPUT, np.median(list(sizes.values())) / 2)
    return found._replace(digests={at: one for at, one in found.digests.items() if sizes[at] >= shortest})


def is_augmented(splits: Splits) -> bool:
    """Whether a training sample changes with the seed of its draws."""
    return any(
        len({digest_of(splits.batch("train", [(index, seed)]).values()) for seed in range(4)}) > 1
        for index in splits.spread("train", READ_TWICE, SEARCHED_BYTES)
    )
