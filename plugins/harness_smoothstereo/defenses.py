"""The outer minimization of eq. 20: Algorithm 1."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from harness import (
    Attack,
    BadInput,
    Batch,
    Features,
    Task,
    Training,
    as_deployed,
    defense,
    features_of,
    freeze_statistics,
    holding,
    tapping,
)
from harness_smoothstereo.activations import Activation, OriginalActivations, Smoothed, check_beta
from harness_smoothstereo.batch_norm import estimate_statistics
from harness_smoothstereo.decompositions import use_decompositions
from harness_smoothstereo.jvp_check import verify_jvps
from harness_smoothstereo.terms import (
    Linearization,
    compute_branch_loss,
    compute_fusion_loss,
    compute_gradient_loss,
    compute_remainder_loss,
)

_ATTACK = Attack.default(use="smoothstereo", norm="linf", eps={"linf": "2/255"}, steps=10)


class Terms(BaseModel):
    """The weight of each term of the objective."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    gradient: NonNegativeFloat = 1
    remainder: NonNegativeFloat = 1
    left: NonNegativeFloat = 1
    right: NonNegativeFloat = 1
    fused: NonNegativeFloat = 1
    branches: NonNegativeFloat = 1  # L_b of the margin regularizer; its L_m is weighted by `fused`


_UNIT_WEIGHTS = Terms()
Regularizer = Literal["taylor", "margin"]


@defense(needs=["features"])
def smoothstereo(
    model: nn.Module,
    training: Training,
    *,
    attack: Attack = _ATTACK,
    regulariser: Regularizer = "taylor",
    terms: Terms = _UNIT_WEIGHTS,
    margin: float = 1,
) -> nn.Module:
    """Fine-tune on L_o + L_grad + L_h, at the perturbation that `attack` returns.

    `regulariser: margin` uses L_o + L_b + L_m of eq. 11 instead, with `margin` as m.
    """
    loss = _create_loss(training, model, attack, regulariser, terms, margin)
    return training.fit(model, loss=loss)


@defense(needs=["features"], check=check_beta)
def smoothstereo_v2(
    model: nn.Module,
    training: Training,
    *,
    activation: Activation = "softplus",
    beta: PositiveFloat | None = None,
    attacked_weights: Literal["current", "original"] = "current",
    attack: Attack = _ATTACK,
    regulariser: Regularizer = "taylor",
    terms: Terms = _UNIT_WEIGHTS,
    margin: float = 1,
) -> nn.Module:
    """Like `smoothstereo`, but the outer step and the evaluated model use a smooth activation.

    Batch norm statistics are first estimated again, for the smooth activation. The attack uses the
    original activations and statistics, with the `current` or the frozen `original` weights.
    `beta` is the SoftPlus parameter, by default 10.
    """
    attacked_model = OriginalActivations(model, is_frozen=attacked_weights == "original")
    smoothed = Smoothed(model, activation, beta)
    training.cached(smoothed, lambda _: estimate_statistics(training, smoothed))
    loss = _create_loss(training, attacked_model, attack, regulariser, terms, margin)
    return training.fit(smoothed, loss=loss)


def _create_loss(
    training: Training,
    attacked_model: nn.Module,
    attack: Attack,
    regularizer: Regularizer,
    terms: Terms,
    margin: float,
) -> Callable[[nn.Module, Batch], Tensor]:
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        task = training.task
        probe = batch.inputs, batch.take(slice(1)).truth
        verify_jvps(task, model, *probe, in_weights=regularizer == "taylor")
        with as_deployed(attacked_model):
            perturbed = attack(training.target(attacked_model, batch), batch.inputs)
        return compute_outer_loss(task, model, batch, perturbed, regularizer, terms, margin)

    return compute_loss


def compute_outer_loss(
    task: Task,
    model: nn.Module,
    batch: Batch,
    perturbed: Tensor,
    regularizer: Regularizer = "taylor",
    terms: Terms = _UNIT_WEIGHTS,
    margin: float = 1,
) -> Tensor:
    """Return the (N,) loss of lines 9 and 10 of Algorithm 1."""

    def get_features(inputs: Tensor) -> Features:
        return features_of(model, lambda: task.output(model, inputs.clone(), batch.truth))

    # Both passes must evaluate the same function, with no dependence between samples.
    freeze_statistics(model, with_dropout=True)
    with holding(model), use_decompositions():
        linearized = Linearization(get_features, batch.inputs) if regularizer == "taylor" else None
        clean = linearized.clean if linearized else get_features(batch.inputs)
        with tapping(model) as features:
            task_loss = task.loss(task.output(model, perturbed.clone(), batch.truth), batch.truth)
    if linearized is None:
        if features.keys() != {"left", "right", "fused"}:
            raise BadInput("'regulariser: margin' requires left, right and fused 'taps'")
        branches = terms.branches * compute_branch_loss(features, clean, margin)
        return task_loss + branches + terms.fused * compute_fusion_loss(features, clean)
    jvps, weights = linearized.compute_jvps(perturbed - batch.inputs), terms.model_dump()
    return (
        task_loss
        + terms.gradient * compute_gradient_loss(jvps, weights)
        + terms.remainder * compute_remainder_loss(features, clean, jvps, weights)
    )
