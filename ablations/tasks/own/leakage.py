"""The Leakage check: whether training has a held-out sample, whole or as an overlapping window."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ablations.data.dataset import evenly
from ablations.operators.model_checks import Finding
from ablations.tasks.own.samples import READ_TWICE, Splits, digest_of, tensors_of
from ablations.training.batches import Batch

MAX_SEARCHED, SEARCHED_BYTES = 2**16, 2**30  # of each split
SMALLEST_INPUT = 16  # numbers in a field, beside which single numbers and strings count as labels or names
MAX_WINDOWS = 256  # of a held-out split, whose overlaps are looked for
MAX_OVERLAPPING = 1 / 3  # of those. Real text repeats a passage now and then
MIN_LENGTH, MIN_STRETCH = 8, 4  # tokens
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
TABLE_SHIFT = np.uint64(42)  # leaves the bits of a hash that index a table
IF_MEANT = "If they are meant, set own.allow_leaks=true."


class Contents:
    """What is compared of a split."""

    def __init__(self, splits: Splits, split: str) -> None:
        self.sequences: dict[str, list[np.ndarray]] = defaultdict(list)  # by field and axis
        samples = splits.survey(split, self.read, MAX_SEARCHED, SEARCHED_BYTES)
        self.count = len(samples)
        # Among samples of many lengths, the very short ones recur by chance, as a line that says "Yes." does.
        shortest = min(SMALLEST_INPUT, np.median([size for _, size in samples.values()]) / 2)
        self.digests = {index: digest for index, (digest, size) in samples.items() if size >= shortest}

    def read(self, sample: Batch) -> tuple[str, int]:
        """Keep a sample's sequences, and return the digest and the size of its input."""
        arrays = {name: value for name, value in tensors_of(sample).items() if value.numel() > 1}
        for name, sequence in sequences_in(arrays):
            self.sequences[name].append(sequence)
        size = max((value.numel() for value in arrays.values()), default=1)
        return digest_of(arrays if size >= SMALLEST_INPUT else sample), size


def leakage_check(splits: Splits) -> Finding:
    held_out = {split: Contents(splits, split) for split in splits.sets}
    read, total = sum(found.count for found in held_out.values()), sum(map(len, splits.sets.values()))
    train = held_out.pop("train")
    trained = {digest: index for index, digest in train.digests.items()}
    leaks = [
        f"{split}[{index}], which is train[{trained[digest]}]"
        for split, found in held_out.items()
        for index, digest in found.digests.items()
        if digest in trained
    ]
    if leaks:
        return "failed", (
            f"Training has {len(leaks):,} of the held-out samples, such as {leaks[0]}. If data() splits at "
            f"random, give it a generator with a fixed seed. {IF_MEANT}"
        )
    for split, found in held_out.items():
        for field, sequences in found.sequences.items():
            tried = [sequences[index] for index in evenly(len(sequences), MAX_WINDOWS)]
            count = count_overlaps(tried, train.sequences[field])
            if count > MAX_OVERLAPPING * len(tried) + len(tried) ** 0.5:  # with two standard errors
                return "failed", (
                    f"Of {len(tried)} samples of {split}, {count} overlap a training sample in {field}. If "
                    f"they are windows of one sequence, split it first, and then cut them. {IF_MEANT}"
                )
    if read < total:
        return "unverified", f"None found, but only {read:,} of {total:,} samples were compared."
    for index in evenly(train.count, READ_TWICE):
        if len({digest_of(splits.batch("train", [(index, seed)])) for seed in range(4)}) > 1:  # augmentation
            return "unverified", "None found, but training samples are random, which can hide one."
    return "passed", "No held-out sample equals or overlaps a training sample."


def sequences_in(sample: Batch) -> Iterator[tuple[str, np.ndarray]]:
    """Each axis of a batch of one that may be a sequence, with a hash [T] of what lies at each position."""
    for name, field in sample.items():
        values = np.atleast_1d(field.real.double().numpy(force=True).squeeze())
        for axis in range(values.ndim) if values.ndim < 3 else [0]:
            if (length := values.shape[axis]) >= MIN_LENGTH:
                bits = np.ascontiguousarray(values.swapaxes(0, axis)).reshape(length, -1).view(np.uint64)
                factors = np.full(bits.shape[1], MULTIPLIER).cumprod()
                yield f"axis {axis} of {name}" if axis else name, (bits ^ (bits >> np.uint64(32))) @ factors


def count_overlaps(held_out: list[np.ndarray], train: list[np.ndarray]) -> int:
    """How many of the held-out sequences overlap a training sequence.

    Two windows of one sequence agree from the beginning of one to the end of the other. A stock phrase or a
    chance match also occurs among other neighbours, so a stretch counts only if all its occurrences agree.
    """
    # A field with few different values, such as the hours of a day, says nothing of its sample.
    if 2 * len({hash(sequence.tobytes()) for sequence in train}) <= len(train):
        return 0
    trimmed = without_frame([*held_out, *train])
    held_out, train = trimmed[: len(held_out)], trimmed[len(held_out) :]
    tokens, bounds = np.concatenate(train), np.cumsum([0, *map(len, train)])

    def agrees(sequence: np.ndarray, offset: int, found_at: int) -> bool:
        """Whether it equals the training sequence wherever both lie, with `offset` put on `found_at`."""
        index, start = bounds.searchsorted(found_at, "right"), found_at - offset
        first, last = max(start, bounds[index - 1]), min(start + len(sequence), bounds[index])
        return np.array_equal(tokens[first:last], sequence[first - start : last - start])

    overlaps, hashes, held, size = set(), tokens, held_out, 1
    while size < max(map(len, held_out)) / 2:  # each round doubles the stretches that are hashed
        factor = MULTIPLIER + np.uint64(2 * size)
        hashes, *held = (part[:-size] * factor + part[size:] for part in (hashes, *held))
        size *= 2
        ends = [
            (index, offset)
            for index, part in enumerate(held)
            for offset in (0, len(part) - 1)
            if len(part) > 1 and size >= max(MIN_STRETCH, len(held_out[index]) / 8)
        ]
        if not ends:
            continue
        wanted = np.array([held[index][offset] for index, offset in ends])
        buckets = [(part >> TABLE_SHIFT).astype(np.int32) for part in (hashes, wanted)]
        found = np.flatnonzero(np.isin(buckets[0], buckets[1], kind="table"))
        found = found[found + size <= bounds[bounds.searchsorted(found, "right")]]  # within one sequence
        found = found[hashes[found].argsort()]
        firsts, lasts = hashes[found].searchsorted(wanted), hashes[found].searchsorted(wanted, "right")
        for (index, offset), first, last in zip(ends, firsts, lasts, strict=True):
            occurrences = found[first:last]
            if len(occurrences) and all(agrees(held_out[index], offset, at) for at in occurrences):
                overlaps.add(index)
    return len(overlaps)


def without_frame(sequences: list[np.ndarray]) -> list[np.ndarray]:
    """The sequences without the padding at their ends, and without a prompt or an ending that all share."""
    for _ in ("beginning", "end"):
        sequences = [
            one[(one != one[0]).argmax() :] if len(one) > 1 and one[0] == one[1] else one for one in sequences
        ]
        shared, shortest = 0, min(map(len, sequences))
        while shared < shortest and all(one[shared] == sequences[0][shared] for one in sequences):
            shared += 1
        sequences = [one[shared:][::-1] for one in sequences]
    return sequences
