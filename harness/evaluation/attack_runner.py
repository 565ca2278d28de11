"""Runs an attack on a batch at all its budgets, and its audit on given rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from harness.attacks.target import Target
from harness.data.batching import Batch
from harness.evaluation.context import EvaluationContext
from harness.evaluation.row_evaluation import RowEvaluator, ScoredRows
from harness.evaluation.search import Scores, Search
from harness.evaluation.shared_budgets import can_share_budgets, descend_budgets
from harness.threat_models.lp import per_row
from harness.threat_models.validation import compute_perturbation_norm, validate_attack_output
from harness.utils.pytree import take_rows


class AttackRunner(RowEvaluator):
    def __init__(self, context: EvaluationContext, search: Search, budgets: list[float]) -> None:
        super().__init__(context, search, budgets)
        spec = search.spec
        is_auditable = not (spec.is_minimal or spec.source or search.has_random_views)
        self.audit = self.traits.audit if is_auditable else None
        self.shares_budgets = can_share_budgets(self)
        self.samples_per_call = self.rows_per_call
        if self.traits.pooled and not (spec.is_minimal or self.shares_budgets):
            self.samples_per_call = max(1, self.rows_per_call // len(budgets))

    def run_and_score(self, batch: Batch, limits: Tensor | None = None) -> Iterator[ScoredRows]:
        """Yield groups of rows. With `shares_budgets`, a later result supersedes a row's earlier.

        limits: with `shares_budgets`, only each sample's budgets below its limit are attacked.
        """
        goal, evaluator = self.spec.goal, self.context.evaluator
        labels, is_met = evaluator.compute_goal_targets(goal, batch) if goal else (None, None)
        if self.shares_budgets:
            groups = descend_budgets(self, batch, limits)
        else:
            groups = self._attack_all_budgets(batch, labels)
        for samples, budgets, scores, perturbed in groups:
            if is_met is not None:
                reached = scores["reached"].masked_fill(is_met[samples], torch.nan)
                scores = scores | {"reached": reached}
            yield samples, budgets, scores, perturbed

    def _attack_all_budgets(self, batch: Batch, labels: Tensor | None) -> Iterator[ScoredRows]:
        threat_model = self.spec.threat_model
        if self.spec.is_minimal:
            minimal, shared_scores = self.search.run(batch, labels)
            rendered = self.render_views(batch, minimal)
            is_success = self.score_inputs(batch, labels, rendered)["reached"] > 0.5
            norms = compute_perturbation_norm(minimal, batch.inputs, threat_model.norm).cpu()
            shared_scores["minimal_size"] = torch.where(is_success, norms, torch.inf)
        for samples, budgets in self.group_rows(torch.ones(len(self.budgets), len(batch.ids)) > 0):
            rows, row_labels, eps = self.select_rows(batch, labels, samples, budgets)
            if self.spec.is_minimal:
                perturbed = threat_model.project_minimal(minimal[samples], rows.inputs, eps)
                scores, perturbed = self.validate_and_score(rows, row_labels, eps, perturbed)
                yield samples, budgets, take_rows(shared_scores, samples) | scores, perturbed
            else:
                yield samples, budgets, *self.attack_and_score(rows, row_labels, eps)

    def audit_rows(
        self, rows: Batch, budgets: Tensor, start: Tensor, round_index: int, effort: float
    ) -> tuple[Scores, Tensor, Tensor]:
        """Run the attack's `audit` from `start`. Return the scores, the inputs, and each row's
        relative gain in loss, which is zero for a task with a margin."""
        threat_model, goal = self.spec.threat_model, self.spec.goal
        labels = self.context.evaluator.compute_goal_targets(goal, rows)[0] if goal else None
        eps = per_row(self._eps_values[budgets], rows.inputs)
        start, gain = threat_model.select_views(start), torch.zeros(len(budgets))

        def run_audit(target: Target, inputs: Tensor, eps: Tensor, norm: str) -> Tensor:
            assert self.audit
            options = {"norm": norm, "round_index": round_index, "effort": effort}
            result = self.audit(target, inputs, eps, start.clone(), **options)
            result = validate_attack_output(result, inputs)
            if "fooled" not in target.offers:
                before, after = (target.evaluate(x, gradient=False).loss for x in (start, result))
                gain.copy_((after - before) / before.abs())
            return result

        perturbed, counts = self.search.run_stage(run_audit, rows, labels, eps, is_exact=True)
        scores, perturbed = self.validate_and_score(rows, labels, eps, perturbed)
        return scores | counts, perturbed, gain
