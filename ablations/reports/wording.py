"""Numbers, lists and names as a reader wants them."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from ablations.console import listing, printable
from ablations.studies.statistics import Estimate

MINUS = "\N{MINUS SIGN}"
WARNING = "Warning"  # stands before each warning
# These set off an arm's name in a sentence, since it is often a plain word. No printable text holds them.
NAME_START, NAME_END = "\x02", "\x03"


def scaled(value: float, units: dict[str, float]) -> str:
    """Three digits in the largest unit that fits, of `units` in rising order."""
    smallest, *larger = units
    unit = [smallest, *(name for name in larger if value >= units[name])][-1]
    amount = value / units[unit]
    return f"{amount:.{0 if amount >= 100 or not unit else 1 if amount >= 10 else 2}f} {unit}".strip()


class CostColumn(NamedTuple):
    title: str
    show: Callable[[float], str]


count_text = partial(scaled, units={"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15, "E": 1e18})
time_text = partial(scaled, units={"ms": 1e-3, "s": 1, "h": 3600})
COSTS = {  # each is a column of the table of results, if a run recorded it
    "parameters": CostColumn("Parameters", count_text),
    "flops": CostColumn("FLOPs", count_text),
    "padded_flops": CostColumn("Padded FLOPs", count_text),
    "tile_density": CostColumn("Tile density", lambda value: f"{100 * value:.3g}%"),
    "step_seconds": CostColumn("Step time", time_text),
    "busy_seconds": CostColumn("GPU busy", time_text),
    "data_wait_seconds": CostColumn("Data wait", time_text),
    "peak_memory_bytes": CostColumn("Peak memory", partial(scaled, units={"MB": 1e6, "GB": 1e9})),
}
TRAINING_COSTS = {
    "train_flops": CostColumn("Training FLOPs", count_text),
    "train_seconds": CostColumn("Training time", time_text),
}


def cost_of(name: str) -> CostColumn:
    """How to title and write a cost, also one that only a user's task records."""
    return (COSTS | TRAINING_COSTS).get(name) or CostColumn(printable(name), "{:.3g}".format)


class Digits(NamedTuple):
    """Writes one metric's numbers, all to the same decimal place."""

    places: int

    def plain(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        return f"{value:{sign if round(value, self.places) else ''}z.{self.places}f}".replace("-", MINUS)

    def signed(self, value: float | None) -> str:
        return self.plain(value, "+")

    def difference(self, change: Estimate) -> str:
        interval = "" if change.low is None else f" [{self.signed(change.low)}, {self.signed(change.high)}]"
        return self.signed(change.mean) + interval


def percent(level: float) -> str:
    return f"{100 * level:.{3 if level < 0.999 else 5}g}%"


def name_seeds(seeds: Iterable[int]) -> str:
    ordered = sorted(seeds)
    return f"seed{'' if len(ordered) == 1 else 's'} {listing(ordered, 10)}"


def named(*labels: str) -> str:
    """A list of arms for a sentence. The page sets them in italics, and `plain` removes the marks."""
    return listing(NAME_START + label + NAME_END for label in labels)


def plain(sentence: str) -> str:
    return sentence.replace(NAME_START, "").replace(NAME_END, "")


def headed(heading: str, text: str, separator: str = ": ") -> str:
    return separator.join(filter(None, [heading, text]))


def told_apart(names: Iterable[str]) -> dict[str, str]:
    """Each name as it is printed. Those that would look alike are quoted, with odd characters escaped."""
    looks = {name: " ".join(printable(name).split()) for name in names}
    counts = Counter(looks.values())
    return {name: ascii(name) if counts[look] > 1 else printable(name) for name, look in looks.items()}
