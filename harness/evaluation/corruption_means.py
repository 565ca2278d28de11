"""Defines the means over the cells of a corruption threat model, as metrics of their own.

Each has one row of statistics per sample, so that its interval resamples whole samples: the
corrupted copies of one image are not independent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.attacks.traits import corruption, get_attack_traits
from harness.evaluation.metric_estimation import find_counted_rows
from harness.planning.specs import AttackSpec, Cell, ModelVariant
from harness.stats.intervals import Reduce, mean
from harness.storage.schemas import ALL_SEVERITIES, MEAN, MEAN_ERROR, NORMALIZED_ERROR
from harness.tasks.metric import Array, Metric
from harness.threat_models.threat_model import Corruptions, NormName
from harness.utils.hashing import compute_digest


def list_means(
    cells_by_eps: dict[float, list[Cell]],
) -> Iterator[tuple[dict[str, Any], list[Cell]]]:
    """Yield the labels and cells of each mean: over severities, over corruptions, and over both."""
    cells = [cell for eps, group in sorted(cells_by_eps.items()) if eps for cell in group]
    for label in dict.fromkeys(cell.labels["attack"] for cell in cells):
        group = [cell for cell in cells if cell.labels["attack"] == label]
        yield _create_labels(label, ALL_SEVERITIES, group), group
    for eps, group in [*sorted(cells_by_eps.items()), (ALL_SEVERITIES, cells)]:
        if group:
            caveats = dict.fromkeys(_get_traits(cell).caveat for cell in group)
            caveat = "; ".join(filter(None, caveats))
            yield _create_labels(MEAN, eps, group) | {"caveat": caveat}, group


def _create_labels(attack: str, eps: float, cells: list[Cell]) -> dict[str, Any]:
    labels = {**cells[0].labels, "attack": attack, "eps": eps}
    labels["attacks"] = compute_digest([cell.labels for cell in cells])
    return labels | {"is_corruption": True, "resists_masking": True, "is_adaptive": False}


def average_metric(metric: Metric, statistics: Sequence[Array]) -> tuple[Metric, Array]:
    """Return a metric and its statistics, whose value is the mean of `metric` over the cells."""
    metric, stacked = replace(metric, also={}, caveat=None), np.stack(statistics, 1)
    if metric.reduce is mean and stacked.ndim == 2:
        is_undefined = np.isnan(stacked)
        if (is_undefined == is_undefined[:, :1]).all():
            return metric, stacked.mean(1, dtype=float)
    return replace(metric, reduce=partial(_reduce_cells, metric.reduce), is_rate=False), stacked


def _reduce_cells(reduce: Reduce, stacked: Array) -> float:
    """`stacked` is (samples, cells, ...). An infinite value outweighs an undefined one."""
    cells = (cell[find_counted_rows(cell)] for cell in stacked.swapaxes(0, 1))
    values = np.array([reduce(cell) if len(cell) else np.nan for cell in cells], float)
    is_infinite = np.isinf(values)
    return float(np.mean(values[is_infinite] if is_infinite.any() else values))


def list_error_metrics(
    variant: ModelVariant, cells: list[Cell]
) -> Iterator[tuple[str, Metric, dict[Cell, float]]]:
    """For a classifier, yield each error metric's label, and the cells that it averages, each with
    the factor of its error rate."""
    if variant.dataset_spec.task.has_logits:
        metric = Metric(derive=lambda records: records["fooled"], better="lower")
        yield MEAN_ERROR, replace(metric, is_rate=True), dict.fromkeys(cells, 1.0)
        if factors := _find_reference_factors(variant, cells):
            yield NORMALIZED_ERROR, replace(metric, unit="%"), factors


def _find_reference_factors(variant: ModelVariant, cells: list[Cell]) -> dict[Cell, float]:
    """Return none unless each corruption of one reference ran exactly once at every severity."""
    factors: dict[Cell, float] = {}
    actual, expected = [], set()
    for cell in cells:
        spec, get_errors = _get_attack_spec(cell), _get_traits(cell).reference_errors
        options = spec.spec.resolve_options(variant.seed)
        errors = get_errors(variant.dataset_spec.dataset, **options) if get_errors else None
        if errors and (name := options.get("name", "")) in errors:
            norm = spec.threat_model.norm
            assert isinstance(norm, NormName) and isinstance(norm.threat_model, Corruptions)
            severities = range(1, norm.threat_model.severity_count + 1)
            expected |= {(other, severity) for other in errors for severity in severities}
            actual.append((name, cell.eps))
            factors[cell] = 100 / errors[name]
    return factors if sorted(actual) == sorted(expected) else {}


def _get_attack_spec(cell: Cell) -> AttackSpec:
    assert cell.attack_spec
    return cell.attack_spec


def _get_traits(cell: Cell) -> corruption:
    traits = get_attack_traits(_get_attack_spec(cell).spec.code.function)
    assert isinstance(traits, corruption)
    return traits
