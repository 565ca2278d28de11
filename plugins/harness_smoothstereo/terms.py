"""The loss terms of section III. Each norm is a per-sample mean absolute value of a feature."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from harness import Features


class Linearization:
    """Features f at a clean input x, and Jacobian-vector products (JVPs) J delta at x.

    The backward pass is the linear map u -> J^T u, so differentiating it gives delta -> J delta.
    One clean pass thus serves any number of deltas, and the JVPs are differentiable in delta and in
    the weights. Forward mode would repeat the clean pass for each delta, and `grid_sample` does not
    support it.
    """

    def __init__(self, features: Callable[[Tensor], Features], clean: Tensor) -> None:
        clean = clean.detach().requires_grad_()
        with torch.enable_grad():
            self.clean = features(clean)
            values = [value for role in self.clean.values() for value in role]
            self._cotangents = [torch.zeros_like(value, requires_grad=True) for value in values]
            [self._vjp] = torch.autograd.grad(values, clean, self._cotangents, create_graph=True)

    def compute_jvps(self, delta: Tensor) -> Features:
        jvps = torch.autograd.grad(
            self._vjp,
            self._cotangents,
            delta,
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            materialize_grads=True,
        )
        iterator = iter(jvps)
        return {role: [next(iterator) for _ in values] for role, values in self.clean.items()}


def compute_remainder_loss(
    perturbed: Features, clean: Features, jvps: Features, weights: Mapping[str, float]
) -> Tensor:
    """L_h of eq. 18: the sum of h = |f(x + delta) - f(x) - J delta| over the three features."""
    return _sum_norms(_subtract_features(_subtract_features(perturbed, clean), jvps), weights)


def compute_gradient_loss(jvps: Features, weights: Mapping[str, float]) -> Tensor:
    """L_grad of eq. 19: the sum of |J delta| over the three features."""
    return _sum_norms(jvps, weights)


def compute_branch_loss(perturbed: Features, clean: Features, margin: float) -> Tensor:
    """L_b of eqs. 8 and 9: the change in the distance between the two views' features."""

    def compute_distance(features: Features) -> Tensor:
        pairs = zip(features["left"], features["right"], strict=True)
        return compute_norm([left - right + margin for left, right in pairs])

    return (compute_distance(perturbed) - compute_distance(clean)).abs()


def compute_fusion_loss(perturbed: Features, clean: Features) -> Tensor:
    """L_m of eq. 10: the change in the fused features."""
    return compute_norm([a - b for a, b in zip(perturbed["fused"], clean["fused"], strict=True)])


def compute_norm(tensors: list[Tensor]) -> Tensor:
    """Return the (N,) mean absolute value. The scales of a pyramid are treated as one feature."""
    sums = [tensor.abs().sum(list(range(1, tensor.dim()))) for tensor in tensors]
    return torch.stack(sums).sum(0) / sum(tensor[0].numel() for tensor in tensors)


def _subtract_features(first: Features, second: Features) -> Features:
    return {r: [a - b for a, b in zip(first[r], second[r], strict=True)] for r in first}


def _sum_norms(features: Features, weights: Mapping[str, float]) -> Tensor:
    terms = [weights.get(role, 1) * compute_norm(values) for role, values in features.items()]
    return torch.stack(terms).sum(0)
