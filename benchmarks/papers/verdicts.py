"""Turns a confidence interval into a verdict on a paper's claim."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from harness.reporting.results import load_results
from harness.stats.seed_differences import compare_across_seeds

REPRODUCED, REFUTED, UNDECIDED = "reproduced", "refuted", "not decidable at this scale"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def format(self, spec=".2f", scale=1):
        value, low, high = (format(scale * number, spec) for number in self)
        return f"{value} ({low} to {high})"


def estimate_mean(values):
    """Return the mean with Student's 95% interval."""
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    mean = float(pd.Series(values).mean())
    return Estimate(mean, mean - half_width, mean + half_width)


def load_rows(*directories):
    """Return the stored rows of each seed, by (metric, defense, attack, norm, eps)."""
    rows = {}
    for run in load_results(directories).runs:
        for row in (row for variant in run.variants for row in variant.rows):
            key = tuple(row[name] for name in ("metric", "defense", "attack", "norm", "eps"))
            rows.setdefault(key, []).append(row)
    return rows


def estimate_value(rows):
    """Return the mean over the seeds of the value and of its interval's bounds."""
    return Estimate(*pd.DataFrame(rows)[["value", "ci_low", "ci_high"]].mean())


def estimate_difference(rows, baseline_rows):
    """The interval is paired by sample, and covers the variance of a side with several seeds."""
    return Estimate(*compare_across_seeds(rows, baseline_rows)[:3])


def estimate_ratio(values, baseline_values):
    """Return the geometric mean of the ratios."""
    return Estimate(*np.exp(estimate_mean(np.log(values / baseline_values))))


def decide_range(estimate, low=-float("inf"), high=float("inf")):
    """The verdict on the claim that the true value is between `low` and `high`."""
    if low < estimate.low and estimate.high < high:
        return REPRODUCED
    return REFUTED if estimate.high < low or high < estimate.low else UNDECIDED


def format_table(rows, columns):
    return pd.DataFrame(rows, columns=columns).to_markdown(index=False, disable_numparse=True)


def write_sections(path, sections):
    text = "".join(f"\n## {title}\n\n{table}\n" for title, table in sections.items())
    path.write_text(f"# Tables\n{text}")
