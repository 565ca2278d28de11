"""Training on adversarial examples that are generated at every step."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Attack, Batch, Training, as_deployed, defense, steepest

_PGD = Attack.default(
    use="pgd", norm="linf", eps={"linf": "8/255", "l2": 0.5}, steps=10, relative_step_size=0.25
)


def adversarial_training(
    model: nn.Module,
    training: Training,
    *,
    attack: Attack = _PGD,
    clean_share: Annotated[float, Field(ge=0, lt=1)] = 0,
) -> nn.Module:
    """Train on the adversarial examples of `attack` (Madry et al. 2018), for any task.

    `clean_share` is the weight of the clean batch's loss; 0.5 is eq. 3 of the DDA paper.
    """

    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        with as_deployed(model):
            perturbed = attack(training.target(model, batch), batch.inputs)
        if not clean_share:
            return training.task_loss(model, replace(batch, inputs=perturbed))
        joint = _concatenate_inputs(batch, perturbed)
        clean, adversarial = training.task_loss(model, joint).chunk(2)
        return clean_share * clean + (1 - clean_share) * adversarial

    return training.fit(model, loss=compute_loss)


def n_fgsm(
    model: nn.Module,
    training: Training,
    *,
    eps: Annotated[float, Field(gt=0, le=1)] = 8 / 255,
    noise: NonNegativeFloat = 2,
) -> nn.Module:
    """N-FGSM (de Jorge et al. 2022): adversarial training in L-infinity with one gradient step.

    It adds uniform noise of up to `noise` times eps and then a sign step of eps, and does not
    project onto the eps-ball. That avoids the catastrophic overfitting of FGSM training.
    """

    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        target = training.target(model, batch)
        step_size = eps * target.eps_scale
        offsets = torch.empty_like(batch.inputs).uniform_(-noise * step_size, noise * step_size)
        start = offsets.add_(batch.inputs).clamp_(0, 1)
        with as_deployed(model):
            direction = steepest(target.evaluate(start).gradient, "linf")
        perturbed = start.add_(direction, alpha=step_size).clamp_(0, 1)
        return training.task_loss(model, replace(batch, inputs=perturbed))

    return training.fit(model, loss=compute_loss)


@defense(needs=["logits"])
def trades(
    model: nn.Module, training: Training, *, attack: Attack = _PGD, beta: PositiveFloat = 6
) -> nn.Module:
    """TRADES (Zhang et al. 2019): minimize the clean loss + `beta` * KL(clean || adversarial).

    `attack` maximizes the KL term. Its gradient is zero at the clean input, so use a random start.
    """

    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        with as_deployed(model):
            target = training.target(model, batch)
            with torch.no_grad():
                clean_logits = target.logits(batch.inputs)
            perturbed = attack(target.with_loss(_compute_kl, clean_logits), batch.inputs)
        joint = _concatenate_inputs(batch, perturbed)
        clean, adversarial = training.task.output(model, joint.inputs, joint.truth).chunk(2)
        return training.task.loss(clean, batch.truth) + beta * _compute_kl(adversarial, clean)

    return training.fit(model, loss=compute_loss)


def _compute_kl(logits: Tensor, clean_logits: Tensor) -> Tensor:
    log_probs, clean_log_probs = (F.log_softmax(x.float(), 1) for x in (logits, clean_logits))
    return F.kl_div(log_probs, clean_log_probs, reduction="none", log_target=True).sum(1)


def _concatenate_inputs(batch: Batch, perturbed: Tensor) -> Batch:
    """Batch clean and perturbed inputs together, so that they share batch norm statistics.

    At test time, batch norm cannot use separate statistics for each.
    """
    repeated = batch.take(torch.arange(len(perturbed)).repeat(2))
    return replace(repeated, inputs=torch.cat([batch.inputs, perturbed]))
