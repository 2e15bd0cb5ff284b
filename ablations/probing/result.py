"""What a probe measured, and the choice that follows from it."""

from dataclasses import dataclass, field
from math import isfinite, nan
from pathlib import Path
from statistics import fmean
from typing import Any

from pandas import DataFrame, Series

from ablations.probing.settings import Layout, Setting, name_of
from ablations.studies.statistics import estimate


def interval(values: list[float]) -> tuple[float, float, float]:
    """The mean, and the ends of its 95% t interval. One value has no ends, and they are NaN."""
    if not all(map(isfinite, values)):
        return nan, nan, nan
    found = estimate(values)
    return fmean(values), nan if found.low is None else found.low, nan if found.high is None else found.high


@dataclass
class Errors:
    errors: list[float]  # one for each input

    @property
    def error(self) -> float:
        return interval(self.errors)[0]

    @property
    def error_high(self) -> float:
        return interval(self.errors)[2]


@dataclass
class Measurement(Errors):
    """One setting on all inputs."""

    setting: Setting
    recalls: list[float]  # each layer's mass recall
    speedup: float
    backend: str

    def row(self) -> dict[str, Any]:
        return self.setting._asdict() | {
            "select": name_of(self.setting.select),
            "mass_recall": fmean(self.recalls or [nan]),
            "error": self.error,
            "error_high": self.error_high,
            "speedup": self.speedup,
        }

    def within(self, tolerance: float) -> bool:
        return self.error_high <= tolerance


@dataclass
class TextMeasurement(Measurement):
    """A language model's errors are the rises of its loss over dense attention's, first on ordinary text."""

    quoted_errors: list[float]
    losses: list[float]  # on text and on quotes

    def row(self) -> dict[str, Any]:
        row = super().row() | dict(zip(("text_loss", "quoted_loss"), self.losses, strict=True))
        quoted = Errors(self.quoted_errors)
        return row | {"quoted_error": quoted.error, "quoted_error_high": quoted.error_high}

    def within(self, tolerance: float) -> bool:
        bounds = self.error_high, Errors(self.quoted_errors).error_high
        return self.setting.select != "dense" and all(bound <= tolerance for bound in bounds)


@dataclass
class PerLayer(Errors):
    """As many tiles as `base` keeps, allocated among the layers. Its errors are those of the last inputs."""

    base: Measurement
    topk: list[int]

    @property
    def even_errors(self) -> list[float]:
        """The errors of `base` on the same inputs."""
        return self.base.errors[-len(self.errors) :]

    @property
    def difference(self) -> tuple[float, float, float]:
        """Its error less that of `base`, paired by input: the mean and the ends of its interval."""
        return interval([ours - even for ours, even in zip(self.errors, self.even_errors, strict=True)])


@dataclass
class ProbeResult:
    """What `ablations.probe` returns (docs/probe.md)."""

    name: str
    layout: Layout
    max_error: float
    measure: str  # the error's name
    trials: list[Measurement] = field(repr=False)
    facts: dict[str, str] = field(repr=False)  # on what and how it was measured
    warnings: list[str] = field(repr=False)
    per_layer: PerLayer | None = field(default=None, repr=False)
    folder: Path | None = None

    @property
    def inputs(self) -> int:
        return len(self.trials[0].errors)

    @property
    def tolerable(self) -> list[Measurement]:
        return [trial for trial in self.trials if trial.within(self.max_error)]

    @property
    def chosen(self) -> Measurement | None:
        return min(self.tolerable, key=lambda trial: (trial.setting.density, trial.error), default=None)

    @property
    def best_sparse(self) -> Measurement | None:
        """The choice if it drops any tile, and otherwise the setting with the least error that does."""
        sparse = [one for one in self.trials if one.setting.topk < self.layout.tiles(one.setting.tile)]
        finite = [one for one in sparse if isfinite(one.error)]
        return self.chosen if self.chosen in sparse else min(finite, key=lambda one: one.error, default=None)

    @property
    def table(self) -> DataFrame:
        return DataFrame([trial.row() for trial in self.trials])

    @property
    def choice(self) -> Series | None:
        """The row of least density whose `error_high` is within `max_error`."""
        return None if self.chosen is None else self.table.iloc[self.trials.index(self.chosen)]

    @property
    def code(self) -> str | None:
        """The line that applies the choice."""
        return None if self.chosen is None else self.code_for(self.chosen, self.chosen.setting.topk)

    def code_for(self, trial: Measurement, topk: int | list[int]) -> str:
        (grid, prefix), select = self.layout, trial.setting.select
        options = {"grid": grid, "tile": trial.setting.options["tile"], "topk": topk, "prefix": prefix}
        if select != "mean":
            options["select"] = f'"{select}"' if isinstance(select, str) else name_of(select)
        given = ", ".join(f"{name}={value}" for name, value in options.items() if value)
        return f"with ablations.kernels.use_ltm({given}):"
