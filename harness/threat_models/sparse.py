"""The L1 and L0 threat models, with exact projections inside the [0, 1] box."""

import torch
from torch import Tensor

from harness.errors import BadInput
from harness.threat_models.threat_model import ThreatModel

IMAGE_DIMS = (-3, -2, -1)
_BISECTION_STEPS = 20
# The change of the value with the largest gradient. Long steps let a pixel replace a saturated one.
_L1_STEP_SIZE, _L0_STEP_SIZE = 4, 32


def _sum_images(values: Tensor) -> Tensor:
    return values.sum(IMAGE_DIMS, keepdim=True)


def _project_l1(inputs: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
    """Soft-threshold the perturbation and clip it to the box (Croce and Hein 2021, section 3).

    Its norm is piecewise linear in the threshold, so bisection ends with a linear interpolation.
    """
    delta = inputs - clean
    sizes, limits = delta.abs(), (inputs.clamp(0, 1) - clean).abs_()
    zero, buffer = sizes.new_zeros(()), torch.empty_like(sizes)

    def shrink(threshold: Tensor) -> Tensor:
        return torch.sub(sizes, threshold, out=buffer).clamp_(zero, limits)

    high = sizes.amax(IMAGE_DIMS, keepdim=True)
    low = torch.zeros_like(high)
    for _ in range(_BISECTION_STEPS):
        is_feasible = _sum_images(shrink(middle := (low + high) / 2)) <= eps
        low, high = low.where(is_feasible, middle), middle.where(is_feasible, high)
    inner, outer = shrink(high).clone(), shrink(low)
    inner_norm, outer_norm = _sum_images(inner), _sum_images(outer)
    weight = ((eps - inner_norm) / (outer_norm - inner_norm)).nan_to_num(1).clamp_(0, 1)
    return torch.addcmul(clean, delta.sign_(), inner.lerp_(outer, weight)).clamp_(0, 1)


def compute_pixel_gains(inputs: Tensor, clean: Tensor) -> Tensor:
    """Return by how much each pixel's clipped values reduce the squared distance to `inputs`."""
    change = inputs.clamp(0, 1) - clean
    return (change * (2 * (inputs - clean) - change)).sum(-3, keepdim=True)


def _project_l0(inputs: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
    """Keep the pixels whose clipped values bring the result nearest to `inputs`."""
    gains = compute_pixel_gains(inputs, clean)
    order = gains.flatten(-2).argsort(dim=-1, descending=True, stable=True)
    positions = torch.arange(order.shape[-1], device=order.device).expand_as(order)
    ranks = torch.empty_like(order).scatter_(-1, order, positions).view_as(gains)
    return inputs.clamp(0, 1).where(ranks + 1 <= eps, clean)


def _count_pixels(delta: Tensor) -> Tensor:
    return _sum_images((delta != 0).any(-3, keepdim=True)).to(delta)


def _check_pixel_count(eps: float) -> None:
    if eps % 1:
        raise BadInput(f"eps counts pixels in l0, so it must be an integer, not {eps:g}")


def _scale_gradient(gradient: Tensor, size: Tensor | float) -> Tensor:
    largest = gradient.abs().amax(IMAGE_DIMS, keepdim=True).clamp_min(torch.finfo().tiny)
    return gradient / largest * size


L1 = ThreatModel(
    lambda delta: _sum_images(delta.abs()),
    _project_l1,
    lambda gradient, eps: _scale_gradient(gradient, _L1_STEP_SIZE * eps.clamp_max(1)),
)
L0 = ThreatModel(
    _count_pixels,
    _project_l0,
    lambda gradient, eps: _scale_gradient(gradient, _L0_STEP_SIZE),
    _check_pixel_count,
)
