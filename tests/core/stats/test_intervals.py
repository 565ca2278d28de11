"""Intervals, paired comparisons, slices and seeds."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from harness.evaluation.metric_estimation import MetricEstimator
from harness.stats.intervals import (
    compare_discordant_counts,
    compare_paired_rates,
    compute_clopper_pearson,
    compute_interval,
    mean,
)
from harness.stats.paired_tests import compare_paired
from support.helpers import get_value, select_rows
from support.interval_simulation import CASES, LAYOUTS, MEAN, POOLED, RATE, measure_coverage


def simulate_coverage(simulate, expected, trial_count):
    intervals = map(simulate, [np.random.default_rng(0)] * trial_count)
    return np.mean([low <= expected <= high for low, high, *_ in intervals])


def assert_95_percent(coverage, trial_count):
    """Allow two standard errors of the simulation."""
    assert coverage >= 0.95 - 2 * (0.95 * 0.05 / trial_count) ** 0.5


@pytest.mark.parametrize(("successes", "count"), [(0, 10), (3, 10), (10, 10), (917, 1000)])
def test_clopper_pearson_equals_scipys(successes, count):
    expected = stats.binomtest(successes, count).proportion_ci()
    assert compute_clopper_pearson(successes, count) == pytest.approx(expected)


@pytest.mark.parametrize(("rate", "count"), [(0.5, 20), (0.02, 100), (0.3, 1000)])
def test_coverage_for_binary_outcomes(rate, count):
    def simulate(rng):
        return compute_interval(rng.random(count) < rate, mean, 0)

    assert simulate_coverage(simulate, rate, 2000) >= 0.95


@pytest.mark.parametrize(
    ("count", "reduce", "trial_count"), [(6, mean, 2000), (40, mean, 400), (40, np.median, 200)]
)
def test_coverage_for_measurements(count, reduce, trial_count):
    def simulate(rng):
        return compute_interval(rng.normal(3, 2, count), reduce, rng.integers(10**6))

    coverage = simulate_coverage(simulate, 3, trial_count)
    assert_95_percent(coverage, trial_count)
    assert coverage < 0.99


def test_coverage_when_frames_of_a_drive_are_correlated():
    drives = np.repeat(np.arange(12), 10)

    def simulate(rng, groups=drives):
        errors = rng.normal(size=12)[drives] + rng.normal(size=120) / 3
        return compute_interval(errors, mean, 0, groups)

    assert_95_percent(simulate_coverage(simulate, 0, 300), 300)
    assert simulate_coverage(lambda rng: simulate(rng, None), 0, 40) < 0.7


def test_no_successes_in_any_drive_is_still_uncertain():
    assert compute_interval(np.zeros(50), mean, 0, np.arange(50) % 5) == pytest.approx(
        compute_clopper_pearson(0, 5)
    )


def test_coverage_for_the_monte_carlo_mean_of_a_random_model():
    def simulate(rng):  # nearly all samples are always misclassified
        fractions = rng.binomial(20, rng.beta(0.05, 2.45, 50)) / 20
        return compute_interval(fractions, mean, 0, is_rate=True)

    assert_95_percent(simulate_coverage(simulate, 0.02, 2000), 2000)


@pytest.mark.parametrize("count", [30, 500])
def test_coverage_for_a_paired_difference(count):
    def simulate(rng):
        kind = rng.choice(4, count, p=[0.4, 0.08, 0.03, 0.49])
        return compare_paired_rates(kind < 2, kind % 2 == 0)

    assert_95_percent(simulate_coverage(simulate, 0.05, 2000), 2000)


@pytest.mark.parametrize(("kind", "parameter"), CASES, ids=str)
def test_coverage_for_2_to_30_units(kind, parameter):
    trial_count = 3 if kind == "pooled" else 12
    actual = measure_coverage(kind, parameter, [2, 3, 5, 12, 30], LAYOUTS, trial_count)
    assert_95_percent(actual, 20 * trial_count)


@given(st.integers(2, 300), st.floats(0, 1))
def test_interval_of_binary_outcomes_equals_scipy(sample_count, rate):
    outcomes = np.arange(sample_count) < rate * sample_count
    expected = stats.binomtest(int(outcomes.sum()), sample_count).proportion_ci()
    assert compute_interval(outcomes, mean, 0) == pytest.approx(expected)


@pytest.mark.parametrize("sample_count", [2, 6, 15, 30])
def test_exact_coverage_for_paired_binary_outcomes(sample_count):
    counts = [(a, b) for a in range(sample_count + 1) for b in range(sample_count + 1 - a)]
    wins, losses = np.array(counts).T
    low, high, _ = compare_discordant_counts(wins, losses, sample_count)
    outcomes = np.stack([wins, losses, sample_count - wins - losses], 1)
    for probabilities in np.random.default_rng(0).dirichlet([0.5] * 3, 200):
        expected = probabilities[0] - probabilities[1]
        is_covered = (low <= expected) & (expected <= high)
        assert stats.multinomial.pmf(outcomes, sample_count, probabilities) @ is_covered >= 0.95


@pytest.mark.parametrize(
    ("metric", "statistics"),
    [(RATE, [1.0, 1, 1]), (RATE, [1.0, 0, 1]), (MEAN, [1.0, 2, 4]), (POOLED, [[2.0, 5]] * 3)],
)
def test_one_unit_has_no_interval(metric, statistics):
    for groups, count in ((np.zeros(3), 3), (None, 1)):
        row = MetricEstimator(0, groups).estimate(
            metric, np.array(statistics[:count]), metric.reduce
        )
        low, high, p_value = compare_paired([row], [row])
        assert np.isnan([row["ci_low"], row["ci_high"], low, high]).all() and p_value == 1


@pytest.mark.parametrize("error", [0.0, 2.5])
def test_equal_outcomes_have_an_interval_of_nonzero_width(error):
    """If 20% of all frames had twice this error, or 1 instead of 0, 8 frames could miss them."""
    low, high = compute_interval(np.tile([error, 100], (8, 1)), POOLED.reduce, 0)
    assert low <= error and high > error + 0.2 * (error or 1)


@pytest.mark.parametrize("unit_count", [2, 5, 30])
def test_p_value_has_its_nominal_size_and_agrees_with_the_interval(unit_count):
    rng, estimator = (
        np.random.default_rng(0),
        MetricEstimator(0, np.repeat(np.arange(unit_count), 3)),
    )
    results = []
    for errors in rng.lognormal(size=(200, 2, unit_count)).repeat(3, 2):
        results.append(compare_paired(*([estimator.estimate(MEAN, side, mean)] for side in errors)))
    low, high, p_values = np.array(results).T
    assert np.array_equal(p_values < 0.05, (low > 0) | (high < 0))
    assert np.mean(p_values < 0.05) <= 0.05


def test_interval_of_many_samples_is_close_to_students():
    errors = np.random.default_rng(0).normal(3, 1, 1000)
    expected = stats.ttest_1samp(errors, 0).confidence_interval()
    assert np.ptp(compute_interval(errors, mean, 0)) == pytest.approx(np.ptp(expected), rel=0.15)


def test_the_paired_test_is_mcnemars():
    first, second = np.array([1] * 9 + [0] * 2 + [1] * 30), np.array([0] * 9 + [1] * 32)
    assert compare_paired_rates(first, second)[2] == pytest.approx(stats.binomtest(2, 11).pvalue)


def test_defenses_are_compared_on_the_same_samples(project):
    defenses = [
        "none",
        {"use": "bit-depth", "bits": 8},
        {"use": "bit-depth", "bits": 1, "label": "1"},
    ]
    rows = project.run(defenses=defenses, attacks=[{"use": "fgsm", "eps": 0.01}])
    actual = select_rows(
        pd.read_csv(project.output_directory / "comparisons.csv"), against="none", attack="none"
    )
    equal, worse = actual.to_dict("records")
    assert (equal["difference"], equal["p_value"]) == (0, 1)
    assert worse["difference"] == pytest.approx(get_value(rows, defense="1", attack="none") - 0.9)
    assert worse["ci_low"] < worse["difference"] < worse["ci_high"]


def test_slices_by_a_tag(project):
    project.run(datasets=[{"use": "arrays", "path": "data.npz", "slice_by": "class"}])
    is_correct = pd.Series(project.model(project.inputs).argmax(1).numpy() == project.labels)
    expected, actual = (
        is_correct.groupby(project.labels),
        pd.read_csv(project.output_directory / "slices.csv"),
    )
    assert actual["value"].tolist() == pytest.approx(expected.mean().tolist())
    assert actual["n"].tolist() == expected.size().tolist()


def test_tables_show_mean_and_standard_deviation_over_seeds(project):
    datasets = [{"use": "arrays", "path": "data.npz", "sample": 15}]
    values = project.run(datasets=datasets, seeds=[0, 1, 2])["value"]
    assert values.std() > 0
    assert (
        f"{values.mean():.3f} sd {values.std():.3f}"
        in (project.output_directory / "report.md").read_text()
    )


def test_the_radii_give_the_full_robustness_curve(project):
    project.run(attacks=[{"use": "fmn", "eps": 0.001}])
    radii = pd.read_csv(project.output_directory / "radii.csv")["radius"]
    for eps in (0, 0.01, 0.02, 0.04):
        assert (radii > eps).mean() == pytest.approx(project.compute_exact_accuracy("linf", eps))
