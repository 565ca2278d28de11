"""Check runs against their requirements, and distinguish a missed one from a failed cell."""

import math
import os
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import starmap
from operator import itemgetter
from pathlib import Path
from typing import Any, TypedDict

from harness.config.documents import get_quantile_level
from harness.reporting.eligibility import get_requirement_blocking_reason
from harness.reporting.row_checks import Requirement, check_baseline, check_bounds
from harness.reporting.runs import Run, StoredVariant
from harness.reporting.sample_checks import check_statistic, compute_quantile
from harness.storage.labels import CELL_LABELS, format_variant_name, get_cell_id, matches_label
from harness.storage.sample_values import decode_sample_values
from harness.storage.schemas import (
    ALL_SEVERITIES,
    MEAN,
    MEAN_ERROR,
    NORMALIZED_ERROR,
    WORST_CASE,
    Row,
    is_combined_row,
    is_mean_row,
)
from harness.storage.store import Store
from harness.utils.formatting import format_eps

_ROW_LABELS = (*CELL_LABELS, "metric")
_ESTIMATE_KEYS = "value", "ci_low", "ci_high", "flags"
_INTERNAL_KEYS = "baseline_rows", "is_baseline_separate", "has_default_attack"
_SLICE_LABELS = "tag", "slice"
_get_threat_id = itemgetter("metric", "norm", "threat", "eps")


class Verdict(TypedDict):
    """The requirement check result, as written to verdict.json."""

    status: str
    requirements: list[dict[str, Any]]
    failed_cells: list[dict[str, object]]
    unfinished_cells: int


def compute_verdict(runs: list[Run]) -> Verdict:
    pairs = ((item, run) for run in runs for item in run.manifest.get("requirements", []))
    results = [_check_requirement(*pair) for pair in pairs]
    failed_cells = {
        get_cell_id(row): {name: row.get(name) for name in (*CELL_LABELS, "error")}
        for run in runs
        for variant in run.variants
        for row in _select_failed_rows(variant.rows)
    }
    unfinished_count = sum(run.unfinished_count for run in runs)
    statuses = {result["status"] for result in results} | ({"failed"} if failed_cells else set())
    statuses |= {"unfinished"} if results and unfinished_count else set()
    return {
        "status": next((s for s in ("failed", "missed", "unfinished") if s in statuses), "passed"),
        "requirements": results,
        "failed_cells": list(failed_cells.values()),
        "unfinished_cells": unfinished_count,
    }


def _select_failed_rows(rows: list[Row]) -> list[Row]:
    """A combined row fails whenever one of its cells does, so it is listed only if none did."""
    failed = [row for row in rows if row["status"] != "ok"]
    return [r for r in failed if not is_combined_row(r)] or failed


def format_verdict_lines(run: Run) -> list[str]:
    lines = []
    for result in compute_verdict([run])["requirements"]:
        text = format_requirement(result["requirement"])
        suffix = " so far" if result["status"] == "met" and run.unfinished_count else ""
        lines.append(": ".join(filter(None, [result["status"] + suffix, text, result["reason"]])))
    return lines


def format_requirement(requirement: Requirement) -> str:
    def format_item(key: str, value: Any) -> str:
        if isinstance(value, Mapping):
            return " ".join([key, *(f"{tag}={name}" for tag, name in value.items())])
        return f"{key} {format_eps(value) if key == 'eps' else value}"

    return ", ".join(starmap(format_item, requirement.items()))


def format_row_name(labels: Mapping[str, Any]) -> str:
    suffix = " / {tag}={slice}".format_map(labels) if "tag" in labels else ""
    return format_variant_name(labels) + suffix


def find_matching_rows(requirement: Requirement, run: Run) -> list[Row]:
    """Return the selected rows, with the keys of `Row` that only requirements use."""
    return [row for variant in run.variants for row in _select_rows(requirement, variant)]


def _select_rows(requirement: Requirement, variant: StoredVariant) -> Iterator[Row]:
    metadata, variant_rows, is_partial = variant.metadata, variant.rows, variant.is_partial

    def annotate_row(row: Row) -> Row:
        metric: Mapping[str, Any] = metadata.get("metrics", {}).get(row["metric"], {})
        threat = row["norm"], row["threat"]
        attacks = variant.get_attacks(threat, row["eps"], row.get("is_corruption", False))
        covers_all = row["attack"] == WORST_CASE or is_mean_row(row)
        keys = [key for key, label in attacks.items() if covers_all or row["attack"] == label]
        reason = get_requirement_blocking_reason(row, variant_rows)
        reason = "the run has not finished; run its grid again" if is_partial else reason
        how = repr([metadata.get("samples"), metric.get("key"), sorted(keys)])
        row = row | {"how": how, "blocking_reason": reason, "is_partial": is_partial}
        row.setdefault("better", metric.get("better"))
        return row

    rows = variant_rows
    if "slice" in requirement:  # a failed cell has no slices
        rows = [row for row in variant.slice_rows if _is_in_slice(row, requirement["slice"])]
        rows += [row for row in variant_rows if row["status"] != "ok"]
    worst_cases = {_get_scope(row): row for row in rows if row["attack"] == WORST_CASE}
    for row in map(annotate_row, (row for row in rows if _is_row_selected(row, requirement))):
        if (worst := worst_cases.get(_get_scope(row))) and _is_single_attack(row):
            row["worst_case"] = annotate_row(worst)
        yield row


