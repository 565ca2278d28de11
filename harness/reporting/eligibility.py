"""Decide whether a result row is reliable enough to meet a requirement or to be ranked."""

import math

from harness.reporting.flag_descriptions import collect_flags, describe_flag
from harness.stats.intervals import compute_clopper_pearson
from harness.storage.labels import format_cell_name
from harness.storage.schemas import WORST_CASE, Row

# Every other flag blocks, including one that only a later release defines.
_NON_BLOCKING_FLAGS = frozenset({"undeclared-randomness", "weak-attacks", "near-chance"})
_FIRST_CALIBRATED_VERSION = 2  # of summaries


def get_blocking_reason(row: Row, variant_rows: list[Row]) -> str:
    """Return why `row` can neither be ranked nor meet a requirement, or "".

    Gradient masking is a property of the model, but only the attack that exposes it is flagged. So
    a row that depends on the model's gradients is also blocked by the flags of `variant_rows`, the
    rows of the same dataset, model, defense and seed.
    """
    if description := _describe_blocking_flag(row, variant_rows):
        return f"flagged {description}"
    for source in variant_rows if _depends_on_gradients(row) else ():
        if description := _describe_blocking_flag(source, variant_rows):
            return f"the same model's cell {format_cell_name(source)} is flagged {description}"
    return ""


def get_requirement_blocking_reason(row: Row, variant_rows: list[Row]) -> str:
    """As `get_blocking_reason`; weak attacks also block, unless the row is of one named attack."""
    reason = get_blocking_reason(row, variant_rows)
    if not reason and row["attack"] == WORST_CASE and "weak-attacks" in collect_flags([row]):
        return (
            "flagged weak-attacks, so the value is only a bound; add the attack auto at this eps, "
            "or set the requirement's 'attack' to the label of one attack"
        )
    return reason


def _describe_blocking_flag(row: Row, variant_rows: list[Row]) -> str:
    flag = min(collect_flags([row]) - _NON_BLOCKING_FLAGS, default="")
    return flag and f"{flag}: {describe_flag(flag, row, variant_rows)}"


def _depends_on_gradients(row: Row) -> bool:
    if row["attack"] == WORST_CASE:
        return "weak-attacks" in collect_flags([row])
    return bool(row["eps"]) and not row.get("resists_masking")


def is_row_outdated(row: Row) -> bool:
    return row.get("summary_version", 1) < _FIRST_CALIBRATED_VERSION


def get_reliable_interval(row: Row) -> tuple[float, float]:
    """Return the row's interval, or NaNs if it has none with nominal coverage.

    Of the intervals in an outdated summary, only Clopper-Pearson's over all samples has it.
    """
    if row.get("is_exact"):
        return row["value"], row["value"]
    bounds = row["ci_low"], row["ci_high"]
    if not is_row_outdated(row):
        return bounds
    if row["n"] > 1 and 0 <= row["value"] <= 1:
        expected = compute_clopper_pearson(row["value"] * row["n"], row["n"])
        if all(map(math.isclose, bounds, expected)):
            return bounds
    return math.nan, math.nan
