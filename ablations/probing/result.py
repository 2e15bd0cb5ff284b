"""What a probe measured, and the choice that follows from it."""

from dataclasses import dataclass, field
from math import inf, isfinite, nan
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ablations.probing.settings import Layout, Setting, name_of

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def interval(values: list[float]) -> tuple[float, float, float]:
    """The mean, and the ends of its 95% t interval. One value has no ends, and they are NaN."""
    from ablations.studies.statistics import estimate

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
    density: float
    recalls: list[float]  # each layer's mass recall
    speedup: float
    backend: str

    def row(self) -> dict[str, Any]:
        return self.setting._asdict() | {
            "select": name_of(self.setting.select),
            "density": self.density,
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
    """As many tiles as `base` keeps, dealt out among the layers. Its errors are those of the last inputs."""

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
    cautions: list[str] = field(repr=False)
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
        return min(self.tolerable, key=lambda trial: (trial.density, trial.error), default=None)

    @property
    def best_sparse(self) -> Measurement | None:
        """The choice if it drops any tile, and otherwise the setting with the least error that does."""
        sparse = [
            trial for trial in self.trials if trial.setting.topk < self.layout.tiles(trial.setting.tile)
        ]
        if self.chosen in sparse:
            return self.chosen
        return min(
            (trial for trial in sparse if trial.error < inf), key=lambda trial: trial.error, default=None
        )

    @property
    def table(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame([trial.row() for trial in self.trials])

    @property
    def choice(self) -> "Series | None":
        """The row of least density whose `error_high` is within `max_error`."""
        return None if self.chosen is None else self.table.iloc[self.trials.index(self.chosen)]

    @property
    def code(self) -> str | None:
        """The line that applies the choice."""
        return None if self.chosen is None else self.code_for(self.chosen, self.chosen.setting.topk)

    def code_for(self, trial: Measurement, topk: int | list[int]) -> str:
        select = trial.setting.select
        options = [f"grid={self.layout.grid}"] if self.layout.grid else []
        options += [f"tile={trial.setting.options['tile']}", f"topk={topk}"]
        if self.layout.prefix:
            options.append(f"prefix={self.layout.prefix}")
        if select != "mean":
            options.append(f'select="{select}"' if isinstance(select, str) else f"select={name_of(select)}")
        return f"with ablations.kernels.use_ltm({', '.join(options)}):"
