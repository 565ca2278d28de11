"""Pivot a run's rows into tables, with a row for each model, defense and attack."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import pandas as pd

from harness.reporting.eligibility import get_blocking_reason
from harness.reporting.flag_descriptions import format_flag_suffix
from harness.reporting.grouping import group_by
from harness.reporting.runs import Run, StoredVariant
from harness.reporting.samples import WORST_SAMPLE_COUNT, find_worst_samples
from harness.reporting.table import Table, TableCell
from harness.reporting.table_values import TableValue, is_fraction, summarize_seeds
from harness.stats.intervals import FEW_SAMPLES
from harness.storage.labels import format_budget, format_eps_label, format_threat
from harness.storage.schemas import ALL_SEVERITIES, is_certified_row, is_headline_row

_CLEAN_EPS = -math.inf  # the key of the clean column, distinct from an attack at eps=0
_Row = Any  # a stored row or a comparison, with the keys that `_annotate_rows` adds


def create_run_tables(run: Run) -> Iterator[Table]:
    """A table in which everything failed is omitted, since the report lists the failures."""
    titles = {v.metadata["labels"]["dataset"]: _get_title(v) for v in run.variants}
    all_rows = [row for variant in run.variants for row in _annotate_rows(variant)]
    tags = group_by(all_rows, lambda row: row.get("tag"))
    rows = tags.pop(None, [])
    yield from _create_result_tables(rows, ["model", "defense"])
    for tag, tag_rows in tags.items():  # slices.csv has every attack
        combined = [r for r in tag_rows if is_headline_row(r) or is_certified_row(r)]
        for table in _create_result_tables(combined, ["model", "defense", "slice"]):
            yield replace(table, title=f"{table.title}, by {tag}")
    # Differences within single seeds are shown only if no difference across seeds exists.
    comparisons = run.seed_comparisons if len(run.seed_comparisons) else run.comparisons
    yield from _create_comparison_tables(comparisons.replace({"dataset": titles}), rows)
    yield from _create_training_tables(run.training.replace({"dataset": titles}))


def _get_title(variant: StoredVariant) -> str:
    return add_note(variant.metadata["labels"]["dataset"], variant.metadata["remark"])


def _annotate_rows(variant: StoredVariant) -> Iterator[_Row]:
    flagged_rows = [row for row in variant.rows if row.get("flags")]
    shared = {"dataset": _get_title(variant), "variant": variant}
    for row in variant.summary.get("rows", []):
        is_reliable = not (variant.is_partial or get_blocking_reason(row, flagged_rows))
        yield {**row, **shared, "budget": _format_budget(row), "is_reliable": is_reliable}


def _format_budget(row: _Row) -> str:
    return format_budget(row["norm"], row["threat"], row["eps"])


def _has_results(rows: list[_Row]) -> bool:
    return any(row["status"] == "ok" for row in rows)


def _create_result_tables(all_rows: list[_Row], index: list[str]) -> Iterator[Table]:
    """`index` has the labels that identify a table row, in addition to the attack."""
    for dataset, dataset_rows in group_by(all_rows, itemgetter("dataset")).items():
        parents = group_by(dataset_rows, lambda row: row.get("parent") or row.get("family", ""))
        metrics, clean_only = group_by(parents.pop("", []), itemgetter("metric")), []
        names = {metric: add_note(metric, rows[0]["unit"]) for metric, rows in metrics.items()}
        for metric, rows in metrics.items():
            threats = group_by(rows, lambda row: format_threat(row["norm"], row["threat"]))
            clean = threats.pop("clean", [])
            threats = {threat: rows for threat, rows in threats.items() if _has_results(rows)}
            clean_only += [] if threats else clean
            for threat, attacked in threats.items():
                title = f"{dataset}: {names[metric]}, {threat}{_format_size(attacked)}"
                yield _tabulate_budgets(title, attacked, clean, index)
        if _has_results(clean_only):
            columns = {row["metric"]: names[row["metric"]] for row in clean_only}
            yield _pivot_rows(f"{dataset}: clean", clean_only, index, "metric", columns)
        for parent, rows in parents.items():  # a column for each part, such as easy and hard
            if _has_results(rows):
                title = f"{dataset}: {add_note(parent, rows[0]['unit'])}"
                title += " by part" * (parent in metrics) + _format_size(rows)
                columns = {row["metric"]: row["metric"].removeprefix(f"{parent}-") for row in rows}
                yield _pivot_rows(title, rows, [*index, "attack", "budget"], "metric", columns)


def _tabulate_budgets(
    title: str, attacked: list[_Row], clean: list[_Row], index: list[str]
) -> Table:
    """Return a table with a column per eps. Each attack's table row repeats the clean value."""
    rows: list[_Row] = []
    for group in group_by(clean + attacked, itemgetter(*index)).values():
        attacks = group_by(group, itemgetter("attack"))
        clean_rows = attacks.pop("none", [])
        for attack, attack_rows in (attacks or {"none": []}).items():
            rows += [row | {"attack": attack, "eps": _CLEAN_EPS} for row in clean_rows]
            rows += attack_rows
    budgets = sorted({row["eps"] for row in rows}, key=lambda eps: (eps == ALL_SEVERITIES, eps))
    columns = {eps: "clean" if eps == _CLEAN_EPS else format_eps_label(eps) for eps in budgets}
    return _pivot_rows(title, rows, [*index, "attack"], "eps", columns)


