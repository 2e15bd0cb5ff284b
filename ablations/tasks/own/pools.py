"""Does `data` divide fixed samples at random, as `random_split` does, or generate them?

The splits of a pool are disjoint only under one seed, and those of a generator only under different seeds.
"""

import math
from collections.abc import Callable, Collection

HELD_OUT = ("val", "test")
MIN_COMPARED = 1024  # samples of a split
MAX_DIVISIONS = 32  # loads of a split under other seeds

# A split, a seed in place of its own, and the most samples to read -> their digests.
Contents = Callable[[str, int | None, int], set[str]]


def divides_one_pool(contents: Contents, drawing: Collection[str], total: int, shared_seed: int) -> bool:
    """`drawing` are the splits that draw from the global generators, and `total` counts all samples."""
    most = max(MIN_COMPARED, 4 * math.isqrt(total))

    def repeats(split: str) -> bool:
        """Whether other seeds hold out some of the same samples, but not just the same."""
        seen = contents(split, None, most)
        divisions = math.ceil(math.sqrt(24 * total) / len(seen))  # in which a pool repeats a dozen samples
        for seed in range(min(divisions, MAX_DIVISIONS)):
            if not seen.isdisjoint(again := contents(split, seed, most)):
                return again != seen
            seen |= again
        return False

    if not any(repeats(split) for split in HELD_OUT if split in drawing):
        return False
    # A generator of few different samples repeats them too, but one seed gives all its splits the same.
    val, test = (contents(split, shared_seed, most) for split in HELD_OUT)
    return 2 * len(val & test) < min(len(val), len(test))
