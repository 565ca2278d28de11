"""`auto` on a task without a success indicator, such as disparity: ascend until convergence.

The loss of such a task has many local maxima, since each image region has its own. Restarts
therefore begin in a larger ball and weight the pixels, both as in SEA (Croce et al. 2023).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness import Iterate, project
from harness_attacks.gradient_search import (
    GradientSource,
    Problem,
    ascend_cosine,
    search_sources,
)
from harness_attacks.pixel_losses import Loss
from harness_attacks.tempered_softmax import temper_softmax

BASE_STEPS = 20  # every ascent's length is a multiple of this


class _Variant(NamedTuple):
    """One way to restart."""

    radius: float  # of the first stage, as a multiple of eps
    scale: float  # of the step size
    loss_index: int | None  # into the weighted losses, cyclically; None for the task's loss
    is_random: bool = False  # else it starts from the best iterate
    temperature: float = 1  # of the gradient of the model's softmax calls


_FIRST_VARIANT = _Variant(2, 1, 0)
# Random starts come first: a refined iterate would beat an unrefined one at a higher maximum.
_RANDOM_VARIANTS = (
    _Variant(2, 1, 0, is_random=True, temperature=2),
    _Variant(2, 1, 1, is_random=True, temperature=4),
    _Variant(2, 1, 0, is_random=True),
)
_REFINING_VARIANTS = (
    _Variant(1.4, 0.5, 0),
    _Variant(1.4, 1, None),
    _Variant(1.4, 0.5, 1, temperature=2),
    _Variant(2, 0.5, None),
)
_VARIANTS = _RANDOM_VARIANTS + 3 * _REFINING_VARIANTS
_RESTART_LENGTH, _AUDIT_LENGTH = 3, 5
# A row has converged after this many restarts in a row that gain under this fraction of its loss.
_MAX_STALLS, _TOLERANCE = 4, 0.01
# One such restart suffices if a refinement adds under the first fraction to the first ascent. A row
# has also converged if that and the random starts add under the second.
_MIN_REFINEMENT_GAIN, _MIN_TOTAL_GAIN = 0.015, 0.06
# A surrogate's step costs several of the model's, so its gain must be this many times as large.
# The audit still tries every gradient.
_MIN_SOURCE_ADVANTAGE = 1.5
# The stages of a restart: the exponent of its radius, and the interval of its steps.
_STAGES = ((1, (0, 0.25)), (0.5, (0.25, 0.55)), (0, (0.55, 1)))
_REFINEMENT_SCALE = 0.25


def search_dense(
    problem: Problem, sources: Sequence[GradientSource], losses: Sequence[Loss]
) -> tuple[Iterate, list[GradientSource]]:
    """The strongest iterates, and `sources` with each row left only to its best one.

    losses: the per-pixel weightings of the loss that restarts take in turn.
    """
    best, sources = _select_sources(problem, sources, losses)

    def run_search(search: Callable[[Problem, Tensor], Iterate], is_active: Tensor) -> Tensor:
        previous_loss = best.loss.clone()
        search_sources(problem, sources, best, is_active, search)
        return _has_gained(best.loss, previous_loss, _TOLERANCE)

    first_loss = best.loss.clone()
    run_search(partial(_refine_iterate, steps=BASE_STEPS // 2), ~best.finished)
    is_nonconcave = _has_gained(best.loss, first_loss, _MIN_REFINEMENT_GAIN)
    stalls = torch.where(is_nonconcave, 0, _MAX_STALLS - 1)
    for index, variant in enumerate(_VARIANTS):
        restart = _create_restart(variant, _RESTART_LENGTH, losses, index)
        stalls = torch.where(run_search(restart, stalls < _MAX_STALLS), 0, stalls + 1)
        if index == len(_RANDOM_VARIANTS) - 1:
            stalls[~_has_gained(best.loss, first_loss, _MIN_TOTAL_GAIN)] = _MAX_STALLS
    is_nonconcave = _has_gained(best.loss, first_loss, _MIN_REFINEMENT_GAIN)
    run_search(partial(_refine_iterate, steps=BASE_STEPS), is_nonconcave)
    return best, sources


def audit_dense(
    problem: Problem,
    sources: Sequence[GradientSource],
    losses: Sequence[Loss],
    best: Iterate,
    round_index: int,
) -> None:
    """Update `best` by one long random restart per source, and a refinement."""
    variant = _FIRST_VARIANT._replace(is_random=True)
    restart = _create_restart(variant, _AUDIT_LENGTH, losses, len(_VARIANTS) + round_index)
    for search in (restart, partial(_refine_iterate, steps=BASE_STEPS)):
        search_sources(problem, sources, best, ~best.finished, search)


def _has_gained(loss: Tensor, previous_loss: Tensor, fraction: float) -> Tensor:
    return loss - previous_loss > fraction * previous_loss.abs()


def _select_sources(
    problem: Problem, sources: Sequence[GradientSource], losses: Sequence[Loss]
) -> tuple[Iterate, list[GradientSource]]:
    best = problem.evaluate(problem.clean)
    clean_loss, best_sources = best.loss.clone(), torch.full_like(best.loss, -1)
    restart = _create_restart(_FIRST_VARIANT, 1, losses, 0)
    for index, source in enumerate(sources):
        threshold = clean_loss + _MIN_SOURCE_ADVANTAGE * (best.loss - clean_loss)
        search_sources(
            problem, [source], best, source.is_usable, lambda p, _: restart(p, p.offset_clean())
        )
        best_sources[source.is_usable & ((best.loss > threshold) | (best_sources < 0))] = index
    return best, [GradientSource(s.target, best_sources == i) for i, s in enumerate(sources)]


def _create_restart(
    variant: _Variant, length: int, losses: Sequence[Loss], index: int
) -> Callable[[Problem, Tensor], Iterate]:
    """An ascent in shrinking balls, whose last stage has the true gradient and stays in `eps`.

    index: seeds a random start.
    """

    def run_restart(problem: Problem, start: Tensor) -> Iterate:
        inputs = problem.sample_start(f"restart {index}") if variant.is_random else start
        for exponent, interval in _STAGES:
            stage = replace(problem, eps=variant.radius**exponent * problem.eps)
            if exponent and variant.loss_index is not None and losses:
                loss = losses[variant.loss_index % len(losses)]
                stage = stage.replace_target(stage.target.with_loss(loss))
            if exponent and variant.temperature != 1:
                stage = stage.replace_target(temper_softmax(stage.target, variant.temperature))
            inputs = project(inputs, stage.clean, stage.eps, stage.norm)
            steps = round(length * BASE_STEPS * (interval[1] - interval[0]))
            result = ascend_cosine(stage, steps, inputs, scale=variant.scale, interval=interval)
            inputs = result.inputs
        return result

    return run_restart


def _refine_iterate(problem: Problem, start: Tensor, *, steps: int) -> Iterate:
    return ascend_cosine(problem, steps, start, scale=_REFINEMENT_SCALE)
