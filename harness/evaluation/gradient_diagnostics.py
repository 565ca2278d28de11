"""Gradient diagnostics: checks of a model's gradient and of its surrogates on a few samples."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.attacks.ascent import ascend
from harness.attacks.target import Target
from harness.data.batching import Batch
from harness.evaluation.context import EvaluationContext
from harness.evaluation.reliability_flags import get_diagnostic_flags
from harness.models.wrappers import declares_randomness
from harness.tasks.metric import Records
from harness.threat_models.lp import per_row
from harness.utils.rng import seed_globals

# A smooth network is linear only over the short steps, and a quantized one only over the long.
_STEP_SIZES = tuple(size / 255 for size in (1 / 16, 1 / 4, 1, 4, 16, 64))
_MAX_RATIO = 8.0  # between the predicted and the observed loss change, in either direction
_BISECTION_STEPS = 8
_MAX_BOUNDARY_MARGIN = 0.5  # as a fraction of the clean margin
_SAMPLES = 16
_DENSE_SAMPLES = 1  # a task without a margin has large frames, so one suffices
_EPS, _STEPS = 4 / 255, 5
_CLEAR_WIN = 1.5


class _Failures(NamedTuple):
    """For one gradient, the fraction of the samples that fail each check."""

    survives_unbounded: float = 0
    mispredicted: float = 0


def run_gradient_diagnostics(context: EvaluationContext, clean: Records) -> Records:
    """One row: whether randomness is undeclared, and the fraction of samples failing each check.

    The `best_` columns are for the best of the surrogates and the model's own gradient.
    """
    evaluator, test = context.evaluator, context.variant.dataset_spec.test
    seed_globals(context.variant.seed)
    correct = np.flatnonzero(~(clean["fooled"] > 0.5))
    positions = correct[: _SAMPLES if evaluator.task.margin else _DENSE_SAMPLES].tolist()
    original, best, surrogate_wins = _Failures(), _Failures(), 0.0
    if positions and context.variant.uses_gradients:
        batches = list(test.read_batches(_SAMPLES, context.device, positions))
        results = zip(*(_Diagnostics(context, batch).run() for batch in batches), strict=True)
        weights = [len(batch.ids) for batch in batches]
        means = [np.average(fractions, 0, weights) for fractions in results]
        original, best, surrogate_wins = _Failures(*means[0]), _Failures(*means[1]), float(means[2])
    values = {
        "undeclared_randomness": evaluator.is_random and not declares_randomness(evaluator.model),
        "stand_in_wins": surrogate_wins,
        **original._asdict(),
        **{f"best_{name}": value for name, value in best._asdict().items()},
    }
    return {name: np.array([float(value)]) for name, value in values.items()}


class _Diagnostics:
    """A gradient is named by `index`: that of a surrogate, or None for the model's own."""

    def __init__(self, context: EvaluationContext, batch: Batch) -> None:
        self.context, self.batch = context, batch
        # A stochastic model's row stops early only if every EOT sample misclassifies it.
        self.target = context.create_target(batch.truth, batch.ids, stops_early=True)
        self.has_margin = "fooled" in self.target.offers

    def run(self) -> tuple[_Failures, _Failures, float]:
        """Return the failures of the task's gradient and of the best one, and the win fraction."""
        mispredicted = self._compute_mispredicted(None)
        if not self.has_margin and not mispredicted:
            return _Failures(), _Failures(), 0
        rows, loss = self._find_survivors(None, on_margin=False)
        original = _Failures(self._compute_unbounded(self.target, rows), mispredicted)
        surrogate_wins = self._compute_wins(rows, loss)
        if not get_diagnostic_flags(*original):
            return original, original, surrogate_wins
        candidates = [original]
        for index in [*range(len(self.target.unmasked())), None]:
            rows = self._find_survivors(index, on_margin=True)[0] if self.has_margin else rows
            unbounded = self._compute_unbounded(self._select(self.target, index).on_margin(), rows)
            fraction = mispredicted if index is None else self._compute_mispredicted(index)
            candidates.append(_Failures(unbounded, fraction))
            if not get_diagnostic_flags(*candidates[-1]):
                break
        best = min(candidates, key=lambda failures: len(get_diagnostic_flags(*failures)))
        return original, best, surrogate_wins

    def _select(self, target: Target, index: int | None) -> Target:
        return target if index is None else target.unmasked()[index]

    def _create_single_sample_target(self, index: int | None) -> Target:
        seed_globals(self.context.variant.seed)
        target = self.context.create_target(self.batch.truth, self.batch.ids, eot_samples=1)
        return self._select(target, index)

    def _find_survivors(self, index: int | None, on_margin: bool) -> tuple[Tensor, Tensor]:
        """The rows that a few steps leave robust, and their loss."""
        clean, evaluated = self.batch.inputs, self.target.on_margin()
        rows = torch.arange(len(clean))
        # One EOT sample per step breaks most rows of a random model, at a tenth of the cost.
        targets = [self._create_single_sample_target(index)] if self.target.draws > 1 else []
        for surrogate in [*targets, self._select(self.target, index)]:
            surrogate = surrogate.on_margin() if on_margin else surrogate
            loss = _run_short_attack(surrogate.take(rows), evaluated.take(rows), clean[rows])
            rows, loss = rows[loss.isfinite().cpu()], loss[loss.isfinite()]
            if not len(rows):
                break
        return rows, loss

    def _compute_unbounded(self, surrogate: Target, rows: Tensor) -> float:
        """Any image can be turned into any other, so a working attack must succeed."""
        if not self.has_margin or not len(rows):
            return 0
        perturbed = _attack_unbounded(surrogate.take(rows), self.batch.inputs[rows])
        margin = self.target.take(rows).on_margin().evaluate(perturbed, gradient=False).loss
        return float((margin < 0).sum()) / len(self.target)

    def _compute_wins(self, rows: Tensor, loss: Tensor) -> float:
        if not len(rows):
            return 0
        wins = _compare_with_surrogates(self.target.take(rows), self.batch.inputs[rows], loss)
        return float(wins.sum()) / len(self.target)

    def _compute_mispredicted(self, index: int | None) -> float:
        clean, target = self.batch.inputs, self.target.on_margin()
        fails = find_mispredicted(lambda: self._create_single_sample_target(index), clean)
        if index is not None and self.has_margin and target.draws == 1 and not fails.all():
            surrogate = self._select(target, index)
            adversarial = _attack_unbounded(surrogate, clean)
            losses = [t.evaluate(adversarial, gradient=False).loss for t in (surrogate, target)]
            if not losses[0].allclose(losses[1], 1e-3, 1e-4):  # it reads earlier logits
                fails |= find_displaced_boundaries(surrogate, target, clean, adversarial)
        return float(fails.float().mean())


