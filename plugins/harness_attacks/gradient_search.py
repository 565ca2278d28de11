"""The gradient-based stages of `auto` that every task shares, and its search over classes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness import Climb, Iterate, Target, ascend, project, steepest, step_inputs
from harness_attacks.target_classes import (
    create_class_objective,
    estimate_gains,
    measure_margins,
    rank_wrong_classes,
)

_FIRST_STEP_SIZE = {"linf": 2, "l2": 4}  # multiples of eps
_MOMENTUM = 0.5
# In other norms the best step size varies widely between models, so it decays geometrically.
_GEOMETRIC_FIRST_SIZE, _GEOMETRIC_DECAY, _GEOMETRIC_MOMENTUM = 4, 0.01, 0.7
_MARGIN_STEPS = 10
CLASS_COUNT = 9
_OFFSET = 0.01  # of eps
# Cosine similarities above which a surrogate's gradient counts as one that was already tried.
_DUPLICATE_COSINE, _DUPLICATE_RATIO_IF_RANDOM = 0.98, 0.8


class Round(NamedTuple):
    """One ascent toward each of the nearest target classes, if it has come close enough."""

    max_remainder: float
    """The fraction of the clean logit difference that may remain; independent of logit scale."""
    steps: int
    class_count: int
    is_restart: bool = True
    step_scale: float = 1


_ROUNDS = (
    Round(0.25, 10, 2, is_restart=False),
    Round(0.08, 25, 2),
    Round(0.04, 50, 1),
    Round(0.015, 100, 1),
    Round(0.005, 100, 1),
    Round(0.005, 100, 1),
)
# In other norms than linf and l2 the loss has many local maxima, so one ascent predicts little,
# and the best step size is 16 times shorter on some networks than on others.
_MULTIMODAL_ROUNDS = (
    Round(0.4, 10, 2, is_restart=False),
    *[Round(0.4, 15, 2)] * 2,
    *[Round(0.2, 15, 1)] * 6,
    *[Round(0.08, 15, 1)] * 8,
    Round(0.03, 100, 1),
    *[Round(0.4, 15, 1, step_scale=1 / 8)] * 4,
)
# The ball of l1 is convex, and there the first three rounds predict which rows need the others.
_L1_FIRST_ROUNDS = (
    Round(0.4, 10, 2, is_restart=False, step_scale=1 / 4),
    Round(0.2, 15, 2, step_scale=1 / 4),
    Round(0.15, 15, 1, step_scale=1 / 16),
)
_L1_ROUNDS = (
    Round(0.3, 15, 3),
    Round(0.2, 15, 2, step_scale=1 / 8),
    *[Round(0.15, 15, 2, step_scale=scale) for scale in (1, 1 / 4, 1 / 16)],
    *[Round(0.1, 15, 1, step_scale=scale) for scale in (1, 1 / 4, 1, 1 / 16) * 3],
    Round(0.03, 100, 1, step_scale=1 / 2),
)
# In those norms a restart begins in a larger ball that shrinks to eps, as in l1-APGD.
_SHRINKING_STEPS, _FIRST_RADIUS, _SHRINKING_PHASE = 18, 6, 0.3
_SCREENING_STEPS, _MIN_SCREENED_CLASSES = 2, 2
# A further class is screened if its linear estimate of the remainder, corrected by the errors of
# the earlier estimates, is within this and the range of those errors of the best result.
_SCREENING_TOLERANCE = 0.1
# Where longer ascents gain much over the first round, the loss is far from linear, and a short one
# predicts little. Each such fraction of the clean margin adds `max_remainder` once more.
_NONLINEARITY_UNIT, _MAX_REMAINDER_FACTOR = 0.04, 3


@dataclass(frozen=True)
class Problem:
    """Rows to attack: the target model or a surrogate, the clean inputs and the threat model."""

    target: Target
    clean: Tensor
    eps: Tensor
    norm: str

    def take(self, rows: Tensor | slice) -> "Problem":
        return Problem(self.target.take(rows), self.clean[rows], self.eps[rows], self.norm)

    def replace_target(self, target: Target) -> "Problem":
        return replace(self, target=target)

    def evaluate(self, inputs: Tensor) -> Iterate:
        result = self.target.evaluate(inputs, gradient=False)
        return Iterate(inputs.clone(), result.loss, result.fooled, result.finished)

    def sample_start(self, purpose: str) -> Tensor:
        return self.target.random_start(self.clean, self.eps, self.norm, purpose)

    def offset_clean(self) -> Tensor:
        """A point very near the clean input, where an exact prediction has a gradient too."""
        return self.clean.lerp(self.sample_start("offset"), _OFFSET)


class GradientSource(NamedTuple):
    """The target model or a surrogate, and the rows for which its gradient is usable."""

    target: Target
    is_usable: Tensor

    def take(self, rows: Tensor) -> "GradientSource":
        return GradientSource(self.target.take(rows), self.is_usable[rows])


def get_indices(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def find_gradient_sources(problem: Problem) -> list[GradientSource]:
    """The target model first, and then each surrogate with the rows where its gradient is new."""
    target, inputs = problem.target, problem.offset_clean()
    directions = [compute_direction(target, inputs)]
    sources = [GradientSource(target, directions[0].any(1))]
    threshold: Tensor | float = _DUPLICATE_COSINE
    if target.draws > 1:  # a stochastic model's gradient differs even from itself
        cosine = (directions[0] * compute_direction(target, inputs)).sum(1)
        threshold = _DUPLICATE_RATIO_IF_RANDOM * cosine
    for surrogate in target.unmasked():
        direction = compute_direction(surrogate, inputs)
        cosine = torch.stack([(direction * prior).sum(1) for prior in directions]).amax(0)
        directions.append(direction)
        is_new = (cosine < threshold) | (cosine == 0)
        sources.append(GradientSource(surrogate, is_new & direction.any(1)))
    return sources


def compute_direction(target: Target, inputs: Tensor) -> Tensor:
    """The gradient as one unit vector per row, or zeros."""
    gradient = target.evaluate(inputs).gradient
    return steepest(gradient.reshape(len(inputs), 1, 1, -1), "l2").flatten(1)


def search_sources(
    problem: Problem,
    sources: Sequence[GradientSource],
    best: Iterate,
    is_active: Tensor,
    search: Callable[[Problem, Tensor], Iterate],
) -> None:
    """Run `search(subproblem, start)` on each source, and update `best` by the target's loss."""
    for source, is_usable in sources:
        if len(rows := get_indices(is_active & is_usable & ~best.finished)):
            result = search(problem.replace_target(source).take(rows), best.inputs[rows])
            if source is not problem.target:
                result = problem.take(rows).evaluate(result.inputs)
            best.keep_stronger(rows, result)


