"""Does a verdict last? How an arm's advantage over the baseline moves from the first rung to the last."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from ablations.studies.statistics import DECIDED, NO_VERDICT, Estimate, estimate


class Trend(NamedTuple):
    name: str  # flips, shrinks, grows, holds or unclear
    change: Estimate  # of the advantage


def judge_trend(
    verdicts: Sequence[str], first: Mapping[int, float], last: Mapping[int, float], trends: int
) -> Trend:
    """Judge an arm's trend.

    `first` and `last` hold each seed's advantage on those rungs. The study has that many `trends`.
    """
    seeds = [seed for seed in first if seed in last]
    change = estimate([last[seed] - first[seed] for seed in seeds], trends)
    if {"better", "worse"} <= set(verdicts):
        return Trend("flips", change)
    complete = verdicts[0] not in NO_VERDICT and verdicts[-1] not in NO_VERDICT
    if complete and change.low is not None and change.high is not None and change.low * change.high > 0:
        before, after = (abs(fmean(rung[seed] for seed in seeds)) for rung in (first, last))
        if not math.isclose(before, after, abs_tol=1e-12):  # rounding alone can exclude zero
            return Trend("grows" if after > before else "shrinks", change)
    return Trend("holds" if len(set(verdicts)) == 1 and verdicts[0] in DECIDED else "unclear", change)
