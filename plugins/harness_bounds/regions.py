"""The inputs that a certificate covers: an Lp ball, intersected with [0, 1]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness import Norm
from harness_bounds.nodes import Interval, flatten_rows

EXACT_ITERATIONS = 8
_MAX_GROWTH, _MIN_NORM = 100, 1e-12


@dataclass(frozen=True)
class Region:
    """B regions. Offsets from `center`, (B, size), are between `low` and `high`, (B, 1, size)."""

    center: Tensor
    low: Tensor
    high: Tensor
    radius: Tensor | None  # (B, 1, 1): the limit on the offset's L2 norm

    @classmethod
    def from_ball(cls, inputs: Tensor, eps: Tensor | float, norm: Norm) -> "Region":
        clean = flatten_rows(inputs[:, None])
        radius = torch.as_tensor(eps).to(clean).reshape(-1, 1)
        lower, upper = (clean - radius).clamp_min(0), (clean + radius).clamp_max(1)
        if norm == "l2":
            return cls(clean, (lower - clean)[:, None], (upper - clean)[:, None], radius[:, None])
        half_width = (upper - lower)[:, None] / 2
        return cls((lower + upper) / 2, -half_width, half_width, None)

    @property
    def interval(self) -> Interval:
        return self.center + self.low[:, 0], self.center + self.high[:, 0]

    def minimize(self, coefficients: Tensor, iterations: int = EXACT_ITERATIONS) -> Tensor:
        """Return a lower bound on `coefficients` (B, R, size) times the offset, shape (B, R)."""
        if self.radius is None:
            return (coefficients.abs() @ self.low.mT)[..., 0]
        return self.find_minimizer(coefficients, iterations)[0]

    def find_minimizer(self, coefficients: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
        """Return the bound of `minimize`, and the offset that attains it.

        In L2 it is the Lagrangian dual of the norm constraint, which is a valid bound for any
        multiplier. Each iteration solves for the multiplier, given the offsets that [0, 1] clips.
        """
        if self.radius is None:
            offset = coefficients.sign().mul_(self.low)
            return (coefficients * offset).sum(-1), offset
        squared_radius = self.radius.square()
        step = self.radius / coefficients.norm(dim=-1, keepdim=True).clamp_min(_MIN_NORM)
        for iteration in range(iterations + 1):
            offset = (unclipped := -step * coefficients).clamp(self.low, self.high)
            slack = squared_radius - (squares := offset.square()).sum(-1, keepdim=True)
            if iteration < iterations:
                free = squares.where(offset == unclipped, 0).sum(-1, keepdim=True)
                step = step * (1 + slack / free).sqrt().nan_to_num(1).clamp(1, _MAX_GROWTH)
        return (coefficients * offset).sum(-1) - (slack / (2 * step))[..., 0], offset
