"""Is a validation or test sample among the training samples?"""

from collections.abc import Iterator

from ablations.store.study import Check
from ablations.tasks.own.samples import READ_TWICE, TEXT, Splits, digest_of, fixed_reads
from ablations.training.randomness import seeded

MOST_SEARCHED, SEARCHED_BYTES = 2**16, 2**30  # of each split
SMALLEST_INPUT = 16  # numbers in a field, beside which single numbers and strings count as labels or names


def leakage_check(splits: Splits) -> Check:
    searched = {split: splits.spread(split, MOST_SEARCHED, SEARCHED_BYTES) for split in splits.sets}
    trained = {content: index for index, content in contents(splits, "train", searched["train"])}
    leaks = [
        f"{split}[{index}], which is train[{trained[content]}]"
        for split in ("val", "test")
        for index, content in contents(splits, split, searched[split])
        if content in trained
    ]
    if leaks:
        return Check(
            "Leakage",
            "failed",
            f"Training has {len(leaks):,} of the held-out samples, such as {leaks[0]}. If data() splits at "
            "random, give it a generator with a fixed seed. If they are meant, set own.allow_leaks=true.",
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
    return Check("Leakage", "passed", "No validation or test sample equals a training sample.")


def contents(splits: Splits, split: str, indices: list[int]) -> list[tuple[int, str]]:
    """Each index, and a digest of that sample's input."""

    def digests() -> Iterator[str]:
        for sample in splits.read(split, fixed_reads(split, indices)):
            fields = splits.collated(split, [sample])
            arrays = [
                value for name, value in fields.items() if value.numel() > 1 and not name.endswith(TEXT)
            ]
            has_input = any(value.numel() >= SMALLEST_INPUT for value in arrays)
            yield digest_of(arrays if has_input else fields.values())

    with seeded(0):
        return list(zip(indices, digests(), strict=True))


def is_augmented(splits: Splits) -> bool:
    """Whether a training sample changes with the seed of its draws."""
    return any(
        len({digest_of(splits.batch("train", [(index, seed)]).values()) for seed in range(4)}) > 1
        for index in splits.spread("train", READ_TWICE, SEARCHED_BYTES)
    )
