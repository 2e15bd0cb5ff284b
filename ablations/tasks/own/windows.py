"""Find sequences that are overlapping windows of one longer sequence.

Two such windows agree from the beginning of one to the end of the other. A stock phrase, a prompt or a
chance match also occurs among other neighbours, so a stretch counts only if all its occurrences agree.
"""

from collections.abc import Iterator

import numpy as np

from ablations.training.batches import Batch

MIN_LENGTH, MIN_STRETCH = 8, 4  # tokens
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
TABLE_SHIFT = np.uint64(42)  # leaves the bits of a hash that index a table


def sequences_in(sample: Batch) -> Iterator[tuple[str, np.ndarray]]:
    """Each axis of a batch of one that may be a sequence, with a hash [T] of what lies at each position."""
    for name, field in sample.items():
        values = np.atleast_1d(field.real.double().numpy(force=True).squeeze())
        for axis in range(values.ndim) if values.ndim < 3 else [0]:
            if (length := values.shape[axis]) >= MIN_LENGTH:
                bits = np.ascontiguousarray(values.swapaxes(0, axis)).reshape(length, -1).view(np.uint64)
                factors = np.full(bits.shape[1], MULTIPLIER).cumprod()
                yield f"axis {axis} of {name}" if axis else name, (bits ^ (bits >> np.uint64(32))) @ factors


def overlapping(held_out: list[np.ndarray], train: list[np.ndarray]) -> int:
    """How many of the held-out sequences overlap a training sequence."""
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

    overlaps, hashes, own, size = set(), tokens, held_out, 1
    while size < max(map(len, held_out)) / 2:  # each round doubles the stretches that are hashed
        hashes, *own = (
            part[:-size] * (MULTIPLIER + np.uint64(2 * size)) + part[size:] for part in (hashes, *own)
        )
        size *= 2
        ends = [
            (index, offset)
            for index, part in enumerate(own)
            for offset in (0, len(part) - 1)
            if len(part) > 1 and size >= max(MIN_STRETCH, len(held_out[index]) / 8)
        ]
        if not ends:
            continue
        wanted = np.array([own[index][offset] for index, offset in ends])
        buckets = [(part >> TABLE_SHIFT).astype(np.int32) for part in (hashes, wanted)]
        places = np.flatnonzero(np.isin(buckets[0], buckets[1], kind="table"))
        places = places[places + size <= bounds[bounds.searchsorted(places, "right")]]  # within one sequence
        places = places[hashes[places].argsort()]
        firsts, lasts = hashes[places].searchsorted(wanted), hashes[places].searchsorted(wanted, "right")
        for (index, offset), first, last in zip(ends, firsts, lasts, strict=True):
            occurrences = places[first:last]
            if len(occurrences) and all(agrees(held_out[index], offset, place) for place in occurrences):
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
