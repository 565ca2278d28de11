"""Differences across seeds, against SciPy's t-test and simulated coverage."""

import base64
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from harness.stats.paired_tests import compare_paired
from harness.stats.seed_differences import compare_across_seeds, compare_seed_values


def create_rows(outcomes):
    return [
        {"seed": seed, "value": row.mean(), "n": len(row), "bits": base64.b64encode(bits).decode()}
        for seed, (row, bits) in enumerate(zip(outcomes, np.packbits(outcomes, 1), strict=True))
    ]


@given(st.integers(0, 2**32), st.integers(2, 8))
def test_equal_seeds_give_the_paired_t_test(seed, seed_count):
    first, second = np.random.default_rng(seed).normal([[1], [0]], 1, (2, seed_count))
    actual = compare_seed_values(dict(enumerate(first)), dict(reversed([*enumerate(second)])))
    expected = stats.ttest_rel(first, second)
    assert actual[1:] == pytest.approx((*expected.confidence_interval(), expected.pvalue), rel=1e-6)


def test_other_seeds_are_independent_and_one_seed_is_a_fixed_model():
    first, second = {0: 1.0, 1: 1.4, 2: 0.9}, {3: 0.1, 4: 0.5, 5: 0.2, 6: 0.3}
    welch = stats.ttest_ind([*first.values()], [*second.values()], equal_var=False)
    assert welch.pvalue < compare_seed_values(first, second).p_value < 0.05
    expected = stats.ttest_1samp([*first.values()], 0.5).pvalue
    assert compare_seed_values(first, {0: 0.5}).p_value == pytest.approx(expected)
    assert math.isnan(compare_seed_values({0: 1.0}, {0: 0.5}).ci_low)
    assert math.isnan(compare_seed_values(first | {0: math.inf}, second).ci_low)


@pytest.mark.parametrize("seed_count", [1, 3])
def test_without_training_variance_the_interval_is_that_of_the_test_set(seed_count):
    outcomes = np.random.default_rng(0).random((2, 1, 200)) < [[[0.8]], [[0.6]]]
    first, second = map(create_rows, outcomes.repeat(seed_count, 1))
    expected = compare_paired(first, second)[:2]
    assert compare_across_seeds(first, second)[1:3] == pytest.approx(expected)


def test_the_interval_covers_training_variance_which_the_test_set_interval_misses():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):  # both methods have an expected accuracy of 0.7
        accuracies = rng.normal(0.7, 0.04, (2, 3, 1))
        first, second = map(create_rows, rng.random(1000) < accuracies)
        result, (low, high, _) = compare_across_seeds(first, second), compare_paired(first, second)
        assert (result.p_value < 0.05) == (not result.ci_low <= 0 <= result.ci_high)
        covered.append((result.ci_low <= 0 <= result.ci_high, low <= 0 <= high))
    coverage, test_set_coverage = np.mean(covered, 0)
    assert coverage >= 0.93 and test_set_coverage < 0.5
