"""Assign whole blocks, chips or clips to splits. By pixel it would leak: neighbours share their label."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from ablations.data.dataset import SPLITS, TRANSFER
from ablations.data.files.tables import read_names
from ablations.errors import InputError

FRACTIONS = np.array([0.60, 0.15, 0.25])  # train, val, test


def split_blocks(class_counts: np.ndarray, seed: int) -> list[str]:
    """Pixels of each class in each block [blocks, classes] -> each block's split.

    Blocks are placed one by one, those with the rarest classes first, where they bring the splits'
    fractions of each class closest to FRACTIONS. Labelled and unlabelled blocks count as two more classes.
    """
    labelled = class_counts.any(1)
    counts = np.column_stack([class_counts, labelled, ~labelled])
    portions = counts / counts.sum(0).clip(min=1)
    rarity = np.where(counts > 0, (counts > 0).sum(0), np.inf).min(1)
    shuffled = np.random.default_rng(seed).permutation(len(counts))
    held = np.zeros((len(FRACTIONS), counts.shape[1]))
    splits = np.empty(len(counts), dtype=np.int64)
    for block in shuffled[np.argsort(rarity[shuffled], kind="stable")]:
        # The growth of sum((held - fraction)^2 / fraction), less what is the same for every split.
        splits[block] = np.argmin((2 * held + portions[block]) @ portions[block] / FRACTIONS)
        held[splits[block]] += portions[block]
    return [SPLITS[index] for index in splits]


def by_split(parts: list, chosen: list[str]) -> dict[str, list]:
    """Group the parts by the split that was chosen for each. A model from other data is scored on all."""
    pairs = list(zip(parts, chosen, strict=True))
    return {split: [part for part, name in pairs if name == split] for split in SPLITS} | {TRANSFER: parts}


def read_lists(
    lists: Mapping[str, Path], resolve: Callable[[str, Path], str] = lambda entry, path: entry
) -> dict[str, list[str]]:
    """Each split's names, sorted. `resolve` gives the name that a list's entry stands for, or refuses it."""
    owners: dict[str, str] = {}
    for split, path in lists.items():
        for entry in read_names(path):
            if (owner := owners.setdefault(resolve(entry, path), split)) != split:
                raise InputError(f"{entry} is in both {lists[owner]} and {path}. Keep it in one.")
    return {split: sorted(name for name, owner in owners.items() if owner == split) for split in lists}