def _is_single_attack(row: Row) -> bool:
    """Whether the row's adversary could have chosen another attack."""
    return not (
        row["attack"] == WORST_CASE or row.get("is_certificate") or row.get("is_corruption")
    )


def _is_row_selected(row: Row, requirement: Requirement) -> bool:
    """For corruptions, the default `attack` is the mean. If only `norm` or the metric selects them,
    it is the mean over all severities. A universal adversary is weaker, so it must be named."""
    is_universal, is_requested = "universal" in row["threat"], requirement.get("universal", False)
    if is_universal != is_requested and (is_requested or row["attack"] == WORST_CASE):
        return False
    if row.get("is_corruption") and requirement.get("has_default_attack"):
        if "eps" in requirement:
            requirement = {**requirement, "attack": MEAN}
        elif "norm" in requirement or row["metric"] in (MEAN_ERROR, NORMALIZED_ERROR):
            requirement = {**requirement, "attack": MEAN, "eps": ALL_SEVERITIES}
    return _is_selected(row, requirement)


def _is_in_slice(row: Row, requested: str | Mapping[str, str]) -> bool:
    """`requested` is a tag, which selects all of its slices, or {tag: value}."""
    if isinstance(requested, str):
        return row["tag"] == requested
    return requested.get(row["tag"], "").lower() == row["slice"].lower() and row["tag"] in requested


def _get_scope(row: Row) -> tuple[Any, ...]:
    return *_get_threat_id(row), *map(row.get, _SLICE_LABELS)


def _get_row_id(row: Row) -> tuple[Any, ...]:
    return *get_cell_id(row), *_get_scope(row)


def _get_labels(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in (*CELL_LABELS, *_SLICE_LABELS) if name in row}


def _explain_no_match(requirement: Requirement, run: Run) -> str:
    if "slice" not in requirement:
        return "it matches no row"
    names = [*dict.fromkeys(f"{r['tag']}={r['slice']}" for v in run.variants for r in v.slice_rows)]
    if not names:
        return "it matches no row, since the run has no slices; set 'slice_by' on the dataset"
    return f"it matches no row; the slices are {', '.join(names[:20])}{', ...' * (len(names) > 20)}"


def is_same_store(first_directory: Path, second_directory: Path) -> bool:
    """Whether two output directories, which need not exist, have the same store."""
    first, second = (Store(path).root.resolve() for path in (first_directory, second_directory))
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def _is_selected(labels: Mapping[str, Any], requirement: Requirement) -> bool:
    """Whether `labels` and `requirement` agree on every label that both have."""
    matches: dict[str, Any] = {"eps": partial(math.isclose, rel_tol=1e-6)}
    names = requirement.keys() & labels.keys() & set(_ROW_LABELS)
    return all(matches.get(name, matches_label)(labels[name], requirement[name]) for name in names)


def _check_requirement(stored: Requirement, run: Run) -> dict[str, Any]:
    requirement = {name: value for name, value in stored.items() if name not in _INTERNAL_KEYS}
    matches = [(row, v) for v in run.variants for row in _select_rows(stored, v)]
    rows = [row for row, _ in matches]
    if rows and all(map(is_mean_row, rows)):
        requirement["attack"] = MEAN
    baselines = {_get_row_id(row): row for row in stored.get("baseline_rows", [])}
    results = [
        _check_row(requirement, row, baselines.get(_get_row_id(row)), variant)
        for row, variant in matches
    ]
    row_ids = set(map(_get_row_id, rows))
    results += [_describe_missing_row(r, run) for key, r in baselines.items() if key not in row_ids]
    reasons = [
        _check_baseline_directory(stored, run),
        _check_incompatible_pairs(requirement, run),
        _check_unattacked_variants(requirement, rows, run),
        "" if results else _explain_no_match(requirement, run),
    ]
    problems = [("missed", reason) for reason in reasons if reason] + [
        (status, f"{format_row_name(result)}: {result['reason']}")
        for status in ("missed", "failed", "unfinished")  # in order of priority
        for result in results
        if result["status"] == status
    ]
    status, reason = problems[0] if problems else ("met", "")
    return {"requirement": requirement, "status": status, "reason": reason, "rows": results}


