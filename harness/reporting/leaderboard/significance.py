"""Test whether two entries' scores differ, and state the result in a sentence."""

import math
from statistics import fmean
from typing import NamedTuple

import numpy as np

from harness.reporting.eligibility import get_reliable_interval
from harness.reporting.table_values import TableValue
from harness.stats.paired_tests import can_pair, clip_difference_interval
from harness.stats.seed_differences import compare_across_seeds, compare_seed_values
from harness.storage.schemas import Row


class ScoreComparison(NamedTuple):
    difference: float
    low: float
    high: float
    p_value: float  # NaN if the scores cannot be paired
    is_significant: bool


def compare_scores(first: list[Row], second: list[Row]) -> ScoreComparison:
    """Compare `first - second`, each with one row per seed, at the 5% level."""
    if all(map(can_pair, [*first, *second])):
        difference, low, high, p_value = compare_across_seeds(first, second)
        is_significant = math.isinf(difference) or (p_value < 0.05 and (low > 0 or high < 0))
        return ScoreComparison(difference, low, high, p_value, bool(is_significant))
    (first_low, first_high), (second_low, second_high) = (
        np.mean([get_reliable_interval(row) for row in rows], 0).tolist()
        for rows in (first, second)
    )
    values = [{row["seed"]: row["value"] for row in rows} for rows in (first, second)]
    bounds = first_low - second_high, first_high - second_low
    difference, low, high, _ = compare_seed_values(values[0], values[1], bounds)
    low, high = (
        clip_difference_interval((low, high), first + second)
        if math.isfinite(difference)
        else bounds
    )
    return ScoreComparison(difference, low, high, math.nan, low > 0 or high < 0)


def describe_lead(leader: str, runner_up: str, first: list[Row], second: list[Row]) -> str:
    """`first` and `second` are the scores of `leader` and `runner_up`."""
    if fmean(row["value"] for row in first) == fmean(row["value"] for row in second):
        return f"{leader} and {runner_up} are tied: neither has a significant lead."
    result = compare_scores(first, second)
    if result.difference < 0:  # lower is better
        result = compare_scores(second, first)
    value = TableValue(*result[:3], first[0]["unit"], is_difference=True)
    lead, low, high = (value.format_number(number).removeprefix("+") for number in result[:3])
    evidence = "no interval" if math.isnan(result.low) else f"95% interval {low} to {high}"
    if not math.isnan(result.low + result.p_value):
        evidence += ", p under 0.001" if result.p_value < 0.001 else f", p = {result.p_value:.3f}"
    has_seeds = len(first) > 1 or len(second) > 1
    scope = "the test samples and the seeds" if has_seeds else "the test samples, for one seed"
    return (
        f"The lead of {leader} over {runner_up}, {f'{lead} {value.unit}'.strip()}, is "
        f"{'' if result.is_significant else 'not '}significant ({evidence}) across {scope}."
    )