def _create_comparison_tables(comparisons: pd.DataFrame, results: list[_Row]) -> Iterator[Table]:
    """Compare with the first defense only; the CSV files have every pair."""
    rows = [row | {"budget": _format_budget(row)} for row in comparisons.to_dict("records")]
    get_labels = itemgetter("dataset", "model", "metric")
    results_by_labels = group_by((row for row in results if row["status"] == "ok"), get_labels)
    for labels, group in group_by(rows, get_labels).items():
        baseline, metric_rows = group[0]["against"], results_by_labels[labels]
        rows = [row for row in group if row["against"] == baseline]
        title = "{0}: {2} of {1}".format(*labels)
        title += f", paired difference from the defense {baseline}"
        index = ["defense", "seeds" if "seeds" in comparisons else "seed"]
        traits = metric_rows[0]["unit"], all(map(is_fraction, metric_rows))
        columns = {row["budget"]: row["budget"] for row in rows}
        table = _pivot_rows(title, rows, index, "budget", columns, partial(_to_difference, *traits))
        note = "The intervals cover both the test samples and the variance across seeds."
        yield replace(table, note=note) if "seeds" in comparisons else table


def _to_difference(unit: str, is_fraction: bool, comparisons: list[_Row]) -> TableValue:
    row = comparisons[-1]
    estimate, flags = (row["difference"], row["ci_low"], row["ci_high"]), format_flag_suffix([row])
    return TableValue(*estimate, unit, is_fraction, is_difference=True, flag_suffix=flags)


def _create_training_tables(training: pd.DataFrame) -> Iterator[Table]:
    """Average over seeds; training.csv has each epoch."""
    index = ["model", "defense", "stage"]
    for dataset, dataset_rows in training.groupby("dataset", sort=False):
        body = []
        for labels, rows in dataset_rows.groupby(index, sort=False):
            seeds = rows.groupby("seed")
            epochs, loss = rows["epoch"].max(), seeds["loss"].last().mean()
            progress = ["", ""] if pd.isna(epochs) else [str(epochs), f"{loss:.3f}"]
            hardware = ", ".join(filter(None, rows[["hardware", "precision"]].iloc[0]))
            body.append([*labels, *progress, f"{seeds['seconds'].sum().mean():.1f}", hardware])
        header = [*index, "epochs", "last loss", "seconds", "on"]
        yield Table(f"{dataset}: training cost", header, body, len(index))


def create_worst_sample_tables(run: Run) -> Iterator[Table]:
    """List the worst samples by each dataset's headline metric, clean and in each threat model."""
    for dataset, variants in group_by(run.variants, _get_title).items():
        metrics, body = variants[0].metadata.get("metrics", {}), []
        headline = variants[0].metadata.get("headline", "")
        metric = headline if headline in metrics else next(iter(metrics), "")
        rows = (row for variant in variants for row in _annotate_rows(variant) if "tag" not in row)
        rows = (r for r in rows if r["metric"] == metric and is_headline_row(r))

        def get_key(row: _Row) -> tuple[str, ...]:
            return row["model"], row["defense"], row["budget"], row["variant"].metadata["samples"]

        for (*labels, _), group in group_by(rows, get_key).items():
            worst = find_worst_samples(group, metrics[metric]["better"])
            if worst and (ids := group[0]["variant"].read_sample_ids()):
                values = (
                    TableValue(v, math.nan, math.nan, group[0]["unit"]) for v in worst.values()
                )
                cells = [f"{ids[n]}: {value}" for n, value in zip(worst, values, strict=True)]
                body.append([*labels, *cells, *[""] * (WORST_SAMPLE_COUNT - len(cells))])
        if body:
            header = ["model", "defense", "budget", *map(str, range(1, WORST_SAMPLE_COUNT + 1))]
            title = f"{dataset}: worst samples by {add_note(metric, metrics[metric]['unit'])}"
            yield Table(title, header, body, 3)


def _summarize_rows(seed_rows: list[_Row]) -> TableCell:
    return summarize_seeds(seed_rows, all(row["is_reliable"] for row in seed_rows))


def _pivot_rows(
    title: str,
    rows: list[_Row],
    index: list[str],
    column_label: str,
    columns: dict[Any, str],
    summarize: Callable[[list[_Row]], TableCell] = _summarize_rows,
) -> Table:
    """`columns` maps each value of `column_label` to its heading."""
    body = []
    for labels, group in group_by(rows, itemgetter(*index)).items():
        cells = {k: summarize(v) for k, v in group_by(group, itemgetter(column_label)).items()}
        body.append([*map(str, labels), *(cells.get(column, "") for column in columns)])
    return Table(title, [*index, *columns.values()], body, len(index))


def add_note(name: str, note: str) -> str:
    """Append a metric's unit or a dataset's note in parentheses, if there is one."""
    return f"{name} ({note})" if note else name


def format_sample_count(*counts: int) -> str:
    text = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return f" (n = {text}{', indicative' if min(counts) < FEW_SAMPLES else ''})"


def _format_size(rows: list[_Row]) -> str:
    counts = [int(row["n"]) for row in rows if row["status"] == "ok"]
    return format_sample_count(*counts) if counts else ""
