"""Obtains the perturbed inputs of rows from an attack or a corruption, before their validation."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.attacks.target import PASS_COUNT_COLUMNS, Target
from harness.attacks.traits import get_attack_traits
from harness.data.batching import Batch
from harness.evaluation.context import EvaluationContext
from harness.evaluation.search_precision import SearchPrecision
from harness.evaluation.transfer_cache import TransferCache
from harness.planning.specs import AttackSpec
from harness.threat_models.lp import round_to_8_bits
from harness.threat_models.validation import validate_attack_output
from harness.utils.pytree import take_rows
from harness.utils.rng import use_streams

COUNT_NAMES = (*PASS_COUNT_COLUMNS, "gradients")
_VALUES_PER_THREAD, _MIN_CORRUPTION_ROWS = 2**20, 2  # in one call of a corruption
Scores = dict[str, Any]


class Search:
    """Runs an attack on `source`, which is the evaluated model unless it is a transfer attack.

    `labels` are the target labels of a goal, and `eps` is None for a minimum-norm attack.
    """

    def __init__(
        self, source: EvaluationContext, spec: AttackSpec, transfer_cache: TransferCache
    ) -> None:
        self.source, self.spec, self._transfer_cache = source, spec, transfer_cache
        self.precision = SearchPrecision(source, spec)
        self._stops_early = spec.stops_early and not spec.threat_model.is_universal
        self._function = spec.spec.bind(source.variant.seed, norm=spec.threat_model.norm)

    @property
    def has_random_views(self) -> bool:
        """Whether the task renders a physical object, which the evaluator sees in another pose."""
        threat_model = self.spec.threat_model
        task = self.source.evaluator.task
        return bool(threat_model.renderer and threat_model.norm in task.renderers)

    def run(
        self, rows: Batch, labels: Tensor | None, eps: Tensor | None = None, is_exact: bool = False
    ) -> tuple[Tensor, Scores]:
        """Return the perturbed inputs, and the columns `COUNT_NAMES`."""

        def search_rows(indices: Tensor | slice) -> tuple[Tensor, Tensor]:
            selected = rows.take(indices), take_rows(labels, indices), take_rows(eps, indices)
            return self._search(self._function, *selected, is_exact)

        if self.spec.source and labels is None:  # a target label may depend on the target model
            attack = self.spec.source, self.spec.key, self.spec.threat_model
            sizes = [None] * len(rows.ids) if eps is None else eps.flatten().tolist()
            keys = [(*attack, *row) for row in zip(rows.ids, sizes, strict=True)]
            owner = self.source.variant.base_model
            perturbed, passes = self._transfer_cache.get_or_compute(owner, keys, search_rows)
        else:
            perturbed, passes = search_rows(slice(None))
        return perturbed.to(rows.inputs.device), self._count_passes(passes)

    def run_stage(
        self,
        stage: Callable[..., Tensor],
        rows: Batch,
        labels: Tensor | None,
        eps: Tensor,
        is_exact: bool,
    ) -> tuple[Tensor, Scores]:
        """As `run`, with the attack's screen or audit in its place."""
        function = partial(stage, norm=self.spec.threat_model.norm)
        perturbed, passes = self._search(function, rows, labels, eps, is_exact)
        return perturbed, self._count_passes(passes)

    def _count_passes(self, passes: Tensor) -> Scores:
        counts = dict(zip(PASS_COUNT_COLUMNS, passes.unbind(1), strict=True))
        counts["dead_gradients"] = counts["dead_gradients"] / self.source.eot_samples
        return counts | {"gradients": counts["backward"] / self.source.eot_samples}

    def _search(
        self,
        attack: Callable[..., Tensor],
        rows: Batch,
        labels: Tensor | None,
        eps: Tensor | None,
        is_exact: bool,
    ) -> tuple[Tensor, Tensor]:
        target = self.create_target(rows, labels, eps, is_exact)
        threat_model = self.spec.threat_model
        clean = threat_model.select_views(rows.inputs)
        # The attack gets copies, since it may change its arguments in place.
        perturbed = attack(target, clean.clone(), *([] if eps is None else [eps.clone()]))
        perturbed = validate_attack_output(perturbed, clean)
        return threat_model.merge_views(perturbed, rows.inputs), target.passes

    def create_target(
        self, rows: Batch, labels: Tensor | None, eps: Tensor | None, is_exact: bool
    ) -> Target:
        threat_model, norm = self.spec.threat_model, self.spec.threat_model.norm
        clean = threat_model.select_views(rows.inputs)
        options: dict[str, Any] = {"goal": self.spec.goal, "target_labels": labels}
        options["reuses_gradients"] = not is_exact
        options["get_search_pass"] = lambda needs_exact: self.precision.get_pass(
            is_exact or needs_exact
        )
        if self.spec.source:
            options |= {"stops_early": False, "get_undefended_model": lambda: None}
        elif not self._stops_early or self.has_random_views:
            options["stops_early"] = False
        if threat_model.is_eight_bit and eps is not None:
            # The search sees rounded inputs too, or it would stop where rounding undoes its work.
            options["quantize_inputs"] = lambda x, i: round_to_8_bits(
                x, take_rows(clean, i), take_rows(eps, i), norm
            )
        if threat_model.view_index is not None:
            options["complete_views"] = lambda x, i: threat_model.complete_views(
                x, *take_rows((rows.inputs, rows.truth), i)
            )
        relabel = self.spec.goal and self.spec.goal.relabel
        truth = relabel(rows.truth) if relabel else rows.truth
        target = self.source.create_target(truth, rows.ids, **options)
        is_end_to_end = get_attack_traits(self.spec.spec.code.function).end_to_end
        if (is_end_to_end or relabel) and (forward := target.task.end_to_end_forward):
            target = target.with_task(replace(target.task, forward=forward))
        return target


class CorruptionSearch(Search):
    """A corruption receives no target, so its output cannot depend on the model."""

    def run(
        self, rows: Batch, labels: Tensor | None, eps: Tensor | None = None, is_exact: bool = False
    ) -> tuple[Tensor, Scores]:
        assert eps is not None
        threat_model, seed = self.spec.threat_model, self.source.variant.seed
        clean = threat_model.select_views(rows.inputs)

        def corrupt_rows(indices: slice) -> Tensor:
            batch = replace(rows.take(indices), inputs=clean[indices].clone())
            with use_streams(lambda: [f"{seed}/{name}/corruption" for name in batch.ids]):
                result = self._function(batch, int(eps.flatten()[0]))
            return validate_attack_output(result, clean[indices])

        corrupted = torch.cat(list(map(corrupt_rows, split_corruption_rows(clean))))
        corrupted = threat_model.merge_views(corrupted, rows.inputs)
        return corrupted, self._count_passes(torch.zeros(len(clean), len(PASS_COUNT_COLUMNS)))


def split_corruption_rows(inputs: Tensor) -> list[slice]:
    """A corruption makes many passes over its images, so on a CPU they should fit in the cache."""
    size = math.ceil(_VALUES_PER_THREAD * torch.get_num_threads() / inputs[0].numel())
    size = max(size, _MIN_CORRUPTION_ROWS) if inputs.is_cpu else len(inputs)
    return [slice(start, start + size) for start in range(0, len(inputs), size)]


def create_search(
    source: EvaluationContext, spec: AttackSpec, transfer_cache: TransferCache
) -> Search:
    search_type = CorruptionSearch if spec.threat_model.is_corruption else Search
    return search_type(source, spec, transfer_cache)
