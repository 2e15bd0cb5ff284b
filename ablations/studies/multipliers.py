"""The compute multiplier: the cost at which the baseline reaches an arm's score, over the arm's own cost."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.optimize import brentq

from ablations.studies.statistics import critical_value, estimate


@dataclass(frozen=True)
class Multiplier:
    value: float | None = None
    low: float | None = None
    high: float | None = None
    bound: Literal["over", "under"] | None = None  # the score lies beyond the baseline's: `value` is a bound
    reason: str = ""  # why it has no value, or no interval


def rises(values: np.ndarray) -> bool:
    return bool((np.diff(values) > 0).all())


def log_multiplier(points: np.ndarray) -> float:
    """The log multiplier, from [2, rungs + 1]: log cost and score of the baseline's rungs and then the arm.

    Beyond the baseline's range, its last stretch goes on. Only the jackknife uses that: a score that was held
    at the range's end would seem surer than it is.
    """
    (*costs, cost), (*scores, score) = points
    if scores[0] < score < scores[-1]:
        curve = PchipInterpolator(costs, scores)
        return brentq(lambda log_cost: curve(log_cost) - score, costs[0] - 1e-9, costs[-1] + 1e-9) - cost
    end, inner = (0, 1) if score <= scores[0] else (-1, -2)
    slope = (costs[end] - costs[inner]) / (scores[end] - scores[inner])
    return costs[end] + (score - scores[end]) * slope - cost


def bound_of(points: np.ndarray, scores: np.ndarray, comparisons: int) -> Multiplier:
    """The bound for a score beyond the baseline's range, from the near end of its interval.

    That is the interval of a verdict, so an arm that cannot be told from the baseline gets no bound past 1.
    """
    means = points[1]
    is_over = means[-1] > means[-2]
    gap = estimate((scores[-1] - scores[-2 if is_over else 0]).tolist(), comparisons)
    assert gap.low is not None and gap.high is not None
    score = means[-2] + min(gap.low, 0) if is_over else means[0] + max(gap.high, 0)
    if not means[0] <= score <= means[-2]:
        return Multiplier(reason="the score's interval spans all of the baseline's rungs")
    bounding = np.stack([points[0], [*means[:-1], score]])
    return Multiplier(math.exp(log_multiplier(bounding)), bound="over" if is_over else "under")


def compute_multiplier(costs: np.ndarray, scores: np.ndarray, comparisons: int = 1) -> Multiplier:
    """An arm's multiplier with its interval.

    Both arrays are [rungs + 1, seeds]: the baseline on each rung, and then the arm. A higher score is better.
    """
    by_seed, n = np.stack([np.log(costs), scores]), costs.shape[1]
    log_costs, means = points = by_seed.mean(2)
    if not rises(log_costs[:-1]):
        return Multiplier(reason="the baseline's cost does not rise from rung to rung")
    if not rises(means[:-1]):
        return Multiplier(reason="the baseline does not improve from rung to rung")
    if not means[0] <= means[-1] <= means[-2]:
        return bound_of(points, scores, comparisons)
    centre = log_multiplier(points)
    left_out = [np.delete(by_seed, seed, 2).mean(2) for seed in range(n)]
    if all(rises(one[:, :-1]) for one in left_out):
        reach = critical_value(n, 1) * math.sqrt((n - 1) * np.var([log_multiplier(one) for one in left_out]))
        if reach < math.log(1e6):
            return Multiplier(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach))
    return Multiplier(math.exp(centre), reason="the baseline's rise from rung to rung hangs on single seeds")
