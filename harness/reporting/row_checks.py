"""Check one result row against a requirement's bounds, or against its baseline row."""

import math
from collections.abc import Mapping
from typing import Any

from harness.reporting import eligibility
from harness.reporting.eligibility import get_reliable_interval, is_row_outdated
from harness.stats.paired_tests import are_identical, can_pair, compare_paired
from harness.storage.schemas import Row

Requirement = Mapping[str, Any]  # an entry of the grid's `require`
Interval = tuple[float, float]
DEFAULT_MARGIN = 0.01  # relative to the baseline's value
_RECOMPUTE_ADVICE = "run its grid again, which reuses the stored cells"


def check_bounds(requirement: Requirement, row: Row) -> str:
    """Return why the row's interval is not within `min` and `max`, or ""."""
    low, high = get_reliable_interval(row)
    if math.isnan(low) or math.isnan(high):
        return _explain_missing_interval(row, "the run")
    minimum, maximum = requirement.get("min", -math.inf), requirement.get("max", math.inf)
    return "" if minimum <= low and high <= maximum else f"the interval is {low:.4g} to {high:.4g}"


def check_baseline(requirement: Requirement, row: Row, baseline: Row | None) -> str:
    """Test non-inferiority. Return why `row - baseline` is not shown to be in bounds, or ""."""
    if baseline is None or baseline["status"] != "ok":
        return "the baseline has no value for this metric and cell"
    if reason := _check_comparable(row, baseline):
        return reason
    is_identical = are_identical(row, baseline)
    if not (bounds := _get_difference_bounds(requirement, row, baseline)):
        reason = f"the metric {row['metric']} has no direction; set 'min' or 'max'"
        return "" if is_identical else f"{reason} for the difference from the baseline"
    low, high = (0.0, 0.0) if is_identical else _compute_difference_interval(row, baseline)
    if math.isnan(low) or math.isnan(high):
        has_interval = not math.isnan(get_reliable_interval(row)[0])
        source = (baseline, "the baseline") if has_interval else (row, "the run")
        return f"inconclusive: {_explain_missing_interval(*source)}"
    reason = _check_difference(low, high, bounds, row["better"])
    if reason.startswith("inconclusive") and is_row_outdated(baseline) and not can_pair(baseline):
        reason += f". An earlier release stored the baseline unpaired; {_RECOMPUTE_ADVICE}"
    return reason


def _check_comparable(row: Row, baseline: Row) -> str:
    if baseline["how"] != row["how"]:
        return "the baseline was measured on other samples, or with other attacks"
    if "slice_digest" in baseline and baseline["slice_digest"] != row.get("slice_digest"):
        return "the baseline's slice has other samples"
    reason = baseline.get("blocking_reason")
    if reason := reason or eligibility.get_requirement_blocking_reason(baseline, []):
        return f"the baseline's row is unreliable: {reason}"
    if not math.isfinite(baseline["value"]):
        return "the baseline's value is not finite; choose another baseline"
    return "" if math.isfinite(row["value"]) else "the value is not finite, unlike the baseline's"


def _get_difference_bounds(requirement: Requirement, row: Row, baseline: Row) -> Interval | None:
    """`DEFAULT_MARGIN` applies in the worse direction, unless `requirement` sets that bound."""
    margin = DEFAULT_MARGIN * abs(baseline["value"])
    defaults = {"higher": {"min": 0.0 - margin}, "lower": {"max": margin}}
    bounds = {**defaults.get(row["better"] or "", {}), **requirement}
    if not bounds.keys() & {"min", "max"}:
        return None
    return bounds.get("min", -math.inf), bounds.get("max", math.inf)


def _compute_difference_interval(row: Row, baseline: Row) -> Interval:
    # Bootstrap replicates are too narrow for a rate, and an outdated row does not say if it is one.
    is_rate = "bits" in row or "unit_means" in row
    needs_recomputing = (is_row_outdated(row) and "bits" not in row) or (
        is_rate and is_row_outdated(baseline) and "bits" not in baseline
    )
    if can_pair(row) and can_pair(baseline) and not needs_recomputing:
        return compare_paired([row], [baseline])[:2]
    (low, high), (baseline_low, baseline_high) = map(get_reliable_interval, (row, baseline))
    return low - baseline_high, high - baseline_low


def _check_difference(low: float, high: float, bounds: Interval, better: str | None) -> str:
    minimum, maximum = bounds
    if minimum <= low and high <= maximum:
        return ""
    key, bound = ("min", minimum) if low < minimum else ("max", maximum)
    is_worse = {"higher": high < min(minimum, 0), "lower": low > max(maximum, 0)}
    is_outside = high < minimum or low > maximum
    outcome = "out of bounds" if is_outside else "inconclusive"
    outcome = "worse than the baseline" if is_worse.get(better or "") else outcome
    advice = "" if is_outside else "add test samples or groups, or "
    return (
        f"{outcome}: the difference from the baseline is {low:.4g} to {high:.4g}, and the margin "
        f"is {key}={bound:.4g}; {advice}set '{key}' to the difference that you accept"
    )


def _explain_missing_interval(row: Row, source: str) -> str:
    if math.isnan(row["value"]):
        return "the metric is undefined on these samples"
    if is_row_outdated(row):
        return f"{source} has too narrow an interval from an earlier release; {_RECOMPUTE_ADVICE}"
    if row["units"] < 2:
        return "one sample or group gives no confidence interval; add test samples or groups"
    return "the metric's values are not finite, and give no confidence interval"
