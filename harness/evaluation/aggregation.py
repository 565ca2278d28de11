"""Aggregates a variant's records into result rows: values, worst cases, means, slices and flags."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from harness.errors import format_error
from harness.evaluation.certification import get_skip_reason
from harness.evaluation.corruption_means import average_metric, list_error_metrics, list_means
from harness.evaluation.metric_estimation import MetricEstimator
from harness.evaluation.reliability_flags import get_cell_flags, get_clean_flags, get_variant_flags
from harness.planning.specs import CLEAN, Cell, MetricSpec, ModelVariant
from harness.storage.schemas import ALL_SEVERITIES, CERTIFIED, MEAN, WORST_CASE, Row
from harness.tasks.metric import Array, Metric, Records
from harness.threat_models.validation import ThreatSpec
from harness.utils.hashing import compute_digest
from harness.utils.rng import derive_seed

SUMMARY_VERSION = 4
"""Raised when the same records give other rows, so that a rerun recomputes stored summaries."""

_MAX_PAIRED_SLICES = 20  # per tag; the data for a paired test takes 10 kB per row
_CERTIFICATE_LABELS = {"is_certificate": True, "resists_masking": True, "is_adaptive": False}

Labels = Mapping[str, Any]


class Aggregator:
    """The row of a slice has the keys `tag` and `slice`, by which reports separate it."""

    def __init__(self, variant: ModelVariant, get_outcome: Callable[[Cell], Records | str]) -> None:
        """get_outcome: a cell's records, or the cause of its failure."""
        self._variant, self._get_outcome, data = variant, get_outcome, variant.dataset_spec
        self._metric_specs = [spec for spec in variant.metric_specs if not spec.metric.profile]
        self._ranked_specs = [spec for spec in self._metric_specs if spec.metric.better]
        self._certified_specs = [s for s in self._metric_specs if s.metric.on_certificates]
        seed, groups = derive_seed("\n".join(data.test.ids)), data.test.split.groups
        unit_ids = None if groups is None else np.array(data.test.select_values(groups))
        self._estimator = MetricEstimator(seed, unit_ids)
        self._tags = {tag: np.array(values) for tag, values in data.slices.items()}
        errors = [s for s in self._metric_specs if s.metric.better and s.metric.measure]
        errors = [spec for spec in errors if spec.metric.splits_by_sample and not data.task.margin]
        self.get_error = partial(_get_error, errors[0]) if errors else None
        """For a task without a margin, each sample's signed error by the first such metric."""
        self._cell_rows: dict[Cell, list[Row]] = {}

    def get_cell_rows(self, cell: Cell) -> list[Row]:
        """Return the cell's rows, without flags."""
        if cell not in self._cell_rows:
            outcome = self._get_outcome(cell)
            specs = [s for s in self._metric_specs if cell.attack_spec or s.metric.on_clean]
            labels: dict[str, Any] = {**cell.labels, "is_adaptive": _is_adaptive(cell)}
            if cell.is_certifier:
                specs = [] if get_skip_reason(outcome) else self._certified_specs
                labels |= _CERTIFICATE_LABELS
            else:
                labels["resists_masking"] = _resists_masking(cell, outcome)
            if cell.attack_spec and cell.attack_spec.threat_model.is_corruption:
                labels["is_corruption"] = True
            if not specs and isinstance(outcome, str):  # a failure needs a row to appear in
                specs = self._variant.metric_specs[:1]
            self._cell_rows[cell] = [r for s in specs for r in self.create_rows(labels, s, outcome)]
        return self._cell_rows[cell]

    def get_all_rows(self, diagnostics: Records | None) -> list[Row]:
        """Return the rows of every cell and of their combinations, with their flags."""
        variant_flags, worst_rows = get_variant_flags(self._variant, diagnostics), []
        variant_flags |= get_clean_flags(self._variant, self._get_outcome(CLEAN))
        flags: dict[Cell, set[str]] = {}
        for threat_model, cells_by_eps in self._group_cells().items():
            worst_cases = self._compute_worst_cases(threat_model, cells_by_eps)
            if threat_model.is_corruption:  # there is no search whose weakness could be flagged
                worst_rows += _add_flags([r for _, rs in worst_cases for r in rs], variant_flags)
                worst_rows += _add_flags(list(self._compute_means(cells_by_eps)), variant_flags)
                continue
            for cells, group_rows in worst_cases:
                outcomes = {cell: self._get_outcome(cell) for cell in cells}
                cell_flags, worst_flags = get_cell_flags(outcomes, diagnostics, self.get_error)
                flags |= cell_flags
                worst_rows += _add_flags(group_rows, variant_flags | worst_flags)
        rows: list[Row] = []
        certifier_rows: list[Row] = []
        for cell in self._variant.cells:
            cell_rows = _add_flags(self.get_cell_rows(cell), variant_flags | flags.get(cell, set()))
            (certifier_rows if cell.is_certifier else rows).extend(cell_rows)
        certified_rows = _add_flags(list(self._combine_certificates()), variant_flags)
        return rows + worst_rows + certifier_rows + certified_rows

    def create_rows(
        self, labels: Labels, spec: MetricSpec, outcome: Records | Array | str
    ) -> list[Row]:
        """outcome: records, the metric's statistics, or the cause of a failure."""
        labels = {**labels, **_get_metric_labels(spec)}
        if isinstance(outcome, str):
            return [self._create_failed_row(labels, outcome)]
        if isinstance(outcome, np.ndarray):
            return self._estimate_rows(labels, lambda: (spec.metric, outcome))
        return self._estimate_rows(labels, lambda: (spec.metric, _get_statistics(spec, outcome)))

    def _create_row(self, labels: Labels, estimate: Labels) -> Row:
        row: Any = {**self._variant.labels, **labels, "summary_version": SUMMARY_VERSION}
        return row | estimate

    def _create_failed_row(self, labels: Labels, error: str) -> Row:
        return self._create_row(labels, {"status": "failed", "error": error})

    def _estimate_rows(
        self, labels: Labels, get_statistics: Callable[[], tuple[Metric, Array]]
    ) -> list[Row]:
        try:
            estimates = self._estimate_metric(labels["metric"], *get_statistics())
            return [self._create_row(labels, estimate) for estimate in estimates]
        except Exception as error:
            return [self._create_failed_row(labels, f"the metric failed: {format_error(error)}")]

    def _estimate_metric(self, label: str, metric: Metric, statistics: Array) -> Iterator[Labels]:
        estimate = partial(self._estimator.estimate, metric, statistics)
        yield {**estimate(metric.reduce), "better": metric.better}
        for suffix, reduce in metric.also.items():
            if not np.isnan((row := estimate(reduce))["value"]):
                # Another reduction may have another direction, except for a quantile of timings.
                better = metric.better if metric.profile else None
                yield {**row, "better": better, "metric": f"{label}-{suffix}"}
        for tag, tag_values in self._tags.items() if metric.better and not metric.profile else ():
            for value in (names := np.unique(tag_values)):
                row = estimate(metric.reduce, tag_values == value, len(names) <= _MAX_PAIRED_SLICES)
                yield {**row, "better": metric.better, "tag": tag, "slice": str(value)}

    def _group_cells(self) -> dict[ThreatSpec, dict[float, list[Cell]]]:
        groups: dict[ThreatSpec, dict[float, list[Cell]]] = {}
        for cell in self._variant.cells:
            if (spec := cell.attack_spec) and not cell.is_certifier:
                groups.setdefault(spec.threat_model, {}).setdefault(cell.eps, []).append(cell)
        return groups

    def _get_contribution(self, cell: Cell) -> Records | str:
        """Return the cell's records, or the error of a row that combines it with others."""
        if isinstance(outcome := self._get_outcome(cell), str):
            return f"{cell.labels['attack']} failed at eps {cell.eps:g}"
        return outcome

    def _compute_worst_cases(
        self, threat_model: ThreatSpec, cells_by_eps: dict[float, list[Cell]]
    ) -> Iterator[tuple[list[Cell], list[Row]]]:
        """For each eps, yield its cells and the rows of the per-sample worst case over the clean
        input and every attack up to that eps. A severity does not include the lower ones, and a
        universal adversary must choose one cell for all samples."""
        clean, attacks, is_universal = self._get_outcome(CLEAN), "", threat_model.is_universal
        worst = clean_statistics = [(s, _select_worse(s, None, clean)) for s in self._ranked_specs]
        for eps, cells in sorted(cells_by_eps.items()):
            for outcome in map(self._get_contribution, cells):
                worst = [(s, _select_worse(s, old, outcome, is_universal)) for s, old in worst]
            attacks = compute_digest(attacks, [cell.labels for cell in cells])
            labels = dict(attack=WORST_CASE, **threat_model.labels, eps=eps, attacks=attacks)
            labels["is_adaptive"] = any(map(_is_adaptive, cells))
            labels |= {"is_corruption": True} if threat_model.is_corruption else {}
            yield cells, [row for pair in worst for row in self.create_rows(labels, *pair)]
            if threat_model.is_corruption:
                worst, attacks = clean_statistics, ""

    def _compute_means(self, cells_by_eps: dict[float, list[Cell]]) -> Iterator[Row]:
        """Yield the rows of the means over a threat model's corruptions and severities."""
        outcomes = {c: self._get_contribution(c) for cells in cells_by_eps.values() for c in cells}
        used_labels = {spec.label for spec in self._variant.metric_specs}
        for labels, cells in list_means(cells_by_eps):
            for spec in self._ranked_specs:
                terms = [(outcomes[cell], partial(_get_statistics, spec)) for cell in cells]
                yield from self._average_cells(
                    labels | _get_metric_labels(spec), spec.metric, terms
                )
            if (labels["attack"], labels["eps"]) != (MEAN, ALL_SEVERITIES):
                continue
            for label, metric, factors in list_error_metrics(self._variant, cells):
                if label not in used_labels:
                    terms = [(outcomes[c], partial(_scale_errors, f)) for c, f in factors.items()]
                    names = {"metric": label, "unit": metric.unit, "family": "", "parent": ""}
                    yield from self._average_cells(labels | names, metric, terms)

    def _average_cells(
        self,
        labels: Labels,
        metric: Metric,
        terms: Sequence[tuple[Records | str, Callable[[Records], Array]]],
    ) -> list[Row]:
        """terms: each cell's outcome, and the function that returns its statistics."""
        statistics = []
        for outcome, get_statistics in terms:
            if isinstance(outcome, str):
                return [self._create_failed_row(labels, outcome)]
            statistics.append(partial(get_statistics, outcome))
        return self._estimate_rows(
            labels, lambda: average_metric(metric, [f() for f in statistics])
        )

    def _combine_certificates(self) -> Iterator[Row]:
        """For each norm and eps, yield the rows of the samples that any certifier certifies at
        that eps or a larger one."""
        outcomes = {c: self._get_outcome(c) for c in self._variant.cells if c.is_certifier}
        outcomes = {cell: item for cell, item in outcomes.items() if not get_skip_reason(item)}
        for norm, eps in dict.fromkeys((cell.labels["norm"], cell.eps) for cell in outcomes):
            cells = [cell for cell in outcomes if cell.labels["norm"] == norm and cell.eps >= eps]
            combined = _merge_certificates({cell: outcomes[cell] for cell in cells})
            labels = {"attack": CERTIFIED, "norm": norm, "threat": "", "eps": eps}
            for spec in (spec for spec in self._certified_specs if spec.metric.better):
                yield from self.create_rows(labels | _CERTIFICATE_LABELS, spec, combined)


