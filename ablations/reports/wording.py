"""Findings in words, and numbers as a reader wants them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ablations.config.keys import flatten
from ablations.console import printable
from ablations.reports.findings import Comparison, Finding, distinct, grouped
from ablations.studies.statistics import (
    MAX_SEEDS,
    MIN_SEEDS,
    POWER,
    Estimate,
    confidence,
    detectable_effect,
    seeds_needed,
)

MINUS = "\N{MINUS SIGN}"
MAX_EXPLAINED = 12  # arms whose verdicts are explained in the open
CLAIMS = {
    "better": "{arms} {be} better than {baseline}",
    "worse": "{arms} {be} worse than {baseline}",
    "equivalent": "{arms} {be} equivalent to {baseline}",
    "inconclusive": "the study cannot tell {arms} from {baseline}",
    "confounded": "the comparison of {arms} with {baseline} is confounded",
    "untuned": "there is no verdict on {arms} against {baseline}, since an arm is untuned",
    "incomplete": "the comparison of {arms} with {baseline} is incomplete",
    "too few seeds": "there are too few seeds to compare {arms} with {baseline}",
}


def scaled(value: float, units: dict[str, float]) -> str:
    """Three digits in the largest unit that fits, of `units` in rising order."""
    smallest, *larger = units
    unit = [smallest, *(name for name in larger if value >= units[name])][-1]
    amount = value / units[unit]
    return f"{amount:.{0 if amount >= 100 or not unit else 1 if amount >= 10 else 2}f} {unit}".strip()


class Cost(NamedTuple):
    title: str
    show: Callable[[float], str]


count_text = partial(scaled, units={"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15, "E": 1e18})
time_text = partial(scaled, units={"ms": 1e-3, "s": 1, "h": 3600})
COSTS = {
    "parameters": Cost("Parameters", count_text),
    "flops": Cost("FLOPs", count_text),
    "padded_flops": Cost("Padded FLOPs", count_text),
    "tile_density": Cost("Tile density", lambda value: f"{100 * value:.3g}%"),
    "step_seconds": Cost("Step time", time_text),
    "busy_seconds": Cost("Card busy", time_text),
    "data_wait_seconds": Cost("Data wait", time_text),
    "peak_memory_bytes": Cost("Peak memory", partial(scaled, units={"MB": 1e6, "GB": 1e9})),
}
TRAINING_COSTS = {
    "train_flops": Cost("Training FLOPs", count_text),
    "train_seconds": Cost("Training time", time_text),
}

Mark = Callable[[str], str]  # sets off the arms' names, which are often plain words


def cost_of(name: str) -> Cost:
    """How to title and write a cost, also one that only a user's task records."""
    return (COSTS | TRAINING_COSTS).get(name) or Cost(printable(name), "{:.3g}".format)


