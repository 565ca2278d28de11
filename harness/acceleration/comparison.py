"""Compares two implementations of a function from inputs to (N, classes) logits."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness.utils.device import measure_seconds

Predict = Callable[[Tensor], Tensor]


class Response(NamedTuple):
    logits: Tensor
    gradient: Tensor  # of a fixed weighted sum of the logits


@torch.enable_grad()
def compute_response(predict: Predict, inputs: Tensor) -> Response:
    logits = predict(inputs := inputs.detach().requires_grad_())
    # Non-uniform weights, since an unweighted sum of probabilities has zero gradient.
    weights = torch.arange(1, logits.shape[1] + 1, device=logits.device).sin()
    [gradient] = torch.autograd.grad((logits * weights).sum(), inputs)
    return Response(logits.detach().float(), gradient)


def check_response(
    expected: Response, actual: Response, max_logit_error: float, min_cosine: float
) -> None:
    """Raise `ValueError` unless each row's logit error is within `max_logit_error` of the range of
    its logits, and the gradients have a cosine similarity of `min_cosine`."""
    errors = (expected.logits - actual.logits).abs().amax(1)
    ranges = expected.logits.amax(1) - expected.logits.amin(1)
    if not (errors <= max_logit_error * ranges).all():
        raise ValueError(f"relative logit error is {(errors / ranges).max():g}")
    first, second = (item.gradient.flatten(1) for item in (expected, actual))
    scale = first.abs().amax(1, True)  # the squares of a small gradient would underflow
    cosine = torch.cosine_similarity(first / scale, second / scale).min()
    if not cosine >= min_cosine:
        raise ValueError(f"cosine similarity of the gradients is {cosine:g}, limit={min_cosine}")


def check_speedup(slow: Predict, fast: Predict, inputs: Tensor, min_speedup: float) -> None:
    """Raise `ValueError` unless a gradient of `fast` on `inputs` is `min_speedup` times as fast."""
    before, after = (
        measure_seconds(partial(compute_response, f, inputs), inputs.device) for f in (slow, fast)
    )
    if before < min_speedup * after:
        raise ValueError(f"the speedup is {before / after:.2f}, minimum={min_speedup}")
