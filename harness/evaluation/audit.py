"""Audits one chunk of a cell: runs the attack's expensive search on a subset of robust samples.

The subset depends only on the chunk's sample ids and outcomes, never on batches. If the budgets
share their search, a sample is audited only at the largest one that it survived.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.evaluation.attack_runner import AttackRunner
from harness.evaluation.reliability_flags import MAX_AUDIT_ROUNDS
from harness.evaluation.search import COUNT_NAMES, Scores
from harness.tasks.metric import Array
from harness.utils.pytree import take_rows
from harness.utils.rng import derive_seed

# Per sample, the last round (from 1) in which this applied to it, or 0.
_COLUMNS = "audited", "audit_broken", "escalated", "escalation_broken"
_AUDITED_FRACTION, _MAX_SIZE = 1 / 64, 16
# With fewer robust samples than one audited sample stands for, its search is shorter in proportion.
# The lower limit is higher for small samples, on which the search is cheap.
_SMALL_SAMPLE_VALUES, _MIN_EFFORT = 2**10, 1 / 32
# What breaks a sample: this rise in its success rate over a stochastic model's passes, or in a task
# without a margin, this relative gain in loss.
_MIN_SUCCESS_GAIN, _MIN_LOSS_GAIN = 0.5, 0.03


@dataclass
class ChunkAudit:
    """Masks and `columns` have the shape (budgets, samples of `chunk`)."""

    runner: AttackRunner
    chunk: range
    columns: dict[str, Array]
    store_rows: Callable[[Array, Array, Scores, Tensor], None]
    """(budget indices, sample indices, scores, inputs): updates `columns`, calls `track_rows`."""

    def __post_init__(self) -> None:
        self.has_margin = self.runner.context.evaluator.task.margin is not None
        self.is_robust = np.zeros(self.columns["reached"].shape, dtype=bool)
        self.eps = np.array(self.runner.budgets)
        self.starts: dict[tuple[int, int], Tensor] = {}

    def track_rows(self, budgets: Array, samples: Array, inputs: Tensor) -> None:
        """Keep the strongest inputs of the rows that are still robust."""
        is_robust = (self.columns["reached"][budgets, samples] <= 0.5) | (not self.has_margin)
        self.is_robust[budgets, samples] = is_robust
        keys = zip(budgets[is_robust], samples[is_robust], strict=True)
        self.starts.update(zip(keys, inputs.cpu()[torch.from_numpy(is_robust)], strict=True))

    def run(self, ids: Array) -> dict[str, Array]:
        """Audit; where that breaks a sample, escalate to all robust ones and audit fresh ones.

        Each round has its own random seeds. Returns the audit's own columns.
        """
        ranks = np.argsort(np.argsort([derive_seed(f"audit/{name}") for name in ids]))
        outcomes = {name: np.zeros(self.is_robust.shape) for name in _COLUMNS}
        is_open, is_shared = np.ones((1, 1), dtype=bool), self.runner.shares_budgets
        for round_index in range(MAX_AUDIT_ROUNDS):
            priorities = ranks + len(ids) * outcomes["audited"]
            eligible = self._find_eligible() & is_open
            subset = self._select_subset(eligible, priorities)
            broken = self._attack_rows(subset, round_index, self._compute_effort(eligible))
            is_open = broken.any(None if is_shared else 1, keepdims=True)
            escalated = self._find_eligible() & is_open & ~subset
            masks = subset, broken, escalated, self._attack_rows(escalated, round_index, 1)
            for name, mask in zip(_COLUMNS, masks, strict=True):
                outcomes[name][mask] = round_index + 1
        if is_shared:  # a smaller budget relies on the audit of a larger one
            is_covered = self.eps[:, None, None] <= self.eps[:, None]
            return {name: (values * is_covered).max(1) for name, values in outcomes.items()}
        return outcomes

    def _find_eligible(self) -> Array:
        survived = self.is_robust * self.eps[:, None]
        return self.is_robust & ((survived == survived.max(0)) | (not self.runner.shares_budgets))

    def _select_subset(self, is_eligible: Array, priorities: Array) -> Array:
        """The eligible rows with the lowest `priorities`, of each budget or of all shared ones."""
        shape = (1, -1) if self.runner.shares_budgets else is_eligible.shape
        subset = np.zeros_like(is_eligible).reshape(shape)
        for group, mask in enumerate(is_eligible.reshape(shape)):
            rows = np.flatnonzero(mask)
            size = min(math.ceil(_AUDITED_FRACTION * len(rows)), _MAX_SIZE)
            subset[group, rows[np.argsort(priorities.reshape(shape)[group, rows])[:size]]] = True
        return subset.reshape(is_eligible.shape)

    def _compute_effort(self, is_eligible: Array) -> float:
        sample_values = self.runner.context.variant.dataset_spec.values_per_sample
        fraction = _AUDITED_FRACTION * is_eligible.any(0).sum()
        return float(min(1, max(fraction, _SMALL_SAMPLE_VALUES / sample_values, _MIN_EFFORT)))

    def _attack_rows(self, mask: Array, round_index: int, effort: float) -> Array:
        """Run the expensive search on the rows of `mask`, and return the mask of broken ones."""
        runner, broken = self.runner, np.zeros_like(mask)
        test, device = runner.context.variant.dataset_spec.test, runner.context.device
        positions = (self.chunk.start + np.flatnonzero(mask.any(0))).tolist()
        for batch in test.read_batches(runner.samples_per_call, device, positions):
            indices = np.array(batch.positions) - self.chunk.start
            for batch_rows, budget_rows in runner.group_rows(torch.from_numpy(mask[:, indices])):
                rows = budget_rows.numpy(), indices[batch_rows.numpy()]
                start = torch.stack([self.starts[key] for key in zip(*rows, strict=True)])
                selected = batch.take(batch_rows)
                result = runner.audit_rows(
                    selected, budget_rows, start.to(device), round_index, effort
                )
                broken[rows] = self._store_result(rows, *result)
            if runner.shares_budgets:  # their smaller budgets have not been searched
                limits = torch.from_numpy((broken[:, indices] * self.eps[:, None]).max(0))
                for samples, budgets, scores, inputs in runner.run_and_score(batch, limits):
                    self.store_rows(budgets.numpy(), indices[samples.numpy()], scores, inputs)
        return broken

    def _store_result(
        self, rows: tuple[Array, Array], scores: Scores, inputs: Tensor, loss_gain: Tensor
    ) -> Array:
        for name in COUNT_NAMES:
            self.columns[name][rows] += scores.pop(name).numpy()
        success_gain = scores["reached"].numpy() - self.columns["reached"][rows]
        improved = np.flatnonzero(~(success_gain < 0))  # NaN without a margin
        columns = take_rows((scores, inputs), torch.from_numpy(improved))
        self.store_rows(rows[0][improved], rows[1][improved], *columns)
        return (success_gain >= _MIN_SUCCESS_GAIN) | (loss_gain.numpy() > _MIN_LOSS_GAIN)