@dataclass(frozen=True)
class Digits:
    """Writes one metric's numbers, all to the same decimal place."""

    places: int

    def plain(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        return f"{value:{sign if round(value, self.places) else ''}z.{self.places}f}".replace("-", MINUS)

    def signed(self, value: float | None) -> str:
        return self.plain(value, "+")

    def spread(self, score: Estimate) -> str:
        std = "" if score.deviation is None else f" ± {self.plain(score.deviation)}"
        return self.plain(score.mean) + std

    def difference(self, change: Estimate) -> str:
        interval = "" if change.low is None else f" [{self.signed(change.low)}, {self.signed(change.high)}]"
        return self.signed(change.mean) + interval


def digits_for(finding: Finding, metric: str = "") -> Digits:
    """At least three digits of the largest score and, for the primary metric, two of the margin."""
    scores = [abs(score) for arm in finding.arms for score in arm.scores(metric or finding.question.metric)]
    largest = max(scores, default=0) or 1
    places = max(2 if largest >= 10 else 3, 2 - math.floor(math.log10(largest)))
    if not metric and finding.question.margin > 0:
        places = max(places, 1 - math.floor(math.log10(finding.question.margin)))
    return Digits(min(places, 9))


def listing(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    if len(names) > most:
        names[most - 1 :] = [f"{len(names) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_seeds(seeds: Iterable[int]) -> str:
    ordered = sorted(seeds)
    return f"seed{'' if len(ordered) == 1 else 's'} {listing(ordered, 10)}"


def percent(level: float) -> str:
    return f"{100 * level:.{3 if level < 0.999 else 5}g}%"


def interval_level(finding: Finding) -> str:
    return percent(confidence(finding.family, finding.looks) if finding.comparisons else confidence(1))


def to_be(subjects: Sized) -> str:
    return "is" if len(subjects) == 1 else "are"


def if_late(finding: Finding) -> str:
    return " (not prespecified)" if finding.prespecified is False else ""


def headline(finding: Finding, mark: Mark = str) -> str:
    """The verdict in a sentence."""
    lead = f"{finding.heading}: on" if finding.heading else "On"
    lead = f"{lead} {finding.metric_title},"
    if finding.plan_error:
        return finding.plan_error
    if not finding.finished:
        return f"{lead} there is no verdict, because no run has finished."
    if not finding.comparisons:
        return f"{lead} there is nothing to compare: {mark(finding.arms[0].label)} is the only arm."
    arms = grouped((one.verdict, mark(label)) for label, one in finding.comparisons.items())
    claims = (
        claim.format(arms=listing(names), be=to_be(names), baseline=mark(finding.baseline))
        for verdict, claim in CLAIMS.items()
        if (names := arms.get(verdict))
    )
    return f"{lead} {'; '.join(claims)}{if_late(finding)}."


def outlook(comparison: Comparison) -> dict[str, float | None]:
    """What an inconclusive study could have detected, and the seeds that a new one needs."""
    difference, family = comparison.difference, comparison.family
    if comparison.verdict != "inconclusive" or not difference.deviation:
        return {}
    return {
        "detectable": difference.deviation * detectable_effect(difference.n, family, comparison.looks),
        "seeds_for_mean": seeds_needed(difference.mean or 0, difference.deviation, family),
        "seeds_for_margin": seeds_needed(comparison.question.margin, difference.deviation, family),
    }


def explain(comparison: Comparison, digits: Digits) -> str:
    """Why a comparison has its verdict."""
    difference, margin = comparison.difference, comparison.question.margin
    pairs = f"{difference.n:,} of {counted(comparison.planned, 'planned pair')} can be compared"
    if apart := len(comparison.finished_pairs) - len(comparison.pairs):
        pairs += f" ({apart:,} {'is' if apart == 1 else 'are'} on different data)"
    if comparison.withheld:
        return printable(comparison.withheld.cause)
    if comparison.verdict == "too few seeds":
        return f"{pairs}, and a verdict needs {MIN_SEEDS}."
    if comparison.verdict == "incomplete":
        return f"Only {pairs}. The interval of the rest is no verdict: runs seldom fail at random."
    change = f"It differs by {digits.signed(difference.mean)} over {difference.n:,} paired seeds"
    stop = f" It stopped there, of at most {comparison.looks[-1]:,}." if comparison.stopped_early else ""
    if comparison.verdict == "equivalent":
        return f"{change}, and the whole interval lies inside the margin of ±{margin:g}.{stop}"
    if not (ahead := outlook(comparison)):
        return f"{change}, and the interval excludes zero.{stop}"

    def about(count: float | None) -> str:
        return f"about {count:,}" if count else f"over {MAX_SEEDS:,}"

    needs = f"{about(ahead['seeds_for_margin'])} seeds to detect one of {margin:g}, the margin"
    if abs(difference.mean or 0) > margin:
        needs = f"{about(ahead['seeds_for_mean'])} seeds to detect one of the size seen here"
        if margin:
            needs += f", or {about(ahead['seeds_for_margin'])} for one of {margin:g}, the margin"
    return (
        f"{change}, but the interval holds zero and reaches past the margin. This study could have detected "
        f"a difference of {digits.plain(ahead['detectable'])} ({POWER:.0%} power). A new one needs {needs}."
    )


def seed_settings(finding: Finding) -> list[str]:
    """The data settings that differ among the seeds of an arm."""
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for arm in finding.arms:
        for run in arm.finished.values():
            for key, value in flatten({"data": run.result.config.get("data")}).items():
                values[arm.label, key].add(str(value))
    return distinct(printable(key) for (_, key), held in values.items() if len(held) > 1)


def method(finding: Finding) -> str:
    """How the scores and the differences were found, so that a table can stand alone."""
    question = finding.question
    direction = "higher" if question.direction == "max" else "lower"
    text = f"Mean ± standard deviation of {finding.metric_title} over seeds; {direction} is better."
    if finding.comparisons:
        correction = f", Bonferroni-corrected for {finding.family} comparisons" if finding.family > 1 else ""
        text += (
            f" Differences from {finding.baseline} are paired by seed, with t intervals{correction}."
            f" The margin of equivalence is ±{question.margin:g}."
        )
        if len(finding.looks) > 1:
            text += (
                f" The study was to be judged after {listing(finding.looks, 20)} seeds, so the "
                "intervals are at Pocock's level. An arm stops at its first verdict, and its difference "
                "uses only its own seeds."
            )
    if late := [label for label, each in finding.comparisons.items() if each.prespecified is False]:
        text += f" Not prespecified: {listing(late)}."
    if keys := seed_settings(finding):
        new = "new splits" if all("split" in key for key in keys) else "other such values"
        text += (
            f" Each seed has its own {listing(keys)}, shared by its arms, so the verdict speaks of {new} too."
        )
    if finding.arms and all(arm.tuning for arm in finding.arms):
        text += " Each arm was tuned on validation, with other seeds."
    return text
