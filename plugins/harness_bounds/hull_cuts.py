"""Upper bounds on ReLUs that depend on each of their inputs, not only on the weighted sum.

For z = w.v + b over a box with center m and half-widths r, and any s in [0, 1] per input,

    relu(z) <= (s w).(v - m) + max(s.|w r|, z(m) + (1 - s).|w r|),

since the right side is at least 0 and at least z. These planes form the convex hull of the ReLU
over the box (Anderson et al. 2020). Unlike the chord, they can be exact at the box's vertices,
which is where a linear bound in L-infinity has its minimum.
"""

import torch
from torch import Tensor


class HullCuts:
    """One plane, `matrix` @ v + `intercept`, for each ReLU of a layer.

    `fractions` has the s of each nonzero weight. Call `update_planes` after changing it.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor, box: tuple[Tensor, Tensor], slope: Tensor
    ) -> None:
        """box: m and r. slope: the initial s of each ReLU."""
        self._center, half_width = (item[: weight.shape[1]] for item in box)
        self._rows, columns = weight.nonzero().T
        self._indices = self._rows * weight.shape[1] + columns
        self._weights = weight.flatten()[self._indices]
        self._spans = self._weights.abs() * half_width[columns]
        self._counts = (weight != 0).sum(1)
        self._maximum = bias + weight @ self._center + self._sum_rows(self._spans)
        self.fractions, self.matrix = slope[self._rows], torch.zeros_like(weight)
        self.update_planes()

    def _sum_rows(self, values: Tensor) -> Tensor:
        return torch.segment_reduce(values, "sum", lengths=self._counts, unsafe=True, initial=0)

    def update_planes(self) -> None:
        self.matrix.view(-1).scatter_(0, self._indices, self.fractions.clamp_(0, 1) * self._weights)
        inactive = self._sum_rows(self.fractions * self._spans)
        active = self._maximum - inactive
        self._intercept_slope = (inactive - active).sign()
        self.intercept = inactive.maximum(active) - self.matrix @ self._center

    def set_gradient(self, coefficients: Tensor, points: Tensor) -> None:
        """Differentiate the sum of `coefficients` (R, ReLUs) times the planes at `points`."""
        products = (
            (coefficients.T @ (points - self._center)).view(-1).index_select(0, self._indices)
        )
        slopes = (coefficients.sum(0) * self._intercept_slope).index_select(0, self._rows)
        self.fractions.grad = products.mul_(self._weights).addcmul_(slopes, self._spans)
