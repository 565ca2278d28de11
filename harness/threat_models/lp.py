"""Norms, steps, projections and 8-bit rounding, for the threat model that `norm` names.

Each view of a sample has a separate budget.
"""

from typing import Literal

import torch
from torch import Tensor

from harness.errors import BadInput
from harness.threat_models.patch import PATCH, PATCH_NORM
from harness.threat_models.sparse import IMAGE_DIMS, L0, L1
from harness.threat_models.threat_model import NormName, ThreatModel

_TOLERANCE = 1e-4  # in 8-bit levels: 8/255 in float32 may be slightly less than eight levels
_BISECTION_STEPS = 14
Norm = Literal["linf", "l2"]
DENSE_NORMS = ("linf", "l2")
_MIN_NORM = 1e-12
_THREAT_MODELS = {"l1": L1, "l0": L0, PATCH_NORM: PATCH}


def _get_threat_model(norm: str) -> ThreatModel:
    if isinstance(norm, NormName) and isinstance(norm.threat_model, ThreatModel):
        return norm.threat_model
    if norm not in _THREAT_MODELS:
        names = ", ".join([*DENSE_NORMS, *_THREAT_MODELS])
        raise BadInput(f"unknown norm '{norm}'; give {names} or the attack's own `norm`")
    return _THREAT_MODELS[norm]


def magnitude(delta: Tensor, norm: str) -> Tensor:
    """Return the norm of each image in `delta`: (..., C, H, W) -> (..., 1, 1, 1)."""
    if norm == "l2":
        return torch.linalg.vector_norm(delta, dim=IMAGE_DIMS, keepdim=True)
    if norm == "linf":
        return delta.abs().amax(IMAGE_DIMS, keepdim=True)
    return _get_threat_model(norm).measure(delta)


def step_inputs(inputs: Tensor, gradient: Tensor, size: Tensor, eps: Tensor, norm: str) -> Tensor:
    """Return `inputs` after an ascent step of `size`, in the unit of `eps`, before projection."""
    if norm in DENSE_NORMS:
        direction = steepest(gradient, norm)
        return torch.addcmul(inputs, direction, size, out=direction)
    step = _get_threat_model(norm).step(steepest(gradient, "l2"), eps)
    return torch.addcmul(inputs, step, size / eps.clamp_min(_MIN_NORM))


def steepest(gradient: Tensor, norm: str) -> Tensor:
    """Return the steepest ascent direction in linf or l2; zero where `gradient` is zero or NaN."""
    if norm not in DENSE_NORMS:
        raise BadInput(f"steepest supports linf and l2, not {norm}; use step_inputs")
    if norm == "linf":
        return gradient.sign()
    length = magnitude(gradient, "l2")
    if not (gradient.is_cpu and ((length > _MIN_NORM) & length.isfinite()).all()):
        # Squares of a confident model's gradient underflow, though its direction is still valid.
        # An accelerator always rescales, since the check would wait for it.
        gradient = gradient.nan_to_num(0.0)
        gradient = gradient / magnitude(gradient, "linf").clamp_min(torch.finfo().tiny)
        length = magnitude(gradient, "l2").clamp_min(_MIN_NORM)
    return gradient / length


def project(inputs: Tensor, clean: Tensor, eps: Tensor, norm: str) -> Tensor:
    """Project `inputs` onto the ball of radius `eps` around `clean`, within [0, 1]."""
    if norm not in DENSE_NORMS:
        return _get_threat_model(norm).project(inputs, clean, eps)
    if norm == "linf":
        return inputs.clamp(*get_box_bounds(clean, eps))
    delta = inputs - clean
    scale = (eps / magnitude(delta, "l2").clamp_min(_MIN_NORM)).clamp_max(1)
    return torch.addcmul(clean, delta, scale).clamp_(0, 1)


def get_box_bounds(clean: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lower and upper bound of each pixel under an L-infinity budget."""
    return (clean - eps).clamp_min_(0), (clean + eps).clamp_max_(1)


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Reshape (N,) `values` to (N, 1, ..., 1), to broadcast against the batch `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


def round_to_8_bits(inputs: Tensor, clean: Tensor, eps: Tensor, norm: str) -> Tensor:
    """Round to multiples of 1/255. A clean image that is not 8-bit itself, such as a resized
    float, is unchanged wherever no such value is within `eps`."""
    if norm not in DENSE_NORMS:  # round toward `clean`, so that no change grows
        levels, is_higher = inputs * 255, inputs > clean
        rounded = (levels + _TOLERANCE).floor().where(is_higher, (levels - _TOLERANCE).ceil()) / 255
        return rounded.where(((rounded > clean) == is_higher) & (inputs != clean), clean)
    if norm == "linf":
        low, high = get_box_bounds(clean, eps)
        low, high = (low * 255 - _TOLERANCE).ceil(), (high * 255 + _TOLERANCE).floor()
        return torch.where(low <= high, (inputs * 255).round().clamp(low, high) / 255, clean)
    # Rounding alone could leave the ball, or erase a dense, small perturbation. So bisect for the
    # largest multiple of the perturbation that is within `eps` after rounding.
    delta = inputs - clean
    low = torch.zeros_like(magnitude(delta, "l2"))
    high = torch.maximum(2 * eps / magnitude(delta, "l2"), 4 / 255 / magnitude(delta, "linf"))
    high = high.nan_to_num(0, 0)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_feasible = magnitude(_add_and_round(clean, delta, middle) - clean, "l2") <= eps
        low, high = middle.where(is_feasible, low), high.where(is_feasible, middle)
    best = _add_and_round(clean, delta, low)
    return best.where(magnitude(best - clean, "l2") <= eps, clean)


def _add_and_round(clean: Tensor, delta: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(clean, delta, scale).clamp_(0, 1).mul_(255).round_().div_(255)
