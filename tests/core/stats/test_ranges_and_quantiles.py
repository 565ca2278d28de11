"""Intervals stay within a metric's range, and those of quantiles have their coverage."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from harness.evaluation.metric_estimation import MetricEstimator
from harness.stats.paired_tests import compare_paired
from harness.stats.quantile_intervals import compute_quantile_interval, count_required_units
from harness_stereo.disparity.metrics import bad_3
from support.frames import Brightness, run_frames
from support.interval_simulation import MEAN


def estimate_metric(metric, values):
    return MetricEstimator(0, None).estimate(metric, np.asarray(values, float), metric.reduce)


@settings(max_examples=15)
@given(st.lists(st.floats(0, 1), min_size=2, max_size=8))
def test_the_interval_of_a_fraction_and_of_its_difference_is_within_the_range(values):
    for metric in (bad_3(), replace(MEAN, better="higher")):
        row, complement = (estimate_metric(metric, v) for v in (values, 1 - np.array(values)))
        assert 0 <= row["ci_low"] <= row["value"] <= row["ci_high"] <= 1
        low, high, _ = compare_paired([row], [complement])
        assert -1 <= low <= high <= 1


def test_d1_has_no_interval_past_1(project):
    rows = run_frames(project, models=[Brightness(2.47)], attacks=[], metrics=["d1"])
    assert 0.9 < rows["value"][0] < rows["ci_high"][0] == 1


def test_observed_values_do_not_limit_the_worse_side_of_an_unbounded_error():
    row = estimate_metric(MEAN, [0.2, 0.9, 0.99])
    assert row["ci_low"] == 0 and row["ci_high"] > 1 and not row["is_fraction"]


@given(st.integers(2, 400), st.sampled_from([0.05, 0.5, 0.9, 0.95, 0.99]))
def test_a_quantile_interval_equals_scipys(count, level):
    values = np.random.default_rng(count).lognormal(size=count)
    low, high = stats.quantile_test(values, p=level).confidence_interval()
    expected = -np.inf if np.isnan(low) else low, np.inf if np.isnan(high) else high
    assert compute_quantile_interval(values, level) == expected
    assert np.isfinite(expected[1]) == (count >= count_required_units(level))


@pytest.mark.parametrize(("is_grouped", "is_covered"), [(True, True), (False, False)])
def test_quantile_coverage_when_frames_of_a_drive_are_correlated(is_grouped, is_covered):
    rng, drives = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    samples = rng.normal(size=(40, 20))[:, drives] + rng.normal(size=(40, 200)) / 10
    intervals = (compute_quantile_interval(s, 0.5, drives if is_grouped else None) for s in samples)
    assert (np.mean([low <= 0 <= high for low, high in intervals]) >= 0.9) == is_covered
