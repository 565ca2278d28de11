"""One attack step as a pure function. It has no counters, hooks or host synchronization."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.errors import Violation
from harness.surrogates.missing_gradients import attach_zero_gradient
from harness.utils.pytree import list_tensors


def compute_step(
    forward: Callable[[Tensor], Any],
    compute_loss: Callable[[Any], Tensor],
    compute_margin: Callable[[Any], Tensor] | None,
    inputs: Tensor,
    with_gradient: bool,
    retain_graph: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (N,) loss and margin of `forward(inputs)`, and the loss's gradient.

    Without `compute_margin` the margin is -1, and a gradient that is not requested has no columns.
    """
    inputs = inputs.detach().requires_grad_(with_gradient)
    with torch.set_grad_enabled(with_gradient):
        loss, gradient = compute_loss(output := forward(inputs)), inputs.detach()[:, :0]
        if with_gradient:
            [gradient] = torch.autograd.grad(
                loss.sum(), inputs, retain_graph=retain_graph, materialize_grads=True
            )
    with torch.no_grad():
        margin = compute_margin(output) if compute_margin else torch.full_like(loss, -1)
    return loss.detach(), margin, gradient


def ensure_differentiable(output: Any, inputs: Tensor) -> Any:
    """Return `output`, with a zero gradient if the model has detached it from `inputs`."""
    if inputs.requires_grad and torch.is_grad_enabled() and not _has_gradient(output):
        output = attach_zero_gradient(output, inputs)
        if not _has_gradient(output):
            raise Violation("the model's output has no gradient; check for detach or no_grad")
    return output


def _has_gradient(output: Any) -> bool:
    return any(tensor.requires_grad for tensor in list_tensors(output))
