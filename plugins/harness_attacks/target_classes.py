"""Logit margins per target class. They find errors that ascending only the top class misses."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from harness import Target, magnitude, project, step_inputs

_LONG_STEP = 16  # multiples of eps


def split_logits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return `logits` with -inf at each label, (N, classes), and the label's logit, (N, 1)."""
    index = labels.long()[:, None]
    return logits.scatter(1, index, -torch.inf), logits.gather(1, index)


def rank_wrong_classes(target: Target, inputs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` likeliest wrong classes and their logit margins, each (N, count)."""

    @torch.no_grad()
    def rank_classes(batch_target: Target, batch: Tensor) -> tuple[Tensor, Tensor]:
        wrong_logits, label_logit = split_logits(batch_target.logits(batch), batch_target.truth)
        top = wrong_logits.topk(min(count, wrong_logits.shape[1] - 1))
        return top.indices, top.values - label_logit

    classes, margins = target.map(rank_classes, inputs)
    return classes, margins


def _compute_margins(target: Target, inputs: Tensor, classes: Tensor) -> Tensor:
    logits = target.logits(inputs)
    return logits.gather(1, classes) - logits.gather(1, target.truth.long()[:, None])


@torch.no_grad()
def measure_margins(target: Target, inputs: Tensor, classes: Tensor) -> list[Tensor]:
    """Return, for `Target.map`, the margin of each column of `classes`."""
    return [_compute_margins(target, inputs, classes)]


def differentiate_margins(
    target: Target, inputs: Tensor, classes: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each column of `classes`, yield its margin and the margin's gradient.

    They share one forward pass. `inputs` is at most one batch.
    """
    margins = _compute_margins(target, inputs := inputs.detach().requires_grad_(), classes)
    for margin in margins.unbind(1):
        [gradient] = torch.autograd.grad(
            margin.sum(), inputs, retain_graph=True, materialize_grads=True
        )
        yield margin.detach(), gradient


def estimate_gains(
    target: Target, inputs: Tensor, eps: Tensor, classes: Tensor, norm: str
) -> list[Tensor]:
    """Return, for `Target.map`, the first-order increase of each margin within `eps`."""
    gradients = (gradient for _, gradient in differentiate_margins(target, inputs, classes))
    return [torch.stack([estimate_gain(inputs, g, eps, norm) for g in gradients], 1)]


def estimate_gain(inputs: Tensor, gradient: Tensor, eps: Tensor, norm: str) -> Tensor:
    """Return the (N,) increase of a linear function within `eps`; in linf and l2 without [0, 1]."""
    if norm in ("linf", "l2"):
        return (eps * magnitude(gradient, "l1" if norm == "linf" else "l2")).flatten(1).sum(1)
    vertex = project(step_inputs(inputs, gradient, _LONG_STEP * eps, eps, norm), inputs, eps, norm)
    return (gradient * (vertex - inputs)).flatten(1).sum(1)


def compute_margin(logits: Tensor, class_pairs: Tensor) -> Tensor:
    """Return the target class's logit minus the label's. `class_pairs` is (N, 2), label first."""
    return logits.gather(1, class_pairs).diff(dim=1).squeeze(1)


def create_class_objective(
    target: Target, classes: Tensor, loss: Callable[[Tensor, Tensor], Tensor] = compute_margin
) -> Target:
    """Return `target` with the loss `loss(logits, class_pairs)` toward `classes`, (N,)."""
    return target.with_loss(loss, torch.stack([target.truth.long(), classes], 1))
