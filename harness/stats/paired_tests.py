"""Paired tests between estimates that were measured on the same samples."""

import base64
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np

from harness.stats.bounded_intervals import compute_bounded_interval
from harness.stats.intervals import (
    Array,
    compare_discordant_counts,
    compare_paired_rates,
    compute_replicates,
    compute_resampling_interval,
    mean,
)
from harness.storage.sample_values import decode_sample_values
from harness.storage.schemas import Estimate

_MAX_ROWS_FOR_ALL_PAIRS = 64
_ROUNDING_TOLERANCE = 1e-5  # relative; float32 results vary with the batch size and the hardware


def compare_all_pairs[T: Estimate](rows: list[T]) -> list[tuple[T, T, Any]]:
    """Return (row, baseline, (low, high, p_value)) for each row minus each earlier row.

    With more than `_MAX_ROWS_FOR_ALL_PAIRS` rows, only the first row is a baseline.
    """
    baseline_count = len(rows) if len(rows) <= _MAX_ROWS_FOR_ALL_PAIRS else 1
    second, first = np.triu_indices(baseline_count, 1, len(rows))
    pairs = [(rows[i], rows[j]) for i, j in zip(first, second, strict=True)]
    if not (pairs and all("bits" in row for row in rows)):
        return [(row, baseline, compare_paired([row], [baseline])) for row, baseline in pairs]
    outcomes = np.stack([_decode_outcomes(row["bits"], row["n"]) for row in rows]).astype(float)
    concordant = (outcomes[:baseline_count] @ outcomes.T)[second, first]
    wins, losses = ((outcomes.sum(1)[side] - concordant).astype(int) for side in (first, second))
    tests = np.transpose(compare_discordant_counts(wins, losses, rows[0]["n"]))
    return [(*pair, test) for pair, test in zip(pairs, tests, strict=True)]


def can_pair(row: Estimate) -> bool:
    return "bits" in row or "replicates" in row


def compare_paired(first: Sequence[Estimate], second: Sequence[Estimate]) -> tuple[Any, Any, Any]:
    """Return (low, high, p_value) for first - second. Each side is averaged over its seeds."""
    sides, rows = (first, second), [*first, *second]
    unit_count = max(row.get("units", row["n"]) for row in rows)
    if unit_count < 2:
        return np.nan, np.nan, 1.0
    if len(rows) == 2 and all("bits" in row for row in rows):
        return compare_paired_rates(*(_decode_outcomes(row["bits"], row["n"]) for row in rows))
    if all("bits" in row or "unit_means" in row for row in rows):
        (first_means, sizes), (second_means, _) = (
            np.mean([_decode_unit_means(row) for row in side], 0) for side in sides
        )
        return compute_bounded_interval(first_means - second_means, sizes, minimum=-1)
    first_value, second_value = (fmean(row["value"] for row in side) for side in sides)
    with np.errstate(invalid="ignore"):  # both sides may be infinite
        resampled = np.subtract(*(np.mean(list(map(_get_replicates, side)), 0) for side in sides))
    effective_count = min(row.get("effective_units", unit_count) for row in rows)
    difference, scale = first_value - second_value, abs(second_value) or 1
    *bounds, p_value = compute_resampling_interval(
        difference, resampled, effective_count, scale=scale
    )
    return *clip_difference_interval(bounds, rows), p_value


def clip_difference_interval(bounds: Sequence[float], rows: Sequence[Estimate]) -> tuple[Any, Any]:
    """Limit the bounds of a difference between `rows` to what the metric's range allows."""
    limit = max(get_upper_limit(row) for row in rows)
    low, high = np.clip(bounds, -limit, limit).tolist()
    return low, high


def get_upper_limit(row: Estimate) -> float:
    """Return the largest value of a metric that is a fraction, and otherwise infinity."""
    if "bits" in row or "unit_means" in row:
        return 1
    return (100 if row.get("unit") == "%" else 1) if row.get("is_fraction") else np.inf


def are_identical(first: Estimate, second: Estimate) -> bool:
    """Whether two rows have the same result for every sample, up to floating-point rounding."""
    digests = [row.get("statistics_digest") for row in (first, second)]
    if all(digests) and digests[0] == digests[1]:
        return True
    if "bits" in first and "bits" in second:
        return first["bits"] == second["bits"]
    if (left := decode_sample_values(first)) and (right := decode_sample_values(second)):
        if not np.array_equal(left.indices, right.indices):
            return False
        values = [np.append(left.values, first["value"]), np.append(right.values, second["value"])]
    elif "unit_means" in first and "unit_means" in second:
        return False  # rates are not subject to rounding, so the digests are decisive
    elif can_pair(first) and can_pair(second):
        values = [_get_replicates(first), _get_replicates(second)]  # equal only if all units are
    else:
        return False
    return values[0].shape == values[1].shape and np.allclose(
        values[0], values[1], rtol=_ROUNDING_TOLERANCE, atol=0, equal_nan=True
    )


def _decode_unit_means(row: Estimate) -> Array:
    """Return shape (2, units): each unit's mean and sample count."""
    if "bits" in row:
        return np.stack([_decode_outcomes(row["bits"], row["n"]), np.ones(row["n"])])
    return np.frombuffer(base64.b64decode(row["unit_means"]), "<f8").reshape(2, -1)


def _get_replicates(row: Estimate) -> Array:
    if "bits" in row:  # it is compared with a randomized defense, whose outcomes are fractions
        return _resample_outcomes(row["bits"], row["n"], row["resampling_seed"])
    return np.frombuffer(base64.b64decode(row["replicates"]), "<f8")


@lru_cache(_MAX_ROWS_FOR_ALL_PAIRS)
def _resample_outcomes(packed: str, sample_count: int, seed: int) -> Array:
    return compute_replicates(_decode_outcomes(packed, sample_count), mean, seed, None)


def _decode_outcomes(packed: str, sample_count: int) -> Array:
    return np.unpackbits(np.frombuffer(base64.b64decode(packed), np.uint8))[:sample_count]
