"""Restarts of `auto` in L2 that begin at a random image, far beyond eps.

A network can ignore small changes of a pixel, as after L-infinity training or behind a threshold.
Its gradient near the clean input then says nothing about the large changes of a few pixels that an
L2 budget allows. At a random image those units are active, and a shrinking ball keeps the changes
that matter.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from harness import Iterate, magnitude, project, step_inputs
from harness_attacks.gradient_search import Problem, ascend_cosine, get_indices, get_target_classes
from harness_attacks.target_classes import create_class_objective


class DistantRestart(NamedTuple):
    max_remainder: float
    """The fraction of the clean margin that may remain."""
    class_rank: int | None
    """Of the target class, by its logit at the best input of the earlier stages. None: any."""
    steps: int = 24
    """In the shrinking ball. Half as many follow within eps."""


RESTARTS = (
    DistantRestart(math.inf, 0, steps=12),
    DistantRestart(math.inf, None),
    DistantRestart(0.6, 0),
    DistantRestart(0.5, 1),
    DistantRestart(0.4, 2),
    *(DistantRestart(0.3, rank) for rank in (None, 0, 3)),
    *(DistantRestart(0.15, rank) for rank in (1, None, 4, 0)),
)
AUDIT_RESTARTS = tuple(DistantRestart(math.inf, rank) for rank in (0, None, 1))
_CLASS_COUNT = 5
_MIN_GAIN = 0.02  # of the clean margin, over the earlier stages
_FINAL_STEP_SCALE = 0.125


def search_distant(
    problem: Problem,
    best: Iterate,
    restarts: Sequence[DistantRestart] = RESTARTS,
    purpose: str = "",
) -> Iterate:
    """Update and return `best`. A row gets the first restart, and the others if that one gains."""
    if problem.norm != "l2" or not len(rows := get_indices(~best.finished)):
        return best
    problem, result = problem.take(rows), best.take(rows)
    classes, _ = get_target_classes(replace(problem, clean=result.inputs), _CLASS_COUNT)
    scale, local_loss = -problem.evaluate(problem.clean).loss.clamp_max(-1e-30), result.loss.clone()
    is_due = torch.ones_like(result.fooled)
    for index, (max_remainder, rank, steps) in enumerate(restarts):
        if len(due := get_indices(is_due & (-result.loss <= max_remainder * scale))):
            subproblem = problem.take(due)
            if classes is not None and rank is not None:
                target_classes = classes[due, rank % classes.shape[1]]
                objective = create_class_objective(subproblem.target, target_classes)
                subproblem = subproblem.replace_target(objective)
            start = _find_distant_start(subproblem, steps, f"{purpose}distant {index}")
            ascent = ascend_cosine(subproblem, steps // 2, start, scale=_FINAL_STEP_SCALE)
            result.keep_stronger(due, ascent)
        is_due = ~result.fooled & (result.loss - local_loss > _MIN_GAIN * scale)
    best.keep_stronger(rows, result)
    return best


def _find_distant_start(problem: Problem, steps: int, seed: str) -> Tensor:
    """Return a start within eps. No row stops early, since success beyond eps does not count."""
    clean, eps = problem.clean, problem.eps
    inputs = problem.target.noise(clean, "uniform", seed)
    radius = first_radius = magnitude(inputs - clean, "l2").maximum(eps)
    for step in range(1, steps + 1):
        inputs = step_inputs(inputs, problem.target.evaluate(inputs).gradient, radius, eps, "l2")
        radius = eps * (first_radius / eps).nan_to_num(1, 1) ** (1 - step / steps)
        inputs = project(inputs, clean, radius, "l2")
    return inputs
