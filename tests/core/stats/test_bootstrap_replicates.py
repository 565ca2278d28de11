import numpy as np
import pytest

from harness.stats import intervals


@pytest.mark.parametrize("count", [1, 33, 40_000])
def test_blockwise_means_equal_those_of_sequential_resamples(count):
    values, rng = np.random.default_rng(0).random(count), np.random.default_rng(5)
    expected = [values[rng.integers(count, size=count)].mean() for _ in range(1000)]
    actual = intervals.compute_replicates(values, intervals.mean, 5, None)
    np.testing.assert_allclose(actual, expected)
