"""What a task's metrics mean, and what reports call them. A metric is `<split>/[<subset>/]<measure>`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Direction = Literal["max", "min"]
SPLITS = {"test": "test", "val": "validation"}


@dataclass(frozen=True)
class Measure:
    title: str
    direction: Direction
    margin: float = 0.01  # the difference within which two arms count as equal, unless the plan says
    unit: str = ""


@dataclass(frozen=True)
class Subset:
    kind: str  # what it is one of, such as "language"
    title: str
    short_title: str = ""  # on an axis


@dataclass(frozen=True)
class Glossary:
    measures: dict[str, Measure]
    subsets: dict[str, Subset] = field(default_factory=dict)  # `name` also stands for `name/1`, `name/2`...
    stages: dict[str, str] = field(default_factory=dict)  # titles, in the order of training
    groups: dict[str, str] = field(default_factory=dict)  # what a heading such as `data=recall` stands for

    def __or__(self, other: "Glossary") -> "Glossary":
        return Glossary(**{name: ours | getattr(other, name) for name, ours in vars(self).items()})

    def measure(self, metric: str) -> Measure | None:
        return self.measures.get(metric.rpartition("/")[2])

    def measure_title(self, metric: str) -> str:
        """`test/fr/acc` -> `accuracy`."""
        return measure.title if (measure := self.measure(metric)) else metric.rpartition("/")[2]

    def metric_title(self, metric: str) -> str:
        """`test/fr/acc` -> `test accuracy (French)`. Any other key stands for itself."""
        match metric.split("/"):
            case [split, name] if split in SPLITS and name in self.measures:
                return f"{SPLITS[split]} {self.measures[name].title}"
            case [split, subset, name] if split in SPLITS and name in self.measures:
                title = self.subsets[subset].title if subset in self.subsets else subset
                return f"{SPLITS[split]} {self.measures[name].title} ({title})"
        return metric

    def axis_title(self, metric: str) -> str:
        """`test/revisit/psnr` -> `test PSNR (dB)`."""
        split, unit = metric.partition("/")[0], (measure := self.measure(metric)) and measure.unit
        return f"{SPLITS.get(split, split)} {self.measure_title(metric)}{f' ({unit})' if unit else ''}"

    def breakdown(self, metric: str, metrics: Iterable[str]) -> tuple[str, dict[str, str]]:
        """The kind of the subsets on which `metric`'s measure was taken, and {short title: metric}."""
        kind, found = "subset", {}
        for key in metrics:
            split, *path = key.split("/")
            if split != metric.partition("/")[0] or len(path) < 2 or path[-1] != metric.rpartition("/")[2]:
                continue
            subset = self.subsets.get(path[0], Subset(kind, path[0]))
            if len(path) == 2:
                kind, found[subset.short_title or subset.title] = subset.kind, key
            elif len(path) == 3 and path[1].isdigit():
                kind, found[path[1]] = subset.kind, key
        return kind, found
