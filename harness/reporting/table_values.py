"""The numbers in a table, with their uncertainty, and their formatting as text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import stdev
from typing import Any

from harness.reporting.flag_descriptions import format_flag_suffix
from harness.storage.schemas import Row

_SIGNS = {"higher": 1, "lower": -1}


@dataclass(frozen=True)
class TableValue:
    value: float
    low: float  # of the 95% interval, or with several seeds one standard deviation below `value`
    high: float
    unit: str = ""
    is_fraction: bool = False
    has_seeds: bool = False
    is_difference: bool = False
    prefix: str = ""
    flag_suffix: str = ""
    sign: int = 0  # 1 if higher is better, -1 if lower is, and 0 if it cannot be the best value
    attacks: str = ""  # a digest of the attacks; values are comparable only if it is equal

    @property
    def digits(self) -> int:
        if self.is_difference:  # at least two significant digits of the interval
            size = max((abs(x) for x in (self.low, self.high) if 0 < abs(x) < math.inf), default=1)
            return min(6, max(1 if self.unit == "%" else 3, 1 - math.floor(math.log10(size))))
        if self.unit in ("", "%") or not (self.value and math.isfinite(self.value)):
            return 1 if self.unit == "%" else 3
        return min(6, max(0, 2 - math.floor(math.log10(abs(self.value)))))  # three significant

    def to_percent(self) -> "TableValue":
        value, low, high = (100 * number for number in (self.value, self.low, self.high))
        return replace(self, value=value, low=low, high=high, unit="%")

    def format_number(self, number: float) -> str:
        return f"{number:{'+' * self.is_difference}z.{self.digits}f}"

    def format_half_widths(self) -> tuple[str, ...]:
        """Return the larger half-width, or none without an interval. If that would reach past 0,
        1 or 100% and the interval does not, return the upper and the lower half-width."""
        half_width = max(self.value - self.low, self.high - self.value)
        if not math.isfinite(self.value + self.low + self.high):
            return ()
        maximum = {"": 1, "%": 100}.get(self.unit, math.inf)
        low, high = (self.low, self.high)
        if self.is_fraction:
            low, high = max(low, 0), min(high, maximum)
        value, low, high, half_width = (
            round(number, self.digits) for number in (self.value, low, high, half_width)
        )
        is_symmetric = not (value < half_width and low >= 0)
        is_symmetric &= not round(value + half_width, self.digits) > maximum >= high
        widths = (half_width,) if is_symmetric else (high - value, value - low)
        return tuple(f"{width:z.{self.digits}f}" for width in widths)

    def __str__(self) -> str:
        return self.prefix + self._format_estimate() + self.flag_suffix

    def _format_estimate(self) -> str:
        if not math.isfinite(self.value):
            return "n/a" if math.isnan(self.value) else f"{self.value}"
        text, low, high = map(self.format_number, (self.value, self.low, self.high))
        if self.is_difference:
            has_interval = not (math.isnan(self.low) or math.isnan(self.high))
            return f"{text} ({low} to {high})" if has_interval else f"{text} (no interval)"
        if self.has_seeds:
            return f"{text} sd {self.format_number(self.high - self.value)}"
        widths = self.format_half_widths()
        return text + ("", " ±{}", " +{}/-{}")[len(widths)].format(*widths)


def summarize_seeds(
    rows: Sequence[Row], is_reliable: bool = True, prefix: str = ""
) -> TableValue | str:
    """Return one seed's value and interval, or the mean and standard deviation of several."""
    if not rows or any(row["status"] != "ok" for row in rows):
        return "failed" if rows else ""
    values, first = [row["value"] for row in rows], rows[0]
    value, low, high = sum(values) / len(values), first["ci_low"], first["ci_high"]
    if len(rows) > 1 and math.isfinite(value):
        low, high = value - (deviation := stdev(values)), value + deviation
    return TableValue(
        *(value, low, high, first["unit"]),
        is_fraction=all(map(is_fraction, rows)),
        has_seeds=len(rows) > 1,
        prefix=prefix,
        flag_suffix=format_flag_suffix(list(rows)),
        sign=_SIGNS.get(first.get("better") or "", 0) * is_reliable,
        attacks=first.get("attacks", ""),
    )


def is_fraction(row: Mapping[str, Any]) -> bool:
    """Before version 4, a summary shows it only by the pairing data of a rate."""
    return row.get("is_fraction", "bits" in row or "unit_means" in row)
