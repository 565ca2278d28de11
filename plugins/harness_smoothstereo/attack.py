"""The inner maximization of eq. 20: lines 3 to 7 of Algorithm 1."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from harness import Norm, Target, ascend, attack, check_step_size
from harness_smoothstereo.decompositions import use_decompositions
from harness_smoothstereo.jvp_check import verify_jvps
from harness_smoothstereo.terms import Linearization, compute_remainder_loss

_PATH_LENGTH = 2.5  # the sum of all step sizes, in units of eps: enough to cross the ball


@attack(needs=["features"], follows_goal=False, check=check_step_size)
def smoothstereo(
    target: Target,
    inputs: Tensor,
    eps: Tensor,
    *,
    norm: Norm,
    steps: PositiveInt = 40,
    step_size: PositiveFloat | None = None,
    task_weight: NonNegativeFloat = 1,
    left_weight: NonNegativeFloat = 1,
    right_weight: NonNegativeFloat = 1,
    fused_weight: NonNegativeFloat = 1,
) -> Tensor:
    """Projected gradient ascent on `task_weight` times the task's loss L_o, plus the features'
    Taylor remainders L_h. With `task_weight: 0` it uses no ground truth.

    It starts at a random point, since the gradient of L_h is zero at the clean input. It takes
    steepest-ascent steps (eq. 2 has the raw gradient), by default of size 2.5 eps / steps.
    """
    verify_jvps(target.task, target.real_model, inputs, target.take(slice(1)).truth)
    weights = {"left": left_weight, "right": right_weight, "fused": fused_weight}

    def compute_objective(perturbed: Tensor) -> Tensor:
        jvps = linearized.compute_jvps(perturbed - inputs)
        loss, features = (
            target.loss_and_features(perturbed) if task_weight else (0, target.features(perturbed))
        )
        remainders = compute_remainder_loss(features, linearized.clean, jvps, weights)
        return remainders + task_weight * loss

    with target.holding(), use_decompositions():
        linearized = Linearization(target.features, inputs)
        return ascend(
            target.with_objective(compute_objective),
            inputs,
            eps,
            norm=norm,
            steps=steps,
            step_size=step_size or eps * _PATH_LENGTH / steps,
            start=target.random_start(inputs, eps, norm),
        ).inputs