def _check_baseline_directory(stored: Requirement, run: Run) -> str:
    """An earlier release accepted a run as its own baseline, and stored only the raw path.

    That path is relative to the grid file, whose directory is assumed to be the working directory
    or an ancestor of the output directory.
    """
    if "baseline" not in stored or stored.get("is_baseline_separate") or not run.variants:
        return ""
    output_directory = run.variants[0].store.directory
    roots = [Path.cwd(), *output_directory.absolute().parents]
    paths = [root / os.path.expandvars(Path(stored["baseline"]).expanduser()) for root in roots]
    paths = [path for path in paths if Store(path).root.is_dir()]
    if paths and not any(is_same_store(path, output_directory) for path in paths):
        return ""
    return (
        f"baseline={stored['baseline']} is this run's own output directory, or cannot be found; "
        "run the grid again with a separate baseline"
    )


def _check_incompatible_pairs(requirement: Requirement, run: Run) -> str:
    """A pair is exempt if other models ran on its dataset, and none has the required metric."""
    for pair in run.manifest.get("incompatible", []):
        metrics = run.rows["metric"][run.rows["dataset"] == pair["dataset"]].unique()
        has_metric = any(matches_label(metric, requirement["metric"]) for metric in metrics)
        if _is_selected(pair, requirement) and (has_metric or not len(metrics)):
            return (
                f"{pair['dataset']} / {pair['model']} was not evaluated: {pair['reason']}; narrow "
                "the requirement with 'dataset' or 'model', or the grid's entry with 'only'"
            )
    return ""


def _check_unattacked_variants(requirement: Requirement, rows: list[Row], run: Run) -> str:
    """A model must not pass because the required attack ran only on the dataset's other models."""
    get_components = itemgetter("dataset", "model", "defense")
    covered, datasets = set(map(get_components, rows)), {row["dataset"] for row in rows}
    for variant in run.variants:
        labels = variant.metadata["labels"]
        is_missing = labels["dataset"] in datasets and get_components(labels) not in covered
        is_finished = not (variant.unfinished_count or _select_failed_rows(variant.rows))
        if is_missing and is_finished and _is_selected(labels, requirement):
            return (
                f"{format_variant_name(labels)} has no such row; evaluate it, or narrow the "
                "requirement with 'model' or 'defense'"
            )
    return ""


def _describe_missing_row(baseline: Row, run: Run) -> dict[str, Any]:
    reason = (
        f"this run is missing the baseline's row for seed {baseline['seed']}; evaluate it, "
        "narrow the requirement with 'dataset', 'model' or 'defense', or replace the baseline"
    )
    result = _get_labels(baseline) | dict.fromkeys(_ESTIMATE_KEYS)
    return result | {"status": "unfinished" if run.unfinished_count else "missed", "reason": reason}


def _check_row(
    requirement: Requirement, row: Row, baseline: Row | None, variant: StoredVariant
) -> dict[str, Any]:
    result = _get_labels(row) | {name: row.get(name) for name in _ESTIMATE_KEYS}
    if row["status"] != "ok":
        return result | {"status": "failed", "reason": row["error"]}
    if "statistic" in requirement:
        result |= check_statistic(requirement, row, variant.read_sample_ids())
        reason = result.pop("reason")
    elif "baseline" in requirement:
        reason = check_baseline(requirement, row, baseline)
    else:
        reason = check_bounds(requirement, row)
    reason = row["blocking_reason"] or reason or _check_worst_case(requirement, row, baseline)
    status = "unfinished" if row["is_partial"] else "missed" if reason else "met"
    return result | {"status": status, "reason": reason}


def _check_worst_case(requirement: Requirement, row: Row, baseline: Row | None) -> str:
    """Return why the other attacks within the budget disprove what one attack's row meets."""
    if not (worst := row.get("worst_case")) or worst["status"] != "ok":
        return ""
    if baseline:
        reason = check_baseline(requirement, worst, baseline.get("worst_case"))
        is_disproved = reason.startswith("worse than the baseline")
    else:
        value = worst["value"]
        if "statistic" in requirement and (samples := decode_sample_values(worst)):
            value = compute_quantile(samples.values, get_quantile_level(requirement["statistic"]))
        if row["better"] == "higher":
            is_disproved = value < requirement.get("min", -math.inf)
        else:
            is_disproved = value > requirement.get("max", math.inf)
        reason = f"{value:.4g}"
    prefix = f"it holds against {row['attack']}, but the worst case within this budget is"
    return f"{prefix} {reason}" if is_disproved else ""