def _merge_certificates(outcomes: dict[Cell, Records | str]) -> Records | str:
    merged: dict[str, Array] = {}
    for cell, records in outcomes.items():
        if isinstance(records, str):
            return f"{cell.labels['attack']} failed at eps {cell.eps:g}"
        certified = np.maximum(merged.get("certified", 0), records["certified"])
        merged = {**records, "certified": certified}
    return merged | dict.fromkeys(("fooled", "reached"), 1 - merged["certified"])


def _is_adaptive(cell: Cell) -> bool:
    return cell.attack_spec is not None and cell.attack_spec.strength == "adaptive"


def _resists_masking(cell: Cell, outcome: Records | str) -> bool:
    """Whether the cell's attack is adaptive, uses no gradients, or succeeded on every sample."""
    if not cell.attack_spec or isinstance(outcome, str):
        return False
    is_gradient_free = not outcome["gradients"].any()
    return bool(_is_adaptive(cell) or is_gradient_free or (outcome["fooled"] == 1).all())


def _add_flags(rows: list[Row], flags: set[str]) -> list[Row]:
    text = " ".join(sorted(flags))
    return [row | {"flags": text} if row["status"] == "ok" else row for row in rows]


def _get_metric_labels(spec: MetricSpec) -> dict[str, str]:
    parent = "" if spec.label == spec.spec.label else spec.spec.label
    return {"metric": spec.label, "unit": spec.metric.unit, "family": spec.family, "parent": parent}


