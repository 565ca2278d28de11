"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard, 2016). The defaults are Foolbox 3.3's."""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from harness import Norm, Target, attack, magnitude, per_row, steepest
from harness_attacks.target_classes import differentiate_margins, rank_wrong_classes

_BOUNDARY_OFFSET = 1e-4  # so that a point on the boundary still moves


@attack(needs=["logits", "fooled"], minimal=True, pooled=True, follows_goal=False)
def deepfool(
    target: Target,
    inputs: Tensor,
    *,
    norm: Norm,
    steps: PositiveInt = 50,
    candidates: Annotated[int, Field(ge=2)] = 10,
    overshoot: NonNegativeFloat = 0.02,
) -> Tensor:
    """DeepFool: step to the nearest linearized decision boundary until the class changes.

    It considers the top `candidates` classes, and scales the perturbation by 1 + `overshoot`.
    """
    classes, _ = rank_wrong_classes(target, inputs, candidates - 1)
    perturbed, perturbation = inputs.clone(), torch.zeros_like(inputs)
    rows = torch.arange(len(inputs), device=inputs.device)
    for _ in range(steps):
        active = target.take(rows)
        [step] = active.map(partial(_compute_step, norm=norm), perturbed[rows], classes[rows])
        perturbation[rows] += step
        perturbed[rows] = (inputs[rows] + (1 + overshoot) * perturbation[rows]).clamp(0, 1)
        # One more forward pass is cheaper than nine backward ones on misclassified rows.
        rows = rows[~active.fooled(perturbed[rows])]
        if not len(rows):
            break
    return perturbed


def _compute_step(target: Target, inputs: Tensor, classes: Tensor, norm: Norm) -> list[Tensor]:
    """Return the step to the nearest boundary, from one backward pass per column of `classes`."""
    min_distance = per_row(inputs.new_full((len(inputs),), torch.inf), inputs)
    normal = torch.zeros_like(inputs)
    for margin, gradient in differentiate_margins(target, inputs, classes):
        dual_norm = magnitude(gradient, "l1" if norm == "linf" else "l2")
        distance = per_row(margin.abs(), inputs) / (dual_norm + 1e-8)
        is_closer = distance < min_distance
        min_distance = distance.where(is_closer, min_distance)
        normal = gradient.where(is_closer, normal)
    return [(min_distance.nan_to_num(posinf=0) + _BOUNDARY_OFFSET) * steepest(normal, norm)]
