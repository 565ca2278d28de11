"""Attacks rows, and has the evaluator validate and score the result.

A row is one sample at one eps, given as an index into a batch and an index into the budgets.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness.attacks.traits import get_attack_traits
from harness.data.batching import Batch
from harness.evaluation.context import EvaluationContext
from harness.evaluation.evaluator import Column
from harness.evaluation.search import COUNT_NAMES, Scores, Search
from harness.threat_models.lp import per_row
from harness.threat_models.patch import PATCH_NORM, check_patch_pixels
from harness.utils.pytree import take_rows
from harness.utils.rng import use_streams

# Many rows in one attack call keep batches full as successful rows drop out. On a CPU they should
# still fit in cache.
_BATCHES_PER_CALL, _MAX_CPU_CALL_BYTES = 8, 12 * 2**20

ScoredRows = tuple[Tensor, Tensor, Scores, Tensor]
"""Sample indices, budget indices, scores and the scored inputs."""


class RowEvaluator:
    def __init__(self, context: EvaluationContext, search: Search, budgets: list[float]) -> None:
        self.context, self.search, self.spec, self.budgets = context, search, search.spec, budgets
        self.traits = get_attack_traits(search.spec.spec.code.function)
        self._eps_values = torch.tensor(budgets, device=context.device)
        batch_size = search.source.evaluator.batch_size
        row_count = max(1, batch_size // search.source.eot_samples)
        if self.traits.pooled:
            row_count = batch_size * _BATCHES_PER_CALL
            if context.device.type == "cpu":
                cache_limit = _MAX_CPU_CALL_BYTES // context.probe.inputs[0].nbytes
                row_count = max(batch_size, min(cache_limit, max(row_count, 512)))
        self.rows_per_call = row_count

    def group_rows(self, mask: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the sample and budget indices where `mask` (budgets, samples) holds, call by call.

        An eps of zero is left out, since it is the clean cell whatever the attack.
        """
        positive_budgets, sample_count = self._eps_values.cpu().nonzero().squeeze(1), mask.shape[1]
        rows = torch.cartesian_prod(positive_budgets, torch.arange(sample_count))
        for group in rows.split(self.rows_per_call if self.traits.pooled else sample_count):
            if len(selected := group[mask[group[:, 0], group[:, 1]]]):
                yield selected[:, 1], selected[:, 0]

    def select_rows(
        self, batch: Batch, labels: Tensor | None, samples: Tensor, budgets: Tensor
    ) -> tuple[Batch, Tensor | None, Tensor]:
        eps = per_row(take_rows(self._eps_values, budgets), batch.inputs)
        if self.spec.threat_model.norm == PATCH_NORM:  # a dataset's images can differ in size
            check_patch_pixels(eps, batch.inputs.shape[-2:])
        return batch.take(samples), take_rows(labels, samples), eps

    def attack_and_score(
        self, rows: Batch, labels: Tensor | None, eps: Tensor
    ) -> tuple[Scores, Tensor]:
        """After a search in mixed precision, repeat it in float32 where that could matter."""
        perturbed, counts = self.search.run(rows, labels, eps)
        mixed_pass = self.search.precision.mixed_pass
        scores, perturbed = self.validate_and_score(rows, labels, eps, perturbed, bool(mixed_pass))
        logits = scores.pop("logits", None)
        scores |= counts
        if not mixed_pass or not len(failed := (scores["reached"] < 1).nonzero().squeeze(1)):
            return scores, perturbed
        columns = rows.inputs, perturbed, logits, rows.truth if labels is None else labels
        is_near = self.search.precision.find_near_misses(*take_rows(columns, failed))
        if len(due := failed[is_near | (counts["dead_gradients"][failed] > 0)]):
            selected = rows.take(due), take_rows(labels, due), eps[due]
            repeated, new_counts = self.search.run(*selected, is_exact=True)
            new_scores, perturbed[due] = self.validate_and_score(*selected, repeated)
            new_scores |= {name: counts[name][due] + new_counts[name] for name in COUNT_NAMES}
            for name, column in new_scores.items():
                scores[name] = _replace_rows(scores[name], due, column)
        return scores, perturbed

    def validate_and_score(
        self,
        rows: Batch,
        labels: Tensor | None,
        eps: Tensor,
        perturbed: Tensor,
        with_logits: bool = False,
    ) -> tuple[Scores, Tensor]:
        perturbed, sizes = self.spec.threat_model.validate(perturbed, rows.inputs, eps)
        perturbed = self.render_views(rows, perturbed)
        return self.score_inputs(rows, labels, perturbed, with_logits) | {"size": sizes}, perturbed

    def render_views(self, rows: Batch, perturbed: Tensor) -> Tensor:
        seed = self.context.variant.seed
        with use_streams(lambda: [f"{seed}/{name}/views" for name in rows.ids]), torch.no_grad():
            return self.spec.threat_model.render_views(perturbed, rows.inputs, rows.truth)

    def score_inputs(
        self, rows: Batch, labels: Tensor | None, perturbed: Tensor, with_logits: bool = False
    ) -> Scores:
        goal = (self.spec.goal, labels) if self.spec.goal and labels is not None else None
        return self.context.evaluator.score(perturbed, rows, goal=goal, with_logits=with_logits)


def _replace_rows(column: Column, rows: Tensor, values: Any) -> Column:
    if isinstance(column, Tensor):
        return column.index_copy(0, rows.to(column.device), values)
    replacements = dict(zip(rows.tolist(), values, strict=True))
    return [replacements.get(row, item) for row, item in enumerate(column)]
