"""95% intervals for the mean of values with a known range: rates and their differences.

Each bound is a quantile of the Dirichlet-weighted mean of the observed units and one more unit at
that end of the range (Gaffke's bound). The extra unit accounts for outcomes that a small sample
can miss. The quantile comes from a beta distribution with the same mean and variance, which for
binary values of equal weight is exactly Clopper-Pearson's.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

TAIL = 0.025


def compute_bounded_interval(
    values: ArrayLike, sizes: ArrayLike = 1, counts: ArrayLike = 1, minimum: float = 0
) -> tuple[Any, Any, Any]:
    """Return (low, high, p_value) for the mean of `values`, which lie in [minimum, 1].

    The last axis indexes units (samples or groups), and other axes are batch axes. `sizes` is each
    unit's sample count, and `counts` the number of units with that value. `p_value` tests mean = 0.
    """
    values, sizes, counts = np.broadcast_arrays(np.asarray(values, float), sizes, counts)
    high, upper_tail = _compute_upper_bound(values, sizes, counts, 1)
    negated_low, lower_tail = _compute_upper_bound(-values, sizes, counts, -minimum)
    return 0.0 - negated_low, high, np.minimum(1, 2 * np.minimum(lower_tail, upper_tail))


def _compute_upper_bound(values: Any, sizes: Any, counts: Any, maximum: float) -> tuple[Any, Any]:
    """Return the upper confidence bound, and the one-sided p-value of mean >= 0."""
    offset = np.where(counts > 0, values, maximum).min(-1, keepdims=True)
    span = np.maximum(maximum - offset, 1e-300)
    ones = np.ones_like(offset)
    scaled = np.concatenate([np.where(counts > 0, values - offset, 0) / span, ones], -1)
    counts = np.concatenate([counts, ones], -1)
    weights = np.concatenate([sizes, sizes.max(-1, keepdims=True)], -1)
    weights = weights / (counts * weights).sum(-1, keepdims=True)
    mean = (counts * weights * scaled).sum(-1)
    variance = (counts * (weights * (scaled - mean[..., None])) ** 2).sum(-1)
    variance /= 1 + (counts * weights**2).sum(-1)
    concentration = mean * (1 - mean) / variance - 1
    alpha, beta = mean * concentration, (1 - mean) * concentration
    offset, span = offset[..., 0], span[..., 0]
    bound = np.minimum(maximum, offset + span * special.betaincinv(alpha, beta, 1 - TAIL))
    return bound, special.betaincc(alpha, beta, np.clip(-offset, 0, span) / span)
