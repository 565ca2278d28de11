"""Paired differences between the defenses of one model: for each seed, and across seeds."""

from collections.abc import Iterator
from itertools import combinations
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from harness.reporting.flag_descriptions import collect_flags
from harness.reporting.grouping import group_by
from harness.reporting.runs import StoredVariant
from harness.stats.paired_tests import (
    can_pair,
    clip_difference_interval,
    compare_all_pairs,
    compare_paired,
)
from harness.stats.seed_differences import compare_across_seeds, compare_seed_values
from harness.storage.schemas import Row, is_headline_row

_PAIRING_COLUMNS = ["dataset", "model", "seed", "attack", "norm", "threat", "eps", "metric"]
_TEST_COLUMNS = ["defense", "against", "difference", "ci_low", "ci_high", "p_value", "n", "flags"]
_MAX_DEFENSES_FOR_ALL_PAIRS = 16  # across seeds
_get_seed_id = itemgetter("dataset", "seed")


def compare_defenses(variants: list[StoredVariant]) -> pd.DataFrame:
    """Compare clean rows, and worst cases or means over the same attacks, within each seed."""
    records = []
    for labels, group in _group_rows(variants, _PAIRING_COLUMNS):
        for row, baseline, test in compare_all_pairs(group):
            difference = row["value"] - baseline["value"]
            records.append((*labels, *_describe_test([row], [baseline], difference, *test)))
    return pd.DataFrame(records, columns=_PAIRING_COLUMNS + _TEST_COLUMNS)


def compare_defenses_across_seeds(variants: list[StoredVariant]) -> pd.DataFrame:
    """As `compare_defenses`, for the mean over the two or more seeds that both defenses have."""
    columns, records = [name for name in _PAIRING_COLUMNS if name != "seed"], []
    samples = {_get_seed_id(v.metadata["labels"]): v.metadata.get("samples") for v in variants}
    for labels, group in _group_rows(variants, columns):
        defenses = group_by(group, itemgetter("defense")).values()
        sides = [{row["seed"]: row for row in rows} for rows in defenses if len(rows) > 1]
        has_few = len(sides) <= _MAX_DEFENSES_FOR_ALL_PAIRS
        for pair in combinations(sides, 2) if has_few else ((sides[0], s) for s in sides[1:]):
            if len(seeds := sorted(pair[0].keys() & pair[1].keys())) > 1:
                baselines, rows = ([side[seed] for seed in seeds] for side in pair)
                has_same_samples = len({samples[_get_seed_id(row)] for row in rows}) == 1
                compare = compare_across_seeds if has_same_samples else _compare_across_test_sets
                test = _describe_test(rows, baselines, *compare(rows, baselines))
                records.append((*labels, *test, len(seeds)))
    return pd.DataFrame(records, columns=[*columns, *_TEST_COLUMNS, "seeds"])


def _compare_across_test_sets(rows: list[Row], baselines: list[Row]) -> tuple[float, ...]:
    """Each seed has its own samples. The mean of the seeds' bounds is a conservative interval."""
    tests = [compare_paired([row], [other]) for row, other in zip(rows, baselines, strict=True)]
    low, high, _ = np.mean(tests, 0)
    first, second = ({row["seed"]: row["value"] for row in side} for side in (rows, baselines))
    difference, *bounds, p_value = compare_seed_values(first, second, (low, high))
    return difference, *clip_difference_interval(bounds, rows + baselines), p_value


def _group_rows(variants: list[StoredVariant], keys: list[str]) -> Iterator[tuple[Any, list[Row]]]:
    # An outdated row has no `better`, but it can be paired only if its metric has a direction.
    rows = (row for variant in variants for row in variant.rows if row.get("better", True))
    rows = (row for row in rows if can_pair(row) and is_headline_row(row))
    get_labels = itemgetter(*keys)
    for (labels, _), group in group_by(rows, lambda r: (get_labels(r), r.get("attacks"))).items():
        yield labels, group


def _describe_test(rows: list[Row], baselines: list[Row], *test: float) -> tuple[Any, ...]:
    flags = " ".join(sorted(collect_flags(rows + baselines)))
    return rows[0]["defense"], baselines[0]["defense"], *test, rows[0]["n"], flags