def search_classes(problem: Problem) -> Iterate:
    """Ascend the margin, and then the logit difference of each of the likeliest wrong classes."""
    best = ascend_cosine(problem, _MARGIN_STEPS)
    if len(rows := get_indices(~best.finished)):
        subproblem, result = problem.take(rows), best.take(rows)
        search = ClassSearch(subproblem, result, CLASS_COUNT)
        search.screen_classes()
        rounds: Sequence[Round] = _ROUNDS
        if problem.norm == "l1":
            search.run_rounds(_L1_FIRST_ROUNDS, "first ")
            search.include_best_margins()
            rounds = _L1_ROUNDS
        elif problem.norm not in _FIRST_STEP_SIZE:
            rounds = _MULTIMODAL_ROUNDS
        best.keep_stronger(rows, search.run_rounds(rounds))
    return best


class ClassSearch:
    """Ascents toward the likeliest wrong classes, which update `best` in place."""

    def __init__(self, problem: Problem, best: Iterate, class_count: int) -> None:
        self.problem, self.best = problem, best
        self.classes, self.losses = get_target_classes(problem, class_count)
        self.scales = -self.losses.clamp_max(-1e-30)

    @property
    def remainders(self) -> Tensor:
        return (-self.losses / self.scales).nan_to_num(0)

    def screen_classes(self) -> None:
        """Take a few steps toward the classes that are nearest to first order, as MALT ranks them
        (Melamed et al. 2024), and toward more of them where that estimate proves unreliable."""
        problem, estimates = self.problem, torch.zeros_like(self.losses)
        if self.classes is not None:
            estimate = partial(estimate_gains, norm=problem.norm)
            [gains] = problem.target.map(estimate, problem.clean, problem.eps, self.classes)
            estimates = (1 - gains / self.scales).nan_to_num(1)
        estimates, order = estimates.sort(dim=1, stable=True)
        is_due = ~self.best.finished
        min_error, max_error = (torch.full_like(self.best.loss, x) for x in (math.inf, -math.inf))
        for rank, columns in enumerate(order.unbind(1)):
            if rank >= _MIN_SCREENED_CLASSES:
                limits = self.remainders.amin(1) + _SCREENING_TOLERANCE + (max_error - min_error)
                is_due = is_due & ~(estimates[:, rank] + min_error > limits)
            if not len(rows := get_indices(is_due & ~self.best.finished)):
                break
            self._ascend_class(rows, columns[rows], _SCREENING_STEPS, None)
            error = self.remainders[rows, columns[rows]] - estimates[rows, rank]
            min_error[rows] = min_error[rows].minimum(error)
            max_error[rows] = max_error[rows].maximum(error)

    def include_best_margins(self) -> None:
        """Count each class's margin at `best`: ascending the margin may have found a nearer class
        than the screening did."""
        if self.classes is not None:
            [margins] = self.problem.target.map(measure_margins, self.best.inputs, self.classes)
            self.losses = self.losses.fmax(margins)

    def run_rounds(self, rounds: Sequence[Round], purpose: str = "") -> Iterate:
        """`purpose` seeds the restarts."""
        best, first_loss = self.best, self.losses.amax(1)
        for index, (max_remainder, steps, class_count, is_restart, scale) in enumerate(rounds, 1):
            nonlinearity = ((best.loss - first_loss) / self.scales[:, 0]).nan_to_num(0)
            factors = (1 + nonlinearity / _NONLINEARITY_UNIT).clamp(1, _MAX_REMAINDER_FACTOR)
            # Each row takes its nearest class first, so that rows of any class share a batch.
            remainders, order = self.remainders.sort(dim=1, stable=True)
            for rank in range(min(class_count, order.shape[1])):
                # In a transfer attack no row stops early, so misclassified rows still continue.
                is_done = best.fooled if is_restart else best.finished
                is_due = ~is_done & (remainders[:, rank] <= max_remainder * factors)
                if len(rows := get_indices(is_due)):
                    seed = f"{purpose}{index}/{rank}" if is_restart else None
                    self._ascend_class(rows, order[rows, rank], steps, seed, scale)
        return best

    def _ascend_class(
        self, rows: Tensor, columns: Tensor, steps: int, seed: str | None, scale: float = 1
    ) -> None:
        """Start from the clean input, or at random if there is a `seed`."""
        problem = self.problem.take(rows)
        if self.classes is not None:
            objective = create_class_objective(problem.target, self.classes[rows, columns])
            problem = problem.replace_target(objective)
        if seed is None or problem.norm in _FIRST_STEP_SIZE:
            start = None if seed is None else problem.sample_start(seed)
            result = ascend_cosine(problem, steps, start, scale=scale)
        else:
            start = _ascend_shrinking(problem, seed, scale)
            result = ascend_cosine(
                problem, steps, start, scale=scale, interval=(_SHRINKING_PHASE, 1)
            )
        self.best.keep_stronger(rows, result)
        self.losses[rows, columns] = self.losses[rows, columns].maximum(result.loss)