def _scale_errors(factor: float, records: Records) -> Array:
    return factor * records["fooled"].astype(float)


def _get_statistics(spec: MetricSpec, records: Records) -> Array:
    if spec.metric.derive:
        return np.asarray(spec.metric.derive(records), dtype=float)
    return records[spec.key if spec.metric.measure else "statistic"]


def _get_error(spec: MetricSpec, records: Records) -> Array:
    return _to_signed_error(spec, _get_statistics(spec, records))


def _to_signed_error(spec: MetricSpec, statistics: Array) -> Array:
    """Return each row's first column, signed so that higher is worse."""
    first_column = statistics.reshape(len(statistics), -1)[:, 0]
    return first_column if spec.metric.better == "lower" else -first_column


def _select_worse(
    spec: MetricSpec, old: Array | str | None, outcome: Records | str, is_universal: bool = False
) -> Array | str:
    """Return the worse of the statistics `old` and those of `outcome`. A failure is the worst."""
    if isinstance(old, str):
        return old
    if isinstance(outcome, str):
        return outcome
    metric, sign = spec.metric, 1 if spec.metric.better == "lower" else -1
    try:
        new = _get_statistics(spec, outcome)
        if old is None:
            return new
        if is_universal or not metric.splits_by_sample:
            return new if sign * metric.reduce(new) > sign * metric.reduce(old) else old
    except Exception as error:
        return f"the metric failed: {format_error(error)}"
    old_error = _to_signed_error(spec, old)
    is_worse = (_to_signed_error(spec, new) > old_error) | np.isnan(old_error)
    return np.where(is_worse.reshape(-1, *[1] * (new.ndim - 1)), new, old)
