"""The Fast Minimum-Norm attack (Pintor, Roli, Brendel and Biggio, NeurIPS 2021).

Two differences from the paper: steps are steepest-ascent steps in the attack's norm and scale with
the current radius, so that the step size needs no tuning; and each of the likeliest wrong classes
gets a short run, since the nearest class in logit space need not be the nearest in input space.
"""

import math

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from harness import Target, attack, magnitude, per_row, project, step_inputs
from harness_attacks.target_classes import create_class_objective, estimate_gain, rank_wrong_classes

_PRELIMINARY_STEPS = 3


@attack(needs=["fooled"], minimal=True, pooled=True, norms=["linf", "l2", "l1", "l0"])
def fmn(
    target: Target,
    inputs: Tensor,
    *,
    norm: str,
    steps: PositiveInt = 50,
    rivals: NonNegativeInt = 9,
) -> Tensor:
    """Fast Minimum-Norm attack: find the smallest perturbation that misclassifies each sample.

    It ascends the logit margin in a ball that shrinks while the sample is misclassified and grows
    otherwise. Each of the `rivals` likeliest wrong classes gets 3 steps; the nearest gets `steps`.
    """
    if not rivals or target.goal is not None or "logits" not in target.offers:
        return _minimize_norm(target.on_margin(), inputs, norm, steps)[0]
    classes, _ = rank_wrong_classes(target, inputs, rivals)
    runs = [
        _minimize_norm(create_class_objective(target, c), inputs, norm, _PRELIMINARY_STEPS)
        for c in classes.T
    ]
    order = torch.stack([estimate for _, _, estimate in runs], 1).argsort(dim=1, stable=True)
    runs += [
        _minimize_norm(create_class_objective(target, column), inputs, norm, step_count)
        for column, step_count in zip(classes.gather(1, order).T, (steps, steps // 2), strict=False)
    ]
    points, sizes, _ = map(torch.stack, zip(*runs, strict=True))
    return points[sizes.argmin(0), torch.arange(len(inputs), device=inputs.device)]


def _minimize_norm(
    target: Target, clean: Tensor, norm: str, steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the nearest adversarial input, its norm (inf if none) and the estimated minimum."""
    inputs, best = clean, clean.clone()
    min_size = clean.new_full((len(clean),), torch.inf)
    radius = torch.zeros_like(min_size)
    for step in range(steps + 1):
        result = target.evaluate(inputs)
        size = magnitude(inputs - clean, norm).flatten(1).amax(1)
        is_better = (result.finished if target.stops_early else result.fooled) & (size < min_size)
        best, min_size = (
            inputs.where(per_row(is_better, best), best),
            size.where(is_better, min_size),
        )
        unit = per_row(torch.ones_like(radius), clean)
        dual_norm = estimate_gain(clean, result.gradient, unit, norm)
        distance = (-result.loss / dual_norm).nan_to_num(0, 0, 0)
        if step == steps:
            break
        # The radius's rate of change and the step size follow a cosine schedule.
        decay = (1 + math.cos(math.pi * step / steps)) / 2
        rate = 0.001 + 0.1 * decay
        boundary_radius = size + distance.clamp_min(0) * (1 + rate) + size * rate
        radius = torch.where(
            result.fooled,
            torch.minimum(radius * (1 - rate), min_size),
            torch.where(min_size.isfinite(), radius * (1 + rate), boundary_radius),
        )
        if norm == "l0":  # a count of pixels must change by at least one
            smaller = radius.minimum(min_size - 1).floor().clamp_min(1)
            radius = smaller.where(min_size.isfinite(), radius.ceil().clamp_max(clean[0].numel()))
        eps = per_row(radius, clean)
        stepped = step_inputs(inputs, result.gradient, eps * (0.01 + decay), eps, norm)
        inputs = project(stepped, clean, eps, norm)
    estimate = torch.minimum(min_size, (size + distance).where(dual_norm > 0, torch.inf))
    return best.where(per_row(min_size.isfinite(), best), inputs), min_size, estimate
