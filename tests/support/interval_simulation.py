"""Coverage of the stored intervals, by simulation. Run as a script to print the full table."""

import itertools
import sys

import numpy as np

from harness.evaluation.metric_estimation import MetricEstimator
from harness.stats.paired_tests import compare_paired
from harness.tasks.metric import Metric

RATE = Metric(derive=np.asarray, is_rate=True, better="higher")
MEAN = Metric(derive=np.asarray, better="lower")
POOLED = Metric(
    derive=np.asarray,
    reduce=lambda rows: rows[:, 0] @ rows[:, 1] / rows[:, 1].sum(),
    better="lower",
)


def sample_groups(rng, unit_count, layout):
    """Return each sample's unit index. Unequal groups have 1 to 20 samples."""
    if layout == "dominant":
        return np.repeat(np.arange(unit_count), [60] + [2] * (unit_count - 1))
    if layout == "unequal":
        return np.repeat(np.arange(unit_count), rng.choice([1, 2, 5, 20], unit_count))
    return np.repeat(np.arange(unit_count), 5 if layout == "equal" else 1)


def sample_outcomes(rng, indices, rate, concentration):
    """Binary outcomes whose rate varies by unit, and is near 0 or 1 if `concentration` is low."""
    rates = rng.beta(rate * concentration, (1 - rate) * concentration, indices[-1] + 1)
    return (rng.random(len(indices)) < rates[indices]).astype(float)


def sample_errors(rng, indices, distribution):
    """Errors with mean 1, nearly all of whose variance is between units."""
    count = indices[-1] + 1
    means = {
        "normal": rng.normal(1, 0.2, count),
        "exponential": rng.exponential(size=count),
        "lognormal": rng.lognormal(-0.5, 1, count),
        "sparse": rng.exponential(5, count) * (rng.random(count) < 0.2),
    }[distribution]
    return means[indices] * rng.uniform(0.9, 1.1, len(indices))


def simulate_interval(rng, kind, parameter, unit_count, layout):
    """Return (low, high, true value) for one simulated test set."""
    indices = sample_groups(rng, unit_count, layout)
    estimator = MetricEstimator(
        int(rng.integers(2**31)), None if layout == "ungrouped" else indices
    )

    def compute_row(metric, statistics):
        return estimator.estimate(metric, statistics, metric.reduce)

    if kind == "rate":
        row = compute_row(RATE, sample_outcomes(rng, indices, *parameter))
        return row["ci_low"], row["ci_high"], parameter[0]
    if kind == "rate difference":
        second = sample_outcomes(rng, indices, 0.8, 2)
        first = second * (1 - sample_outcomes(rng, indices, *parameter))
        low, high, _ = compare_paired([compute_row(RATE, first)], [compute_row(RATE, second)])
        return low, high, -0.8 * parameter[0]
    errors = sample_errors(rng, indices, parameter)
    if kind == "mean difference":
        second = sample_errors(rng, indices, "lognormal")
        low, high, _ = compare_paired(
            [compute_row(MEAN, second + errors)], [compute_row(MEAN, second)]
        )
        return low, high, 1
    pixel_counts = rng.integers(200, 1000, len(errors))
    is_pooled = kind == "pooled"
    statistics = np.stack([errors, pixel_counts], 1) if is_pooled else errors
    row = compute_row(POOLED if is_pooled else MEAN, statistics)
    return row["ci_low"], row["ci_high"], 1


def measure_coverage(kind, parameter, unit_counts, layouts, trial_count):
    """Return the fraction of intervals that contain the true value, over all combinations."""
    rng = np.random.default_rng([*unit_counts, trial_count])
    cases = itertools.product(unit_counts, layouts, range(trial_count))
    results = (simulate_interval(rng, kind, parameter, count, layout) for count, layout, _ in cases)
    return np.mean([low <= expected <= high for low, high, expected in results])


LAYOUTS = "ungrouped", "equal", "unequal", "dominant"
CASES = [
    *(("rate", case) for case in [(0.5, 0.1), (0.5, 20), (0.03, 0.1), (0.9, 0.1), (0.97, 5)]),
    *(("rate difference", case) for case in [(0.1, 0.1), (0.5, 0.1), (0.1, 5)]),
    *itertools.product(["mean", "mean difference"], ["normal", "exponential", "lognormal"]),
    ("pooled", "lognormal"),
]

if __name__ == "__main__":
    UNIT_COUNTS = 2, 3, 5, 8, 12, 20, 30
    print("units:", *UNIT_COUNTS)
    for (kind, parameter), layout in itertools.product([*CASES, ("mean", "sparse")], LAYOUTS):
        trial_count = int(sys.argv[1]) // (10 if kind == "pooled" else 1)
        coverages = (
            measure_coverage(kind, parameter, [count], [layout], trial_count)
            for count in UNIT_COUNTS
        )
        print(kind, parameter, layout, *(f"{value:.3f}" for value in coverages), flush=True)
