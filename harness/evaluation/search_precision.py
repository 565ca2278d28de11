"""Selects the precision of an attack's search, and finds the rows that need float32 after all."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from harness.acceleration.search_passes import EAGER_PASS, SearchPass
from harness.attacks.traits import get_attack_traits
from harness.evaluation.context import EvaluationContext
from harness.planning.specs import AttackSpec
from harness.utils.pytree import map_batches, take_rows

# The input values of all planned gradients, above which a 16-bit copy repays its construction.
_MIN_MIXED_VALUES, _ACCELERATOR_FACTOR = 2**26, 16
_MIN_MIXED_STEPS = 5  # checking a result takes two passes
_MAX_LOST_GAIN = 0.03  # the fraction of the margin's increase that 16-bit gradients may forfeit


@dataclass(frozen=True)
class SearchPrecision:
    context: EvaluationContext  # of the model that the attack searches on
    spec: AttackSpec

    def get_pass(self, is_exact: bool) -> SearchPass:
        return self._exact_pass if is_exact else self._gradient_pass

    @cached_property
    def _gradient_count(self) -> int:
        row_count = len(self.context.variant.dataset_spec.test) * len(self.spec.budgets)
        return row_count * self.spec.spec.estimate_steps()

    @cached_property
    def _exact_pass(self) -> SearchPass:
        return self._add_plan(self.context.get_search_pass("float32") or EAGER_PASS)

    @cached_property
    def _gradient_pass(self) -> SearchPass:
        if self.spec.spec.settings["precision"] not in ("auto", "mixed"):
            return self._exact_pass
        evaluator = self.context.evaluator
        is_indirect = self.spec.source or self.spec.threat_model.is_universal
        if evaluator.is_random or not evaluator.task.margin or is_indirect:
            return self.context.get_search_pass("tf32") or EAGER_PASS
        return self._add_plan(self.mixed_pass or self._exact_pass)

    @cached_property
    def mixed_pass(self) -> SearchPass | None:
        """The pass in 16 bits or TF32 whose results need `find_near_misses`, if there is one.

        A minimum-norm attack ends at the decision boundary, which only float32 locates.
        """
        spec, precision = self.spec, self.spec.spec.settings["precision"]
        uses_gradients = get_attack_traits(spec.spec.code.function).uses_gradients
        has_margin = (spec.goal or self.context.evaluator.task).margin
        is_direct = not (spec.source or spec.threat_model.is_universal)
        if spec.is_minimal or not (is_direct and uses_gradients and has_margin):
            return None
        has_enough_steps = spec.spec.estimate_steps() >= _MIN_MIXED_STEPS
        if precision != "mixed" and not (precision == "auto" and has_enough_steps):
            return None
        is_due = precision == "mixed" or self._is_long()
        mixed_pass = self.context.get_search_pass(precision) if is_due else None
        return mixed_pass or self.context.get_search_pass("checked-tf32")

    def _is_long(self) -> bool:
        values = self._gradient_count * self.context.variant.dataset_spec.values_per_sample
        factor = 1 if self.context.device.type == "cpu" else _ACCELERATOR_FACTOR
        return values >= factor * _MIN_MIXED_VALUES

    def _add_plan(self, search_pass: SearchPass) -> SearchPass:
        search_pass.set_plan(self._gradient_count)
        return search_pass

    @torch.no_grad()
    def find_near_misses(
        self, clean: Tensor, perturbed: Tensor, logits: Tensor, labels: Tensor
    ) -> Tensor:
        """(N,), on the CPU: where a search in float32 might succeed although the mixed one failed.

        logits: of `perturbed`, in float32.
        labels: the ground truth, or with a goal the target labels.
        """
        mixed_pass, evaluator = self.mixed_pass, self.context.evaluator
        get_margin = (self.spec.goal or evaluator.task).margin
        assert mixed_pass and get_margin
        predict, tolerance = mixed_pass.predict, mixed_pass.margin_tolerance

        def predict_rows(rows: Tensor | slice) -> list[Tensor]:
            assert predict
            return [predict(take_rows(inputs, rows)) for inputs in (clean, perturbed)]

        with mixed_pass.use_precision():
            start, end = map_batches(len(clean), evaluator.batch_size, predict_rows, clean.is_cpu)
        margin, is_accurate = get_margin(logits, labels), (end - logits).abs().amax(1) <= tolerance
        gain = margin - get_margin(start, labels)
        return ~(is_accurate & (margin + tolerance + _MAX_LOST_GAIN * gain.abs() < 0)).cpu()
