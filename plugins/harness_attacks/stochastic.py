"""`auto` on a stochastic classifier, whose score is the success rate over Monte Carlo samples.

Each gradient step takes one sample, and momentum averages them (EOT over time). The loss of a
single sample is too noisy to rank iterates, so only the last iterate of an ascent is evaluated.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness import Iterate, project, steepest, step_inputs
from harness_attacks.distant_search import (
    AUDIT_RESTARTS,
    RESTARTS,
    DistantRestart,
    search_distant,
)
from harness_attacks.gradient_search import (
    CLASS_COUNT,
    GradientSource,
    Problem,
    compute_step_size,
    get_indices,
    get_target_classes,
)
from harness_attacks.target_classes import create_class_objective

_EVALUATION_SAMPLES = 20
_NOISE_MULTIPLE = 3  # a margin this many standard deviations from zero has a certain sign
_MAX_MARGIN = 1e15  # replaces the infinite margin of a non-finite output
_MARGIN_STEPS, _SCREENING_STEPS, _REFINEMENT_STEPS = 20, 6, 50
_MOMENTUM_WINDOW = 0.15  # of an ascent's steps
_FULL_SIZE_STEPS = 8  # a longer ascent takes shorter steps, which cover the same distance
_REFINEMENT_SCALE = 0.25
_MIN_TAIL_STEPS = 3
_MIN_SOURCE_GAIN = 0.6  # standard deviations: two standard errors of a difference of means


class _Round(NamedTuple):
    """One ascent toward each of the `class_count` nearest classes that is close enough."""

    max_remainder: float
    """The fraction of the clean logit difference that may remain, after allowing for noise."""
    steps: int
    class_count: int


_ROUNDS = (_Round(0.2, 20, 3), _Round(math.inf, 30, 1), _Round(0.03, 100, 1))
_AUDIT_ROUNDS = (_Round(math.inf, 100, 2),)


class Estimate(NamedTuple):
    """Statistics over Monte Carlo samples of the margin, each of shape (N,)."""

    mean: Tensor
    deviation: Tensor
    success_rate: Tensor

    @property
    def upper_bound(self) -> Tensor:
        return self.mean + _NOISE_MULTIPLE * self.deviation

    def to_iterate(self, inputs: Tensor) -> Iterate:
        """Its loss is the success rate plus the mean in units of noise, compressed to [-1, 1]."""
        significance = (self.mean / (self.deviation + self.mean.abs())).nan_to_num(0)
        is_finished = (self.success_rate == 1) & (self.mean >= _NOISE_MULTIPLE * self.deviation)
        loss = self.success_rate + significance
        return Iterate(inputs.clone(), loss, is_finished, is_finished.clone())


def estimate_margin(problem: Problem, inputs: Tensor) -> Estimate:
    target = problem.target.with_draws(1)
    results = [target.evaluate(inputs, gradient=False) for _ in range(_EVALUATION_SAMPLES)]
    return _summarize_losses([result.loss for result in results])


def update_best(problem: Problem, best: Iterate, rows: Tensor, inputs: Tensor) -> Estimate:
    """Evaluate `inputs`, one for each of `rows`, and keep in `best` those that are stronger."""
    estimate = estimate_margin(problem.take(rows), inputs)
    best.keep_stronger(rows, estimate.to_iterate(inputs))
    return estimate


def search_stochastic(problem: Problem) -> tuple[Iterate, list[GradientSource]]:
    """The strongest iterates, and the gradient sources with the rows that each was used for."""
    clean, is_finished = (
        problem.clean,
        problem.clean.new_zeros(len(problem.clean), dtype=torch.bool),
    )
    best = Iterate(
        clean.clone(), clean.new_full((len(clean),), -torch.inf), is_finished, is_finished.clone()
    )
    sources = _select_sources(problem, best)
    if len(rows := get_indices(~best.finished)):
        update_best(problem, best, rows, clean[rows])
    _search_classes(problem, sources, best, _ROUNDS)
    _search_distant(problem, sources, best, RESTARTS)
    for target, is_usable in sources:
        # Unfinished rows that succeed in some samples, or nearly so, gain from any small increase.
        is_uncertain = best.loss > -_NOISE_MULTIPLE / (1 + _NOISE_MULTIPLE)
        if len(rows := get_indices(is_usable & is_uncertain & ~best.finished)):
            subproblem = problem.replace_target(target).take(rows)
            inputs, _ = _ascend_momentum(
                subproblem, _REFINEMENT_STEPS, best.inputs[rows], _REFINEMENT_SCALE
            )
            update_best(problem, best, rows, inputs)
    return best, sources


def audit_stochastic(
    problem: Problem, sources: Sequence[GradientSource], start: Tensor, purpose: str
) -> Iterate:
    """The stronger of `start` and long random restarts with each source."""
    best = estimate_margin(problem, start).to_iterate(start)
    _search_classes(problem, sources, best, _AUDIT_ROUNDS, purpose)
    _search_distant(problem, sources, best, AUDIT_RESTARTS, purpose)
    return best


def _select_sources(problem: Problem, best: Iterate) -> list[GradientSource]:
    """Update `best` by a short ascent with each gradient, and select the sources for each row.

    The first with a nonzero gradient is always selected, since post-processing may distort the
    model's margin. A later one is selected only if its mean margin is significantly higher.
    """
    sources, has_source = [], torch.zeros_like(best.finished)
    best_mean = torch.full_like(best.loss, -torch.inf)
    for target in (*problem.target.unmasked(), problem.target):
        is_usable = torch.zeros_like(best.finished)
        if len(rows := get_indices(~best.finished)):
            subproblem = problem.replace_target(target).take(rows)
            inputs, _ = _ascend_momentum(subproblem, _MARGIN_STEPS, subproblem.clean)
            is_usable[rows] = has_moved = (inputs != subproblem.clean).flatten(1).any(1)
        if len(rows := get_indices(is_usable)):
            mean, deviation, _ = update_best(problem, best, rows, inputs[has_moved])
            is_usable[rows] = ~has_source[rows] | (
                mean - _MIN_SOURCE_GAIN * deviation > best_mean[rows]
            )
            best_mean[rows], has_source[rows] = best_mean[rows].maximum(mean), True
        sources.append(GradientSource(target, is_usable))
    return sources


def _search_classes(
    problem: Problem,
    sources: Sequence[GradientSource],
    best: Iterate,
    rounds: Sequence[_Round],
    purpose: str = "",
) -> None:
    for target, is_usable in sources:
        if len(rows := get_indices(is_usable & ~best.finished)):
            result = best.take(rows)
            _run_rounds(
                problem.take(rows),
                problem.replace_target(target).take(rows),
                result,
                rounds,
                purpose,
            )
            best.keep_stronger(rows, result)


def _search_distant(
    problem: Problem,
    sources: Sequence[GradientSource],
    best: Iterate,
    restarts: Sequence[DistantRestart],
    purpose: str = "",
) -> None:
    """Iterates are ranked by single samples, so they must exceed the upper bound of `best`."""
    for target, is_usable in sources if problem.norm == "l2" else ():
        if len(rows := get_indices(is_usable & ~best.finished)):
            source = problem.replace_target(target.with_draws(1)).take(rows)
            bound = estimate_margin(source, best.inputs[rows]).upper_bound
            initial = best.take(rows)._replace(loss=bound.clone())
            result = search_distant(source, initial, restarts, purpose)
            if len(improved := get_indices((result.loss > bound) | result.fooled)):
                update_best(problem, best, rows[improved], result.inputs[improved])


def _run_rounds(
    problem: Problem, source: Problem, best: Iterate, rounds: Sequence[_Round], purpose: str
) -> None:
    """Update `best` with the gradient of `source`. `purpose` seeds the restarts."""
    classes, clean_losses = get_target_classes(source, CLASS_COUNT)

    def ascend_class(rows: Tensor, columns: Tensor, steps: int, seed: str) -> Tensor:
        subproblem = source.take(rows)
        if classes is not None:
            subproblem = subproblem.replace_target(
                create_class_objective(subproblem.target, classes[rows, columns])
            )
        inputs, tail = _ascend_momentum(subproblem, steps, subproblem.sample_start(seed))
        means[rows, columns], bounds[rows, columns] = tail.mean, tail.upper_bound
        return inputs

    means, bounds = clean_losses.clone(), clean_losses.clone()
    all_rows = torch.arange(len(means), device=means.device)
    for column in range(means.shape[1]):
        inputs = ascend_class(
            all_rows, torch.full_like(all_rows, column), _SCREENING_STEPS, purpose
        )
        # Behind a detector the success rate is not monotonic in the loss, so any class may be best.
        if len(rows := get_indices((bounds[:, column] >= 0) & ~best.finished)):
            update_best(problem, best, rows, inputs[rows])
    for round_index, (max_remainder, steps, class_count) in enumerate(rounds):
        order = means.argsort(dim=1, descending=True, stable=True)[:, :class_count]
        for rank, columns in enumerate(order.unbind(1)):
            scales = clean_losses[all_rows, columns].abs().clamp_min(1e-30)
            is_due = -bounds[all_rows, columns] <= max_remainder * scales
            if len(rows := get_indices(is_due & ~best.finished)):
                inputs = ascend_class(rows, columns[rows], steps, f"{purpose}{round_index}/{rank}")
                update_best(problem, best, rows, inputs)


def _ascend_momentum(
    problem: Problem, steps: int, start: Tensor, scale: float = 1
) -> tuple[Tensor, Estimate]:
    """The last iterate of a momentum ascent, and the statistics of the loss in its last steps."""
    target, inputs, norm = problem.target.with_draws(1), start, problem.norm
    momentum = max(0.5, 1 - 1 / (_MOMENTUM_WINDOW * steps))
    scale *= min(1, _FULL_SIZE_STEPS / steps)
    velocity, losses = torch.zeros_like(start), []
    for step in range(steps):
        result = target.evaluate(inputs)
        losses.append(result.loss)
        velocity.mul_(momentum).add_(steepest(result.gradient, "l2"))
        size = problem.eps * (scale * compute_step_size(step / steps, norm))
        inputs = step_inputs(inputs, velocity, size, problem.eps, norm)
        inputs = project(inputs, problem.clean, problem.eps, norm)
    return inputs, _summarize_losses(losses[-max(_MIN_TAIL_STEPS, steps // 4) :])


def _summarize_losses(losses: list[Tensor]) -> Estimate:
    values = torch.stack(losses).clamp(-_MAX_MARGIN, _MAX_MARGIN)
    return Estimate(values.mean(0), values.std(0), (values >= 0).to(values).mean(0))
