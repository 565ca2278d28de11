"""A sequential test of whether a probability exceeds a threshold, with an exact error rate.

The success count is compared with a binomial quantile at a fixed list of sample counts. Their
levels sum to `alpha`, so by the union bound the test accepts a false claim with a probability of at
most `alpha`. Giving up early adds no such error.
"""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

from scipy import special

_FIRST_COUNT, _GROWTH = 16, 1.5
# At each look, the probability of giving up on a claim that the last look would just accept.
_FUTILITY_LEVEL = 0.02


class Look(NamedTuple):
    sample_count: int
    min_successes: int  # to accept; above `sample_count` if no outcome suffices
    min_to_continue: int


def list_sample_counts(max_count: int) -> list[int]:
    """Return counts that grow geometrically up to `max_count`."""
    count = max(0, math.ceil(math.log(max_count / _FIRST_COUNT, _GROWTH)))
    return [*(int(_FIRST_COUNT * _GROWTH**index) for index in range(count)), max_count]


@lru_cache(1024)
def plan_looks(threshold: float, max_count: int, alpha: float) -> list[Look]:
    """The last look has half of `alpha`, so that it is nearly as powerful as a fixed-size test."""
    *early_counts, _ = list_sample_counts(max_count)
    last = _find_min_successes(max_count, threshold, alpha / 2 if early_counts else alpha)
    # The other half goes only to looks that have enough samples to accept.
    usable = [count for count in early_counts if threshold**count <= alpha / 2 / len(early_counts)]
    looks = []
    for count in early_counts:
        accepted = count + 1
        if count in usable:
            accepted = _find_min_successes(count, threshold, alpha / 2 / len(usable))
        continued = count + 1
        if last <= max_count:
            continued = _find_min_successes(count, last / max_count, 1 - _FUTILITY_LEVEL) - 1
        looks.append(Look(count, accepted, continued))
    return [*looks, Look(max_count, last, last)]


def _find_min_successes(count: int, probability: float, level: float) -> int:
    """Return the least k with P(Binomial(count, probability) >= k) <= level."""

    def is_significant(successes: int) -> bool:
        return bool(special.bdtrc(successes - 1, count, probability) <= level)

    return bisect_left(range(count + 1), True, key=is_significant)
