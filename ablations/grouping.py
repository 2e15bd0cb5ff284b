"""Grouping that keeps the order of first appearance, which is the order of the study's arms."""

from collections.abc import Iterable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def distinct(keys: Iterable[K]) -> list[K]:
    return list(dict.fromkeys(keys))


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups
