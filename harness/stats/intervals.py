"""95% intervals, for one metric value and for a paired difference between two."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from harness.stats.bounded_intervals import TAIL, compute_bounded_interval

Array = NDArray[Any]
Reduce = Callable[[Array], float]

REPLICATES = 1000
_BLOCK_ELEMENTS = 2**15
FEW_SAMPLES = 30  # below this, an interval is only indicative
_SIGN_TEST_UNITS = 6  # the fewest units whose common sign is significant at TAIL
_ROUNDING_TOLERANCE = 1e-6
# A sample that misses a long tail has both a low mean and a low variance. These two constants are
# calibrated for 95% coverage of log-normal errors with sigma=1 (see interval_simulation.py).
_SKEW_GAIN, _UNOBSERVED_SKEW = 1.5, 10.0


def mean(statistics: Array) -> float:
    return float(np.mean(statistics))


def compute_interval(
    statistics: Array,
    reduce: Reduce,
    seed: int,
    groups: Array | None = None,
    is_rate: bool = False,
    *,
    is_score: bool = False,
    scale: float = 1,
    resampled: Array | None = None,
) -> tuple[float, float]:
    """Return (low, high), or NaNs if there is only one sample or group.

    groups: each row's group, when rows of a group are not independent.
    is_rate: each row is a binary outcome, or a random model's fraction of such outcomes.
    is_score, scale: see `compute_resampling_interval`.
    resampled: the result of `compute_replicates` for these arguments, if it is already computed.
    """
    unit_count = count_units(statistics, groups)
    if unit_count < 2:
        return np.nan, np.nan
    if is_rate or is_binary(statistics, reduce, None):
        return compute_bounded_interval(*compute_unit_means(statistics, groups))[:2]
    if resampled is None:
        resampled = compute_replicates(statistics, reduce, seed, groups)
    estimate = reduce(statistics)
    kish_count = count_effective_units(statistics, groups)
    low, high, _ = compute_resampling_interval(estimate, resampled, kish_count, is_score, scale)
    is_nonnegative = statistics.dtype != object and not (statistics < 0).any() and estimate >= 0
    if is_nonnegative and unit_count >= _SIGN_TEST_UNITS and not (resampled < 0).any():
        low = max(low, 0.0)
    return low, high


def count_units(statistics: Array, groups: Array | None) -> int:
    """Count the independent units: groups if there are any, and otherwise samples."""
    return len(statistics) if groups is None else len(np.unique(groups))


def count_effective_units(statistics: Array, groups: Array | None) -> float:
    """Count the equal groups that would give the same precision (Kish); 2 or more for 2 groups."""
    if groups is None:
        return len(statistics)
    sizes = np.unique(groups, return_counts=True)[1]
    return float(max(sizes.sum() ** 2 / np.square(sizes).sum(), min(2, len(sizes))))


def compute_unit_means(statistics: Array, groups: Array | None) -> tuple[Array, Array]:
    """Return each unit's mean and sample count."""
    values = statistics.reshape(len(statistics), -1).mean(1, dtype=float)
    if groups is None:
        return values, np.ones(len(values))
    _, indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.bincount(indices, values) / sizes, sizes


def is_binary(statistics: Array, reduce: Reduce, groups: Array | None) -> bool:
    """Whether the estimate is the mean of independent binary outcomes."""
    is_sample_mean = reduce is mean and statistics.ndim == 1 and groups is None
    return is_sample_mean and bool(np.isin(statistics, (0, 1)).all())


def compute_clopper_pearson(successes: float, count: int) -> tuple[float, float]:
    failures = count - successes
    low = special.betaincinv(successes, failures + 1, TAIL) if successes else 0.0
    high = special.betaincinv(successes + 1, failures, 1 - TAIL) if failures else 1.0
    return low, high


def compute_replicates(statistics: Array, reduce: Reduce, seed: int, groups: Array | None) -> Array:
    """Return `reduce` of each bootstrap resample of the units, shape (REPLICATES,)."""
    blocks = _resample_indices(count_units(statistics, groups), seed)
    if reduce is mean and statistics.ndim == 1:
        if groups is None:
            return np.concatenate([statistics.take(block).mean(1) for block in blocks])
        means, sizes = compute_unit_means(statistics, groups)
        return np.concatenate([np.average(means[block], 1, sizes[block]) for block in blocks])
    resamples = (indices for block in blocks for indices in block)
    if groups is not None:
        group_indices = np.unique(groups, return_inverse=True)[1]
        repeats = (np.bincount(indices, minlength=len(indices)) for indices in resamples)
        resamples = (np.arange(len(groups)).repeat(counts[group_indices]) for counts in repeats)
    return np.array([reduce(statistics[indices]) for indices in resamples])


def compute_resampling_interval(
    estimate: float, resampled: Array, unit_count: float, is_score: bool = True, scale: float = 1
) -> tuple[float, float, float]:
    """Return (low, high, p_value): Student's t on the bootstrap standard error, widened for skew.

    Bootstrap percentiles cannot leave the range of the observed units, so they undercover when
    there are few. `p_value` tests estimate = 0, and is below 0.05 when the interval excludes 0.

    is_score: the lower tail may be long too. The upper tail, as of an error, always may be.
    scale: the assumed size of an unobserved deviation, if every unit has the value 0.
    """
    resampled = resampled[~np.isnan(resampled)]
    if unit_count < 2 or len(resampled) < 2 or np.isnan(estimate):
        return np.nan, np.nan, 1.0
    if not (np.isfinite(estimate) and np.isfinite(resampled).all()):
        return _compute_percentile_interval(estimate, resampled, unit_count)
    resampled = resampled.astype(float)
    if np.ptp(resampled) <= _ROUNDING_TOLERANCE * abs(estimate):
        # The sample has no variance, but up to this fraction of all units may differ from it.
        half_width = (1 - TAIL ** (1 / unit_count)) * (2 * abs(estimate) or scale)
        p_value = 2 * 0.5**unit_count if estimate else 1.0
        return estimate - half_width, estimate + half_width, p_value
    deviation = resampled.std()
    skewness = np.mean(((resampled - resampled.mean()) / deviation) ** 3)
    error = deviation * np.sqrt(unit_count / (unit_count - 1))
    allowance = _UNOBSERVED_SKEW / (unit_count + 3)
    lower_error = error * (1 + _SKEW_GAIN * max(0, -skewness) + allowance * is_score)
    upper_error = error * (1 + _SKEW_GAIN * max(0, skewness) + allowance)
    quantile = special.stdtrit(unit_count - 1, 1 - TAIL)
    statistic = abs(estimate) / (lower_error if estimate > 0 else upper_error)
    p_value = 2 * special.stdtr(unit_count - 1, -statistic)
    return estimate - quantile * lower_error, estimate + quantile * upper_error, p_value


def _compute_percentile_interval(
    estimate: float, resampled: Array, unit_count: float
) -> tuple[float, float, float]:
    """For infinite values, which have no standard error. As wide as a t-interval."""
    if unit_count < _SIGN_TEST_UNITS:
        return np.nan, np.nan, 1.0
    quantile = special.stdtrit(unit_count - 1, TAIL) * np.sqrt(unit_count / (unit_count - 1))
    tail = special.ndtr(quantile)
    low = min(estimate, np.quantile(resampled, tail, method="lower"))
    high = max(estimate, np.quantile(resampled, 1 - tail, method="higher"))
    tail_count = min((resampled <= 0).sum(), (resampled >= 0).sum())
    return low, high, min(1.0, 2 * (tail_count + 1) / (len(resampled) + 1))


def compare_paired_rates(first: Array, second: Array) -> tuple[float, float, float]:
    """Return (low, high, McNemar's exact p-value) for the difference of two binary arrays."""
    return compare_discordant_counts((first > second).sum(), (first < second).sum(), len(first))


def compare_discordant_counts(wins: Any, losses: Any, sample_count: int) -> tuple[Any, Any, Any]:
    """As `compare_paired_rates`, from the discordant pair counts, which may be arrays."""
    counts = np.stack([losses, sample_count - wins - losses, wins], -1)
    low, high, _ = compute_bounded_interval([-1, 0, 1], counts=counts, minimum=-1)
    p_value = np.minimum(1.0, 2 * special.bdtr(np.minimum(wins, losses), wins + losses, 0.5))
    return (low, high, p_value) if sample_count > 1 else (low * np.nan, high * np.nan, p_value)


def _resample_indices(unit_count: int, seed: int) -> Iterator[Array]:
    """Yield bootstrap indices in blocks of shape (resamples, unit_count) that fit the CPU cache."""
    rng, block_size = np.random.default_rng(seed), max(1, _BLOCK_ELEMENTS // unit_count)
    for start in range(0, REPLICATES, block_size):
        yield rng.integers(unit_count, size=(min(block_size, REPLICATES - start), unit_count))
