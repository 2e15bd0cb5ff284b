"""The verdict on one arm: a t interval over its paired differences from the baseline, one for each seed."""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import optimize, stats

from ablations.store.study import Question

ALPHA = 0.05
POWER = 0.8
MIN_SEEDS = 3
MAX_SEEDS = 1000
SIMULATED_STUDIES = 20_000  # that calibrate the level of several looks

DECIDED = ("better", "worse", "equivalent")
NO_VERDICT = ("confounded", "untuned", "too few seeds", "incomplete")

Looks = tuple[int, ...]  # the numbers of seeds after which a study is judged
BySeed = dict[int, float]


@dataclass(frozen=True)
class Estimate:
    """A mean with its interval. The mean needs one value; the standard deviation and interval need two."""

    n: int
    mean: float | None = None
    deviation: float | None = None
    low: float | None = None
    high: float | None = None


def crossing_chance(level: float, looks: Looks) -> float:
    """The chance that a t test of this level rejects a true null at some look, plus two standard errors.

    Each simulated study is drawn so that it rejects at one look, and is weighted by one over the looks at
    which it does. So the error is about 0.5% of the chance, however small that is.
    """
    random, sizes = np.random.RandomState(0), np.array(looks)  # NumPy never changes this generator's stream
    bounds, draws = stats.t.isf(level / 2, sizes - 1), max(SIMULATED_STUDIES // len(looks), 2)
    weights = []
    for n in looks:
        values = random.standard_normal((draws, looks[-1]))
        t = stats.t.isf(level / 2 * (np.arange(draws)[:, None] + 0.5) / draws, n - 1)
        # The first n values keep their length, and are turned so that their statistic is t.
        head = values[:, :n] - values[:, :n].mean(1, keepdims=True)
        head = head / head.std(1, ddof=1, keepdims=True) + t / math.sqrt(n)
        values[:, :n] = head * (np.linalg.norm(values[:, :n], axis=1) / np.linalg.norm(head, axis=1))[:, None]
        sums, squares = (np.cumsum(values**power, 1)[:, sizes - 1] for power in (1, 2))
        rejects = sums**2 * (sizes - 1 + bounds**2) > bounds**2 * sizes * squares
        weights.append(1 / np.maximum(rejects.sum(1), 1))
    error = math.sqrt(np.var(weights, 1).sum() / draws)
    return level * (float(np.mean(weights, 1).sum()) + 2 * error)


@cache
def significance(comparisons: int, looks: Looks = ()) -> float:
    """The level of each interval: Bonferroni's over the comparisons, and Pocock's, for t, over the looks."""
    level = allowed = ALPHA / comparisons
    looks = tuple(look for look in looks if look >= MIN_SEEDS)  # no other can give a verdict
    for _ in range(4 if len(looks) > 1 else 0):  # the chance is nearly proportional to the level
        level *= allowed / crossing_chance(level, looks)
    return level


def confidence(comparisons: int, looks: Looks = ()) -> float:
    """The confidence of each interval, at which all of them hold together 95% of the time."""
    return 1 - significance(comparisons, looks)


@cache
def critical_value(n: int, comparisons: int, looks: Looks = ()) -> float:
    return float(stats.t.isf(significance(comparisons, looks) / 2, n - 1))


def estimate(values: Collection[float], comparisons: int = 1, looks: Looks = ()) -> Estimate:
    n = len(values)
    if n < 2:
        return Estimate(n, *values)
    mean = math.fsum(values) / n
    deviation = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (n - 1))
    reach = critical_value(n, comparisons, looks) * deviation / math.sqrt(n)
    return Estimate(n, mean, deviation, mean - reach, mean + reach)


def decide(difference: Estimate, planned: int, question: Question) -> str:
    """The verdict on `arm - baseline`, of which `planned` pairs were launched."""
    low, high = difference.low, difference.high
    if difference.n < MIN_SEEDS or low is None or high is None:
        return "too few seeds"
    if difference.n < planned:
        return "incomplete"
    if -question.margin <= low and high <= question.margin:
        return "equivalent"
    if low > 0 or high < 0:
        return "better" if (low > 0) == (question.direction == "max") else "worse"
    return "inconclusive"


def no_worse(difference: Estimate, planned: int, question: Question) -> bool:
    """Whether the interval of all planned pairs stays short of the margin on the bad side."""
    low, high = difference.low, difference.high
    if difference.n < max(planned, MIN_SEEDS) or low is None or high is None:
        return False
    return -question.margin <= low if question.direction == "max" else high <= question.margin


def last_look(differences: Sequence[float], comparisons: int, looks: Looks, question: Question) -> int:
    """The first look that gives a verdict or lacks a pair, which is NaN; else the last."""
    for look in looks:
        held = [difference for difference in differences[:look] if math.isfinite(difference)]
        if decide(estimate(held, comparisons, looks), look, question) != "inconclusive":
            return look
    return looks[-1]


def judge_trend(verdicts: list[str], first: BySeed, last: BySeed, trends: int) -> tuple[str, Estimate]:
    """An arm's trend up a ladder, and how its advantage changes from the first rung to the last."""
    seeds = [seed for seed in first if seed in last]
    change = estimate([last[seed] - first[seed] for seed in seeds], trends)
    if {"better", "worse"} <= set(verdicts):
        return "flips", change
    complete = verdicts[0] not in NO_VERDICT and verdicts[-1] not in NO_VERDICT
    if complete and change.low is not None and change.high is not None and change.low * change.high > 0:
        before, after = (abs(np.mean([rung[seed] for seed in seeds])) for rung in (first, last))
        if not math.isclose(before, after, abs_tol=1e-12):  # rounding alone can exclude zero
            return "grows" if after > before else "shrinks", change
    return "holds" if len(set(verdicts)) == 1 and verdicts[0] in DECIDED else "unclear", change


def power(effect: float, n: int, comparisons: int, looks: Looks = ()) -> float:
    """The chance that n seeds detect a true difference of `effect` standard deviations."""
    return float(stats.nct.sf(critical_value(n, comparisons, looks), n - 1, effect * math.sqrt(n)))


@cache
def detectable_effect(n: int, comparisons: int, looks: Looks = ()) -> float:
    """The smallest true difference, in standard deviations, that n seeds detect with 80% power."""
    ample = 2 * (critical_value(n, comparisons, looks) + 1) / math.sqrt(n)
    return optimize.brentq(lambda effect: power(effect, n, comparisons, looks) - POWER, 0, ample)


@cache
def seeds_needed(difference: float, deviation: float, comparisons: int) -> int | None:
    """The fewest seeds that detect a true `difference` with 80% power, or None if `MAX_SEEDS` do not."""
    counts = range(MIN_SEEDS, MAX_SEEDS + 1)
    effect = abs(difference) / deviation
    index = bisect_left(counts, POWER, key=lambda n: power(effect, n, comparisons))
    return counts[index] if index < len(counts) else None
