"""Distribution-free 95% intervals for a quantile of per-sample values.

A quantile is at most t if the rate of values up to t is at least its level, so its bounds follow
from those of a rate. For independent samples, they are the classical order statistics.
"""

import math
from bisect import bisect_left

import numpy as np

from harness.stats.bounded_intervals import TAIL
from harness.stats.intervals import Array, compute_interval, count_units, mean


def compute_quantile_interval(
    values: Array, level: float, groups: Array | None = None
) -> tuple[float, float]:
    """Return (low, high) for 0 < `level` < 1. A bound is infinite if there are too few units."""
    if count_units(values, groups) < 2:
        return -math.inf, math.inf
    thresholds = [-math.inf, *np.unique(values).tolist()]

    def find_threshold(side: int) -> float:
        """Return the first threshold at which this bound of the rate reaches `level`."""
        index = bisect_left(
            thresholds,
            level,
            key=lambda t: compute_interval(values <= t, mean, 0, groups, is_rate=True)[side],
        )
        return thresholds[index] if index < len(thresholds) else math.inf

    return find_threshold(1), find_threshold(0)


def count_required_units(level: float) -> int:
    """Count the equal units from which the upper bound of the quantile at `level` is finite."""
    return math.ceil(math.log(TAIL) / math.log(level))