def _create_eps(eps: float, inputs: Tensor) -> Tensor:
    return per_row(torch.full((len(inputs),), eps, device=inputs.device), inputs)


def _attack_unbounded(surrogate: Target, clean: Tensor) -> Tensor:
    eps = _create_eps(1, clean)
    return ascend(surrogate, clean, eps, norm="linf", steps=30, step_size=0.05).inputs


def _compare_with_surrogates(target: Target, clean: Tensor, task_loss: Tensor) -> Tensor:
    """Return 1 where a surrogate clearly beats the task's gradient, and -1 for the reverse."""
    target = target.on_margin()
    if not (surrogates := [target] * ("fooled" in target.offers) + target.unmasked()):
        return torch.zeros_like(task_loss)
    best_loss = torch.stack([_run_short_attack(s, target, clean) for s in surrogates]).amax(0)
    start = target.evaluate(clean, gradient=False).loss
    task_gain, best_gain = (task_loss - start).clamp_min(0), (best_loss - start).clamp_min(0)
    return (best_gain > _CLEAR_WIN * task_gain).int() - (task_gain > _CLEAR_WIN * best_gain).int()


def _run_short_attack(surrogate: Target, evaluation_target: Target, clean: Tensor) -> Tensor:
    """Return the loss of `evaluation_target` after PGD on `surrogate`; inf if misclassified."""
    eps = _create_eps(_EPS, clean)
    result = ascend(surrogate, clean, eps, norm="linf", steps=_STEPS, step_size=eps / 3)
    loss = torch.full_like(result.loss, torch.inf)
    if len(rows := (~result.finished).nonzero().squeeze(1)):
        evaluation = evaluation_target.take(rows).evaluate(result.inputs[rows], gradient=False)
        loss[rows] = evaluation.loss.where(~evaluation.fooled, torch.inf)
    return loss


def find_mispredicted(create_target: Callable[[], Target], clean: Tensor) -> Tensor:
    """(N,): whether the gradient mispredicts the loss change of a signed step, at every size.

    create_target: returns a new target whose first pass always draws the same random values.
    """
    # 8-bit pixels would otherwise all cross a rounding threshold at the same step size.
    dither = create_target().noise(clean, "uniform", "dither") - 0.5
    clean = (clean + dither / 255).clamp(0, 1)
    direction = (gradient := create_target().on_margin().evaluate(clean).gradient).sign()
    is_mispredicted = torch.ones(len(clean), dtype=torch.bool, device=clean.device)
    previous_change = clean.new_full((len(clean),), torch.nan)
    for size in _STEP_SIZES:
        high, low = ((clean + step * direction).clamp(0, 1) for step in (size, -size))
        losses = [create_target().on_margin().evaluate(x, gradient=False).loss for x in (high, low)]
        change = losses[0] - losses[1]
        ratio = change / (gradient * (high - low)).flatten(1).sum(1)
        # A single jump, as of a one-hot output, matches any gradient at some step size.
        is_gradual = (previous_change != 0) & (previous_change != change)
        is_mispredicted &= ~(is_gradual & (ratio > 1 / _MAX_RATIO) & (ratio < _MAX_RATIO))
        previous_change = change
        if not is_mispredicted.any():
            break
    return is_mispredicted


def find_displaced_boundaries(
    surrogate: Target, target: Target, clean: Tensor, adversarial: Tensor
) -> Tensor:
    """(N,): whether `surrogate` has a large margin where `target` changes its decision.

    Such a surrogate reads logits that do not determine the model's output, and can predict its
    own loss without being of use. Both targets have the margin as their loss.
    """
    # Pixels switch one at a time, so the path has no large jumps behind an input quantizer.
    order = target.noise(clean, "uniform", "boundary path")

    def interpolate(fraction: Tensor) -> Tensor:
        return adversarial.where(order < per_row(fraction, clean), clean)

    low, high = clean.new_zeros(len(clean)), clean.new_ones(len(clean))
    for _ in range(_BISECTION_STEPS):
        is_fooled = target.fooled(interpolate(middle := (low + high) / 2))
        low, high = low.where(is_fooled, middle), middle.where(is_fooled, high)
    points = clean, interpolate(low), interpolate(high)
    start, before, after = (surrogate.evaluate(x, gradient=False).loss for x in points)
    return after - before > _MAX_BOUNDARY_MARGIN * start.abs()
