"""Shares an attack's search between its budgets: a sample that survives one skips smaller ones."""

from collections.abc import Iterator

import torch
from torch import Tensor

from harness.data.batching import Batch
from harness.evaluation.row_evaluation import RowEvaluator, ScoredRows
from harness.evaluation.search import COUNT_NAMES, Scores
from harness.threat_models.lp import project
from harness.utils.pytree import take_rows


def can_share_budgets(runner: RowEvaluator) -> bool:
    """A skipped search cannot change a success indicator, but it can lower any other score."""
    spec, evaluator = runner.spec, runner.context.evaluator
    metrics = [item.metric for item in evaluator.metric_specs]
    return bool(
        runner.traits.screen
        and runner.traits.pooled
        and sum(map(bool, runner.budgets)) > 1
        and spec.stops_early
        and evaluator.task.has_logits
        and evaluator.task.margin
        and not (spec.goal or spec.source or spec.is_minimal or evaluator.is_random)
        and not any(metric.measure and metric.better for metric in metrics)
    )


def descend_budgets(
    runner: RowEvaluator, batch: Batch, limits: Tensor | None
) -> Iterator[ScoredRows]:
    """Screen every row. Then attack each sample from its largest remaining budget down, until
    it survives one. Its smaller ones get the projection of that result, and its pass counts.

    An attack can overshoot in a large ball, as against a detector. So a smaller budget is still
    attacked if its screen or its projection comes nearer to success than that result.
    """
    values = torch.tensor(runner.budgets, dtype=torch.double)[:, None]
    is_pending = (values > 0).repeat(1, len(batch.ids))
    if limits is not None:
        is_pending &= values < limits
    margins = torch.full(is_pending.shape, -torch.inf)
    for samples, budgets in runner.group_rows(is_pending.clone()):
        rows, _, eps = runner.select_rows(batch, None, samples, budgets)
        scores, perturbed = _screen_rows(runner, rows, eps)
        margins[budgets, samples], is_broken = scores.pop("margin"), scores["reached"] == 1
        is_pending[budgets, samples] = ~is_broken
        if is_broken.any():
            yield take_rows((samples, budgets, scores, perturbed), is_broken.nonzero()[:, 0])
    while len(samples := is_pending.any(0).nonzero().squeeze(1)):
        budgets = (values * is_pending[:, samples]).argmax(0)
        rows, _, eps = runner.select_rows(batch, None, samples, budgets)
        scores, perturbed = runner.attack_and_score(rows, None, eps)
        is_pending[budgets, samples] = False
        yield samples, budgets, scores, perturbed
        is_due = is_pending[:, samples] & (scores["reached"] < 1)
        if not is_due.any():
            continue
        best_margins = _score_margin(runner, rows, eps, perturbed)[0]["margin"]
        for sources, budgets in runner.group_rows(is_due):
            rows, _, eps = runner.select_rows(batch, None, samples[sources], budgets)
            projected = project(perturbed[sources], rows.inputs, eps, runner.spec.threat_model.norm)
            result, projected = _score_margin(runner, rows, eps, projected)
            keys = budgets, samples[sources]
            is_nearer = result.pop("margin").maximum(margins[keys]) > best_margins[sources]
            is_pending[keys] = is_nearer & (result["reached"] < 1)
            result |= {name: scores[name][sources] for name in COUNT_NAMES}
            yield samples[sources], budgets, result, projected


def _screen_rows(runner: RowEvaluator, rows: Batch, eps: Tensor) -> tuple[Scores, Tensor]:
    assert runner.traits.screen
    perturbed, counts = runner.search.run_stage(runner.traits.screen, rows, None, eps, False)
    scores, perturbed = _score_margin(runner, rows, eps, perturbed)
    return scores | counts, perturbed


def _score_margin(
    runner: RowEvaluator, rows: Batch, eps: Tensor, perturbed: Tensor
) -> tuple[Scores, Tensor]:
    scores, perturbed = runner.validate_and_score(rows, None, eps, perturbed, with_logits=True)
    get_margin = runner.context.evaluator.task.margin
    assert get_margin
    margin = get_margin(scores.pop("logits"), rows.truth).float().cpu()
    return scores | {"margin": margin}, perturbed
