"""Losses for tasks that classify each pixel, such as segmentation.

Mean cross-entropy spends the budget on pixels that are already wrong, and so overestimates
robustness. These losses weight the pixels that are still correct.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from harness import Target

Loss = Callable[[Any, Any], Tensor]
_TIE_BREAK = 1e-3  # the weight of the true class's probability beside the error rate


def select_losses(target: Target, inputs: Tensor) -> tuple[Target, list[Loss]]:
    """The target with the loss that ranks iterates, and the weighted losses for restarts."""
    if target.goal is not None:
        return target, []
    losses = list(target.task.weighted_losses)
    if losses or not _classifies_pixels(target, inputs):
        return target, losses
    return target.with_loss(compute_error_rate), [compute_cosine_loss]


def _classifies_pixels(target: Target, inputs: Tensor) -> bool:
    """Whether the output is (N, classes, ...) scores for integer labels of shape (N, ...)."""
    labels = target.truth
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.dim() < 3:
        return False

    @torch.no_grad()
    def check_batch(batch_target: Target, batch: Tensor) -> list[Tensor]:
        output = batch_target.output(batch)
        is_match = isinstance(output, Tensor) and output.shape[2:] == labels.shape[1:]
        return [torch.full((len(batch),), is_match and output.shape[1] > 1)]

    return bool(target.map(check_batch, inputs)[0].all())


def compute_error_rate(logits: Tensor, labels: Tensor) -> Tensor:
    """The fraction of wrong pixels, with the gradient of the correct ones' cross-entropy (SEA)."""
    entropy, is_valid = _compute_entropy(logits, labels)
    is_correct = logits.argmax(1) == labels
    value = _average_pixels(
        (~is_correct).float() - _TIE_BREAK * (-entropy.detach()).exp(), is_valid
    )
    surrogate = _average_pixels(entropy * is_correct, is_valid)
    return value + (surrogate - surrogate.detach())


def compute_cosine_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, weighted by the cosine between the prediction and the label (CosPGD,
    Agnihotri et al. 2024). Its value is the error rate, so that iterates are ranked by that."""
    entropy, is_valid = _compute_entropy(logits, labels)
    cosine = ((-entropy).exp() / logits.softmax(1).norm(dim=1)).detach()
    surrogate = _average_pixels(cosine * entropy, is_valid)
    return compute_error_rate(logits.detach(), labels) + (surrogate - surrogate.detach())


def _compute_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's cross-entropy, and whether its label is a class rather than an ignore index."""
    labels = labels.long()
    is_valid = (labels >= 0) & (labels < logits.shape[1])
    return F.cross_entropy(logits, labels * is_valid, reduction="none"), is_valid


def _average_pixels(values: Tensor, is_valid: Tensor) -> Tensor:
    return (values * is_valid).flatten(1).sum(1) / is_valid.flatten(1).sum(1).clamp_min(1)
