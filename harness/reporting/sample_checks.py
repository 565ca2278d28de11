"""Check a quantile of one result row's per-sample values against a requirement's bounds."""

import math
from typing import Any

import numpy as np

from harness.config.documents import get_quantile_level
from harness.reporting.row_checks import Requirement
from harness.stats.intervals import count_units
from harness.stats.quantile_intervals import compute_quantile_interval, count_required_units
from harness.storage.sample_values import SampleValues, decode_sample_values
from harness.storage.schemas import Row

_LISTED_SAMPLE_COUNT = 10


def check_statistic(requirement: Requirement, row: Row, ids: list[str]) -> dict[str, Any]:
    """Return `reason`, which is "" if the bounds hold, and the estimate of the statistic.

    `violations` has the worst values that are out of bounds, by their id in `ids`.
    """
    result: dict[str, Any] = dict.fromkeys(("value", "ci_low", "ci_high"))
    if "sample_values" not in row or (samples := decode_sample_values(row)) is None:
        return result | {"reason": f"the metric {row['metric']} has no per-sample values"}
    if not len(samples.values):
        return result | {"reason": "the metric is undefined on these samples"}
    level = get_quantile_level(name := requirement["statistic"])
    value = low = high = compute_quantile(samples.values, level)
    if 0 < level < 1 and requirement.get("interval", True):
        low, high = compute_quantile_interval(samples.values, level, samples.groups)
        result |= {"ci_low": low, "ci_high": high}
    minimum, maximum = requirement.get("min", -math.inf), requirement.get("max", math.inf)
    if minimum <= low and high <= maximum:
        return result | {"value": value, "reason": ""}
    reason = f"the {name} over samples is {value:.4g}"
    if minimum <= value <= maximum:
        explanation = _explain_interval(samples, (low, high), level, is_upper=bool(high > maximum))
        reason = f"inconclusive: {reason}, but {explanation}, or set 'interval: false'"
    count, violations = _find_violations(samples, minimum, maximum, ids)
    if violations:
        listed = ", ".join(f"{key} ({violations[key]:.4g})" for key in list(violations)[:3])
        reason += f"; out of bounds: {count} of {len(samples.values)} samples, led by {listed}"
    return result | {"value": value, "reason": reason, "violations": violations}


def compute_quantile(values: Any, level: float) -> float:
    """Return the smallest value that at least the fraction `level` of `values` do not exceed."""
    return float(np.quantile(values, level, method="inverted_cdf"))


def _explain_interval(
    samples: SampleValues, interval: tuple[float, float], level: float, is_upper: bool
) -> str:
    unit = "samples" if samples.groups is None else "groups"
    if math.isfinite(interval[is_upper]) or not np.isfinite(samples.values).all():
        return f"its interval is {interval[0]:.4g} to {interval[1]:.4g}; add test {unit}"
    expected = count_required_units(level if is_upper else 1 - level)
    actual = count_units(samples.values, samples.groups)
    return f"a confidence bound requires {expected} or more {unit}, not {actual}; add test {unit}"


def _find_violations(
    samples: SampleValues, minimum: float, maximum: float, ids: list[str]
) -> tuple[int, dict[str, float]]:
    violating = np.flatnonzero((samples.values < minimum) | (samples.values > maximum))
    excess = np.abs(samples.values[violating] - samples.values[violating].clip(minimum, maximum))
    worst = violating[np.argsort(-excess, kind="stable")[:_LISTED_SAMPLE_COUNT]] if ids else []
    return len(violating), {ids[samples.indices[n]]: float(samples.values[n]) for n in worst}
