"""Auto-PGD (Croce and Hein, ICML 2020, algorithm 1)."""

from functools import partial
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from harness import (
    Climb,
    Iterate,
    Norm,
    Target,
    Unsuitable,
    ascend,
    attack,
    magnitude,
    per_row,
    project,
    retry,
    steepest,
)
from harness_attacks.target_classes import (
    compute_margin,
    create_class_objective,
    rank_wrong_classes,
    split_logits,
)

_MOMENTUM = 0.25
_MIN_INCREASE_FRACTION = 0.75  # the paper's rho: the fraction of steps that must increase the loss


def _get_strength(
    norm: str, loss: str = "ce", steps: int = 100, rivals: int = 9, **_: Any
) -> Literal["weak", "strong"]:
    """In L2 it stalls on a network that ignores small changes of a pixel."""
    is_thorough = loss == "targeted" and steps >= 100 and rivals >= 9
    return "strong" if is_thorough and norm == "linf" else "weak"


@attack(pooled=True, strength=_get_strength)
def apgd(
    target: Target,
    inputs: Tensor,
    eps: Tensor,
    *,
    norm: Norm,
    loss: Literal["ce", "dlr", "targeted"] = "ce",
    steps: PositiveInt = 100,
    restarts: PositiveInt = 1,
    rivals: PositiveInt = 9,
) -> Tensor:
    """Auto-PGD: momentum steps whose size starts at 2 * eps and halves when the loss stalls.

    `loss` is `ce` (the task's loss), `dlr` (the difference-of-logits ratio) or `targeted` (targeted
    DLR, run toward each of the `rivals` likeliest wrong classes). With too few classes for the
    ratio's denominator, both DLR losses use the logit margin alone.
    """
    objectives = _create_objectives(target, inputs, loss, rivals) * restarts

    def run_attempt(index: int, _: Target, rows: Tensor, eps: Tensor) -> Iterate:
        objective = objectives[index].take(rows)
        return _run_apgd(objective, inputs[rows], eps, norm, steps, f"start {index}")

    # Each objective has per-row target classes, so `retry` filters row indices instead of inputs.
    attempts = (partial(run_attempt, index) for index in range(len(objectives)))
    return retry(target, torch.arange(len(inputs), device=inputs.device), eps, attempts).inputs


def _create_objectives(target: Target, inputs: Tensor, loss: str, class_count: int) -> list[Target]:
    if loss == "ce":
        return [target]
    if "logits" not in target.offers:
        raise Unsuitable(f"the loss '{loss}' needs logits, which this task does not have")
    if target.goal is not None:
        return [target.on_margin()]
    if loss == "dlr":
        return [target.with_loss(_compute_dlr)]
    classes, _ = rank_wrong_classes(target, inputs, class_count)
    return [create_class_objective(target, column, _compute_targeted_dlr) for column in classes.T]


def _compute_dlr(logits: Tensor, labels: Tensor) -> Tensor:
    wrong_logits, label_logit = split_logits(logits, labels)
    margin = wrong_logits.amax(1) - label_logit.squeeze(1)
    if logits.shape[1] < 3:
        return margin
    top = logits.topk(3).values
    return margin / (top[:, 0] - top[:, 2] + 1e-12)


def _compute_targeted_dlr(logits: Tensor, class_pairs: Tensor) -> Tensor:
    if logits.shape[1] < 4:
        return compute_margin(logits, class_pairs)
    top = logits.topk(4).values
    return compute_margin(logits, class_pairs) / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def _run_apgd(
    target: Target, clean: Tensor, eps: Tensor, norm: Norm, steps: int, stream: str
) -> Iterate:
    noise = 2 * target.noise(clean, "uniform", stream) - 1
    start = project(clean + eps * noise / magnitude(noise, norm), clean, eps, norm)
    move = partial(_update_inputs, _compute_checkpoints(steps))
    return ascend(
        target, clean, eps, norm=norm, steps=steps, step_size=2 * eps, start=start, move=move
    )


def _compute_checkpoints(steps: int) -> dict[int, int]:
    """Map each step that may halve the step size to the step count since the previous one."""
    period, min_period, decrease = (max(1, int(ratio * steps)) for ratio in (0.22, 0.06, 0.03))
    periods, step = {}, period
    while step < steps:
        periods[step] = period
        period = max(period - decrease, min_period)
        step += period
    return periods


def _update_inputs(periods: dict[int, int], state: Climb) -> Tensor:
    memory = state.memory
    if state.step == 0:
        memory |= {name: state.inputs.clone() for name in ("previous", "best")}
        memory |= {name: state.loss.clone() for name in ("loss", "best_loss", "checkpoint_loss")}
        memory["best_gradient"] = state.gradient.clone()
        memory["increase_count"] = torch.zeros_like(state.loss)
        memory["was_halved"] = torch.ones_like(state.fooled)
    memory["increase_count"] += state.loss > memory["loss"]
    memory["loss"] = state.loss.clone()
    is_better = state.loss > memory["best_loss"]
    current = {"best": state.inputs, "best_gradient": state.gradient, "best_loss": state.loss}
    for name, value in current.items():
        memory[name] = value.where(per_row(is_better, value), memory[name])

    inputs, gradient = state.inputs, state.gradient
    if period := periods.get(state.step):
        is_stalled = ~memory["was_halved"] & (memory["best_loss"] <= memory["checkpoint_loss"])
        is_oscillating = memory["increase_count"] <= _MIN_INCREASE_FRACTION * period
        memory["was_halved"] = is_oscillating | is_stalled
        memory["checkpoint_loss"] = memory["best_loss"].clone()
        memory["increase_count"].zero_()
        is_halved = per_row(memory["was_halved"], inputs)
        memory["step_size"] = memory["step_size"] / (1 + is_halved)
        inputs = memory["best"].where(is_halved, inputs)
        gradient = memory["best_gradient"].where(is_halved, gradient)

    candidate = state.project(inputs + memory["step_size"] * steepest(gradient, state.norm))
    velocity, memory["previous"] = inputs - memory["previous"], inputs.clone()
    momentum = _MOMENTUM if state.step else 0
    return state.project(inputs + (1 - momentum) * (candidate - inputs) + momentum * velocity)
