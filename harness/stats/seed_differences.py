"""The difference between two methods that were each trained with several seeds.

It has two sources of error: the sampling of the test set, and training variance. Their half-widths
are added in quadrature (Banerjee's rule), which is conservative for any ratio of the two.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import special

from harness.stats.bounded_intervals import TAIL
from harness.stats.paired_tests import clip_difference_interval, compare_paired
from harness.storage.schemas import Row

_BISECTION_STEPS, _MIN_LOG_P_VALUE = 32, -16.0


class SeedDifference(NamedTuple):
    difference: float  # of the means over seeds
    ci_low: float
    ci_high: float
    p_value: float  # below 0.05 if the interval excludes 0


def compare_across_seeds(first: Sequence[Row], second: Sequence[Row]) -> SeedDifference:
    """Compare `first - second`: stored rows on the same samples, one for each seed.

    The interval covers the sampling of the test set and, for a side with several seeds, training
    variance. Every row must satisfy `can_pair`.
    """
    values = [{row["seed"]: row["value"] for row in rows} for rows in (first, second)]
    low, high, sampling_p_value = map(float, compare_paired(first, second))
    result = compare_seed_values(values[0], values[1], (low, high))
    if not math.isfinite(result.difference) or len(first) == len(second) == 1:
        return SeedDifference(result.difference, low, high, sampling_p_value)
    low, high = clip_difference_interval((result.ci_low, result.ci_high), [*first, *second])
    return SeedDifference(result.difference, low, high, max(result.p_value, sampling_p_value))


def compare_seed_values(
    first: Mapping[int, float],
    second: Mapping[int, float],
    sampling_interval: tuple[float, float] | None = None,
) -> SeedDifference:
    """Compare `first - second`, each a metric's value by seed.

    Sides with the same seeds are paired, which gives Student's paired t-test. Otherwise they are
    independent, and a side with one seed counts as a fixed model.

    sampling_interval: the 95% interval of the difference over test samples, for these trained
        models. Without it, the result holds only for this test set, and requires several seeds.
    """
    difference = fmean(first.values()) - fmean(second.values())
    is_paired = first.keys() == second.keys()
    sides = [{s: first[s] - second[s] for s in first}] if is_paired else [first, second]
    samples = [list(side.values()) for side in sides if len(side) > 1]
    low, high = sampling_interval or (difference, difference)
    if not (samples or sampling_interval) or not math.isfinite(low + high + difference):
        return SeedDifference(difference, math.nan, math.nan, 1.0)
    errors = np.array([np.std(values, ddof=1) / math.sqrt(len(values)) for values in samples])
    degrees_of_freedom = np.array([len(values) - 1.0 for values in samples])

    def compute_half_width(sampling_half_width: float, tail: float = TAIL) -> float:
        sampling_term = sampling_half_width * special.ndtri(tail) / special.ndtri(TAIL)
        return math.hypot(sampling_term, *errors * special.stdtrit(degrees_of_freedom, tail))

    # The p-value is the level at which the interval reaches 0.
    inner_half_width = difference - low if difference > 0 else high - difference
    log_low, log_high = _MIN_LOG_P_VALUE, 0.0
    for _ in range(_BISECTION_STEPS):
        middle = (log_low + log_high) / 2
        contains_zero = compute_half_width(inner_half_width, 10**middle / 2) >= abs(difference)
        log_low, log_high = (middle, log_high) if contains_zero else (log_low, middle)
    low, high = (
        difference - compute_half_width(difference - low),
        difference + compute_half_width(high - difference),
    )
    return SeedDifference(difference, low, high, 10**log_high)
