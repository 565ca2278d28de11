"""Scores inputs with the unmodified float32 model. Attacks never score themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.data.batching import Batch
from harness.data.dataset import Dataset
from harness.errors import Violation
from harness.planning.specs import MetricSpec
from harness.tasks.metric import Metric, Outcome
from harness.tasks.task import Goal, Task
from harness.utils.precision import use_float32
from harness.utils.pytree import find_finite_rows, map_batches, take_rows
from harness.utils.rng import use_streams

MONTE_CARLO_SAMPLES = 20  # that a stochastic model's scores are averaged over
Column = Tensor | list[Tensor]
"""One row per sample. The rows of a list differ in length."""


@dataclass(frozen=True)
class Evaluator:
    task: Task
    model: nn.Module
    metric_specs: Sequence[MetricSpec]
    batch_size: int
    seed: int
    is_random: bool = False

    def predict(self, inputs: Tensor, truth: Any, ids: Sequence[str], repetition: int = 0) -> Any:
        """`ids` and `repetition` seed a stochastic model."""
        streams = use_streams(lambda: [f"{self.seed}/{name}/verdict/{repetition}" for name in ids])
        with torch.no_grad(), use_float32(), streams:
            return self.task.prediction(self.model, inputs.clone(), truth)

    def compute_goal_targets(self, goal: Goal, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each sample's target label, and whether the clean prediction already meets it."""

        def compute_rows(rows: Tensor | slice) -> list[Tensor]:
            chunk = batch.take(rows)
            output = self.predict(chunk.inputs, chunk.truth, chunk.ids)
            targets = goal.aim(output, chunk.truth)
            margins = goal.margin(output, targets) if goal.margin else -torch.ones(len(targets))
            return [targets, margins >= 0]

        is_on_cpu = batch.inputs.is_cpu
        targets, is_met = map_batches(len(batch.ids), self.batch_size, compute_rows, is_on_cpu)
        return targets, is_met.cpu()

    def score(
        self,
        inputs: Tensor,
        clean: Batch,
        dataset: Dataset | None = None,
        goal: tuple[Goal, Tensor] | None = None,
        with_logits: bool = False,
    ) -> dict[str, Any]:
        """Return the columns `finite`, `fooled`, `reached`, and the metrics' statistics by key.

        dataset: if given, the task first checks the outputs against it.
        goal: a targeted objective, with each row's target label.
        with_logits: also return a classifier's `logits`.
        """
        metric_keys = [spec.key for spec in self.metric_specs if spec.metric.measure]
        names = ["finite", "fooled", "reached", *metric_keys]
        names += ["tied"] if self.is_random and self.task.margin else []
        names += ["logits"] * with_logits

        def score_rows(rows: Tensor | slice) -> list[Column]:
            perturbed, chunk, repetitions = take_rows(inputs, rows), clean.take(rows), []
            for repetition in range(MONTE_CARLO_SAMPLES if self.is_random else 1):
                output = self.predict(perturbed, chunk.truth, chunk.ids, repetition)
                if dataset and self.task.check:
                    self.task.check(output, chunk.truth, dataset)
                scores = self._score_outcome(Outcome(output, chunk.truth, perturbed, chunk.inputs))
                scores["reached"], scores["logits"] = scores["fooled"], output
                if goal and goal[0].margin:
                    margin = goal[0].margin(output, take_rows(goal[1], rows))
                    scores["reached"] = _to_column(~(margin < 0))
                repetitions.append(scores)
            return [_merge_repetitions([scores[name] for scores in repetitions]) for name in names]

        columns = map_batches(len(inputs), self.batch_size, score_rows, inputs.is_cpu)
        return dict(zip(names, columns, strict=True))

    @torch.no_grad()
    def _score_outcome(self, outcome: Outcome) -> dict[str, Column]:
        is_finite = find_finite_rows(outcome.output, outcome.inputs)
        is_wrong = torch.full((len(is_finite),), torch.nan)
        scores: dict[str, Column] = {"finite": _to_column(is_finite)}
        if self.task.margin:
            margin = self.task.margin(outcome.output, outcome.truth)
            is_wrong, scores["tied"] = (margin >= 0) | ~is_finite, _to_column(margin == 0)
        scores["fooled"] = _to_column(is_wrong)
        for label, key, metric, *_ in self.metric_specs:
            if metric.measure:
                statistics = metric.measure(outcome)
                scores[key] = _validate_statistics(label, metric, statistics, is_finite)
        return scores


def _to_column(values: Any) -> Tensor:
    return torch.as_tensor(values).to("cpu", copy=True).double()


def _validate_statistics(label: str, metric: Metric, statistics: Any, is_finite: Tensor) -> Column:
    """A row whose output is not finite gets the metric's worst value."""
    if metric.is_ragged:
        if len(statistics) != len(is_finite):
            raise Violation(f"the metric '{label}' gave {len(statistics)} rows, not one per sample")
        return [_to_column(row).flatten() for row in statistics]
    values = _to_column(statistics)
    if values.dim() not in (1, 2) or len(values) != len(is_finite):
        raise Violation(f"the metric '{label}' gave {tuple(values.shape)}, not a row per sample")
    first_column = values if values.dim() == 1 else values[:, 0]
    first_column[~is_finite.cpu()] = metric.worst_statistic
    return values


def _merge_repetitions(columns: list[Any]) -> Column:
    if len(columns) == 1:
        return columns[0]
    if isinstance(columns[0], Tensor):
        return torch.stack(columns).mean(0)
    return [torch.cat(rows) for rows in zip(*columns, strict=True)]
