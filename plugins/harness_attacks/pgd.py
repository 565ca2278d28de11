"""FGSM, BIM and PGD. The defaults are Foolbox 3.3's."""

from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from harness import (
    BadInput,
    Climb,
    Iterate,
    Target,
    ascend,
    attack,
    check_step_size,
    magnitude,
    project,
    retry,
    steepest,
)

# (steps, step size as a fraction of eps)
_BIM = 10, 0.2
_PGD = {"linf": (40, 1 / 30), "l2": (50, 0.025)}
_OTHER_PGD = 40, 0.25


def _check_step_size(norm: str, step_size: float | None = None, **options: Any) -> None:
    if step_size and options.get("relative_step_size"):
        raise BadInput("give 'step_size' or 'relative_step_size', not both")
    if step_size and norm not in _PGD:
        raise BadInput(f"'step_size' has no unit in {norm}; give 'relative_step_size'")
    check_step_size(norm, step_size)


def _scale_step_size(steps: int, default_steps: int, default_size: float) -> float:
    """Enlarge the step if `steps < default_steps`, so that the total distance still reaches eps."""
    return default_size * max(1, default_steps / steps)


@attack(pooled=True, usual_steps=1)
def fgsm(target: Target, inputs: Tensor, eps: Tensor, *, norm: str) -> Tensor:
    """Fast Gradient Sign Method: one step of size eps (along the normalized gradient in L2)."""
    direction = steepest(target.evaluate_shared(inputs).gradient, norm)
    return project(inputs + eps * direction, inputs, eps, norm)


@attack(pooled=True, check=_check_step_size)
def bim(
    target: Target,
    inputs: Tensor,
    eps: Tensor,
    *,
    norm: str,
    steps: PositiveInt = _BIM[0],
    step_size: PositiveFloat | None = None,
    relative_step_size: PositiveFloat | None = None,
    momentum: NonNegativeFloat = 0,
) -> Tensor:
    """Basic Iterative Method: projected gradient steps from the clean input (10 of 0.2 * eps).

    `step_size` is in [0, 1] pixel units and `relative_step_size` is a fraction of eps. With
    neither, fewer `steps` than the default cover the same total distance. With `momentum: 1` it is
    MI-FGSM (Dong et al. 2018), which transfers better.
    """
    size = step_size or eps * (relative_step_size or _scale_step_size(steps, *_BIM))

    def apply_momentum(state: Climb) -> Tensor:
        gradient = state.gradient.nan_to_num(0)
        velocity = gradient / magnitude(gradient, "l1").clamp_min(torch.finfo().tiny)
        state.memory["velocity"] = velocity + momentum * state.memory.get("velocity", 0)
        return state.stepped(state.memory["step_size"], state.memory["velocity"])

    move = apply_momentum if momentum else None
    return ascend(target, inputs, eps, norm=norm, steps=steps, step_size=size, move=move).inputs


@attack(pooled=True, check=_check_step_size, norms=["*"])
def pgd(
    target: Target,
    inputs: Tensor,
    eps: Tensor,
    *,
    norm: str,
    steps: PositiveInt | None = None,
    step_size: PositiveFloat | None = None,
    relative_step_size: PositiveFloat | None = None,
    restarts: PositiveInt = 1,
    random_start: bool = True,
    reuse_gradients: bool = True,
) -> Tensor:
    """Projected Gradient Descent: by default 40 steps of eps/30, or 50 of eps/40 in L2.

    In any other threat model it takes 40 steps of a quarter of that model's own step.
    `restarts` is the total number of runs. Step sizes are as for `bim`. After a random start, a
    gradient whose direction is stable is reused for up to 8 steps, unless `reuse_gradients` is off.
    A sample that then ends near the decision boundary is attacked again with every gradient.
    """
    default_steps, default_size = _PGD.get(norm, _OTHER_PGD)
    step_count = steps or default_steps
    relative_size = relative_step_size or _scale_step_size(step_count, default_steps, default_size)

    def run_attempt(index: int, target: Target, clean: Tensor, eps: Tensor) -> Iterate:
        return ascend(
            target,
            clean,
            eps,
            norm=norm,
            steps=step_count,
            step_size=step_size or eps * relative_size,
            start=target.random_start(clean, eps, norm, f"start {index}") if random_start else None,
            reuse_gradients=reuse_gradients and random_start,
        )

    return retry(target, inputs, eps, (partial(run_attempt, i) for i in range(restarts))).inputs
