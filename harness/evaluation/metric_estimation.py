"""Estimates a metric from per-sample statistics: its values, interval and pairing data."""

import base64
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.stats import intervals
from harness.storage.sample_values import SampleValues, encode_sample_values
from harness.storage.schemas import Estimate
from harness.tasks.metric import Array, Metric
from harness.utils.hashing import compute_digest

_Reduce = Callable[[Array], float]
_MAX_STORED_UNITS = 1000  # above this count, rates are paired by their bootstrap replicates


@dataclass(frozen=True)
class MetricEstimator:
    seed: int  # from the sample ids, so that every variant on these samples gets the same resamples
    groups: Array | None

    def estimate(
        self,
        metric: Metric,
        statistics: Array,
        reduce: _Reduce,
        mask: Array | None = None,
        is_paired: bool = True,
    ) -> Estimate:
        """mask: the samples of a slice. is_paired: whether to store data for paired tests."""
        is_selected = np.ones(len(statistics), bool) if mask is None else mask
        is_counted = find_counted_rows(statistics) & is_selected
        groups = None if self.groups is None or metric.profile else self.groups[is_counted]
        statistics = statistics[is_counted]
        count = len(statistics)
        row = Estimate(value=np.nan, ci_low=np.nan, ci_high=np.nan, n=count, status="ok")
        row |= {"units": intervals.count_units(statistics, groups), "is_exact": not metric.interval}
        row["statistics_digest"] = compute_digest(statistics, is_counted)
        if mask is not None:
            row["slice_digest"] = compute_digest(mask)
        # Two model variants can be paired only if the same samples count for both.
        is_paired = is_paired and count == is_selected.sum() and not metric.profile
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            values = np.empty(0)
            if reduce is metric.reduce and metric.splits_by_sample and not metric.profile:
                values = _reduce_each_row(statistics, reduce)
                row |= _encode_defined_values(values, np.flatnonzero(is_counted), groups)
            if count:
                row["value"] = float(reduce(statistics))
            if metric.interval and not np.isnan(row["value"]):
                row |= self._compute_uncertainty(metric, statistics, reduce, groups, is_paired)
            if reduce is metric.reduce:
                row |= _limit_interval(metric, row, values)
        return row | ({"caveat": metric.caveat(statistics)} if metric.caveat and count else {})

    def _compute_uncertainty(
        self,
        metric: Metric,
        statistics: Array,
        reduce: _Reduce,
        groups: Array | None,
        is_paired: bool,
    ) -> Estimate:
        """Return the interval and, if `is_paired`, the data for a paired comparison."""
        is_rate = metric.is_rate and reduce is metric.reduce
        is_rate = is_rate or intervals.is_binary(statistics, reduce, None)
        pairing: Estimate = {}
        resampled = None
        if is_paired and intervals.is_binary(statistics, reduce, groups):
            bits = _encode_array(np.packbits(statistics > 0))
            pairing = {"bits": bits, "resampling_seed": self.seed}
        elif is_paired:
            resampled = intervals.compute_replicates(statistics, reduce, self.seed, groups)
            pairing = {"replicates": _encode_array(resampled.astype("<f8"))}
            pairing["effective_units"] = intervals.count_effective_units(statistics, groups)
            if is_rate and intervals.count_units(statistics, groups) <= _MAX_STORED_UNITS:
                unit_means = np.stack(intervals.compute_unit_means(statistics, groups))
                pairing["unit_means"] = _encode_array(unit_means.astype("<f8"))
        is_score, is_percentage = metric.better == "higher", metric.unit == "%"
        low, high = intervals.compute_interval(
            *(statistics, reduce, self.seed, groups, is_rate),
            is_score=is_score,
            scale=100 if is_percentage else 1,
            resampled=resampled,
        )
        return {"ci_low": float(low), "ci_high": float(high)} | pairing


def _reduce_each_row(statistics: Array, reduce: _Reduce) -> Array:
    """Return the metric's value on each sample alone, shape (N,)."""
    if not len(statistics) or statistics.dtype == object:
        return np.array([reduce(statistics[n : n + 1]) for n in range(len(statistics))], float)
    rows = statistics.reshape(len(statistics), -1)
    if reduce is intervals.mean:
        return rows.mean(1, dtype=float)
    _, indices, inverse = np.unique(rows, return_index=True, return_inverse=True, axis=0)
    values = np.array([reduce(statistics[n : n + 1]) for n in indices], float)[inverse]
    # A non-finite output is the worst outcome, even if the other columns make `reduce` undefined.
    return np.where(np.isnan(values) & np.isinf(rows[:, 0]), rows[:, 0], values)


def _encode_defined_values(values: Array, indices: Array, groups: Array | None) -> Estimate:
    is_defined = ~np.isnan(values)
    if groups is not None:
        groups = np.unique(groups[is_defined], return_inverse=True)[1]
    return encode_sample_values(SampleValues(indices[is_defined], values[is_defined], groups))


def _limit_interval(metric: Metric, row: Estimate, sample_values: Array) -> Estimate:
    """Clip the interval to the metric's range, if its traits and its values establish one.

    Observed values alone never limit the worse side, since an unobserved error may be larger.
    """
    values, maximum = np.append(sample_values, row["value"]), 100 if metric.unit == "%" else 1
    if (values < 0).any():
        return {}
    is_fraction = metric.is_rate or ("bits" in row and not metric.unit)
    if metric.unit in ("", "%") and metric.better and not (values > maximum).any():
        worst = 0 if metric.better == "higher" else maximum
        is_fraction |= metric.worst_statistic == worst
    minimum = 0 if is_fraction or metric.better == "lower" else -np.inf
    bounds = np.clip([row["ci_low"], row["ci_high"]], minimum, maximum if is_fraction else np.inf)
    return {"ci_low": float(bounds[0]), "ci_high": float(bounds[1]), "is_fraction": is_fraction}


def _encode_array(values: Array) -> str:
    return base64.b64encode(values.tobytes()).decode()


def find_counted_rows(statistics: Array) -> Array:
    if statistics.dtype == object:
        return np.ones(len(statistics), dtype=bool)
    return np.asarray(~np.isnan(statistics.reshape(len(statistics), -1)).all(1))