def _ascend_shrinking(problem: Problem, seed: str, scale: float) -> Tensor:
    """Return a start within eps. No row stops early, since success beyond eps does not count."""
    clean, eps, norm = problem.clean, problem.eps, problem.norm
    inputs = replace(problem, eps=_FIRST_RADIUS * eps).sample_start(seed)
    velocity = torch.zeros_like(clean)
    for step in range(1, _SHRINKING_STEPS + 1):
        fraction, gradient = step / _SHRINKING_STEPS, problem.target.evaluate(inputs).gradient
        velocity.mul_(_GEOMETRIC_MOMENTUM).add_(steepest(gradient, "l2"))
        size = eps * scale * compute_step_size(_SHRINKING_PHASE * fraction, norm)
        radius = eps * _FIRST_RADIUS ** (1 - fraction)
        inputs = project(step_inputs(inputs, velocity, size, eps, norm), clean, radius, norm)
    return inputs


def get_target_classes(problem: Problem, class_count: int) -> tuple[Tensor | None, Tensor]:
    """The likeliest wrong classes and their clean logit differences, each (N, class_count).

    Where there is no choice of class: None, and the clean margin as (N, 1).
    """
    if "logits" not in problem.target.offers or problem.target.goal is not None:
        return None, problem.evaluate(problem.clean).loss[:, None]
    return rank_wrong_classes(problem.target, problem.clean, class_count)


def compute_step_size(phase: float, norm: str) -> float:
    """The multiple of eps after the fraction `phase` of an ascent."""
    if norm not in _FIRST_STEP_SIZE:
        return _GEOMETRIC_FIRST_SIZE * _GEOMETRIC_DECAY**phase
    return _FIRST_STEP_SIZE[norm] * (1 + math.cos(math.pi * phase)) / 2


def ascend_cosine(
    problem: Problem,
    steps: int,
    start: Tensor | None = None,
    *,
    scale: float = 1,
    interval: tuple[float, float] = (0, 1),
) -> Iterate:
    """Steepest ascent whose step size follows `interval` of a cosine decay, times `scale`.

    Momentum stabilizes the signs of L-infinity steps. In L2 it was measured to lower the loss.
    """
    target, clean, eps, norm = problem.target, problem.clean, problem.eps, problem.norm

    def update_inputs(state: Climb) -> Tensor:
        phase = interval[0] + (interval[1] - interval[0]) * state.step / steps
        size = state.eps * (scale * compute_step_size(phase, norm))
        if norm == "l2":
            return state.stepped(size)
        velocity = steepest(state.gradient, "l2")
        if state.step:
            velocity.add_(
                state.memory["velocity"], alpha=_MOMENTUM if norm == "linf" else _GEOMETRIC_MOMENTUM
            )
        state.memory["velocity"] = velocity
        return state.stepped(size, velocity)

    return ascend(target, clean, eps, norm=norm, steps=steps, start=start, move=update_inputs)
