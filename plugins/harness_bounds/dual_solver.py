"""Maximizes the Lagrangian dual of a reduced problem's linear relaxation.

Any parameters in their ranges give a valid lower bound. They are the slopes of the ReLUs' lower
lines (alpha; Xu et al. 2021), the multipliers of split constraints (beta; Wang et al. 2021), and
the weight of each ReLU's hull cut against its chord. The gradient comes from a forward pass of the
bound's minimizer, without autograd.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from harness_bounds.hull_cuts import HullCuts
from harness_bounds.propagation import compute_upper_line
from harness_bounds.reduced_problem import Objective, ReducedProblem

_L2_ITERATIONS = 2
_BETAS, _FINAL_RATE = (0.7, 0.95), 0.1


class Solution(NamedTuple):
    """Each field has a row for each of R objectives or subproblems."""

    bound: Tensor
    parameters: Tensor  # (R, 2, ReLUs): the slope, or if split the multiplier; the cut's weight
    splits: Tensor  # (R, ReLUs): 1 if constrained to be active, -1 if inactive, otherwise 0
    losses: Tensor  # (R, ReLUs): what the intercept of each chord subtracts from the bound


class DualSolver:
    def __init__(
        self, problem: ReducedProblem, objective: Objective, has_cuts: bool = False
    ) -> None:
        """has_cuts: all rows share them, so the rows should be subproblems of one objective."""
        self._problem, self._objective = problem, objective
        count = objective.coefficients.shape[1] - problem.input_size
        self._layers = [layer for layer in problem.layers if layer.neurons.stop <= count]
        self._centers, lower, upper = (
            v[:count] for v in (problem.centers, problem.lower, problem.upper)
        )
        self._chord = compute_upper_line(lower, upper)
        self._is_unstable = (lower < 0) & (upper > 0)
        self._cuts = [
            HullCuts(weight, self._centers[neurons], problem.get_box(), self._chord[0][neurons])
            for neurons, weight in (self._layers if has_cuts else [])
        ]

    def optimize(
        self,
        iterations: int,
        rate: float,
        parameters: Tensor | None = None,
        splits: Tensor | None = None,
    ) -> Solution:
        """Run Adam, with a decaying learning rate, from `parameters` or from the chords' slopes."""
        if parameters is None:
            parameters = F.pad(
                self._chord[0].repeat(len(self._objective.constant), 1, 1), (0, 0, 0, 1)
            )
        parameters = parameters.clone()
        splits = torch.zeros_like(parameters[:, 0]) if splits is None else splits
        variables = [parameters, *(cuts.fractions for cuts in self._cuts)]
        optimizer = torch.optim.Adam(variables, rate, _BETAS, 1e-12, maximize=True, fused=True)
        maximum = torch.where(splits == 0, 1, torch.inf)[:, None]
        best, losses = self._evaluate_dual(parameters, splits)
        for iteration in range(iterations):
            optimizer.param_groups[0]["lr"] = rate * _FINAL_RATE ** (iteration / iterations)
            optimizer.step()
            parameters.clamp_min_(0).clamp_max_(maximum)
            for cuts in self._cuts:
                cuts.update_planes()
            bound, losses = self._evaluate_dual(parameters, splits)
            best = best.maximum(bound)
        return Solution(best, parameters, splits, losses)

    def _evaluate_dual(self, parameters: Tensor, splits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bounds and the losses, and set the variables' gradients."""
        offset, centers, objective = self._problem.input_size, self._centers, self._objective
        is_free = self._is_unstable & (splits == 0)
        chord_slope = self._chord[0].where(splits == 0, splits.relu())
        chord_intercept = self._chord[1] * is_free
        rows = objective.coefficients.expand(len(splits), -1).clone()
        weights = rows[:, offset:]  # of the ReLUs' outputs; final once the later layers are done
        slopes, cut_fractions = torch.empty_like(splits), torch.empty_like(splits)
        bound = objective.constant
        for index, (neurons, matrix) in reversed(list(enumerate(self._layers))):
            weight, (first, second) = weights[:, neurons], parameters[..., neurons].unbind(1)
            is_upper = weight < 0
            cut_fractions[:, neurons] = fraction = second * (is_free[:, neurons] & is_upper)
            is_lower = is_free[:, neurons] & ~is_upper
            slopes[:, neurons] = first.where(is_lower, chord_slope[:, neurons] * (1 - fraction))
            factors = weight * slopes[:, neurons] - first * splits[:, neurons] * weight.abs()
            rows[:, : matrix.shape[1]].addmm_(factors, matrix)
            bound = bound + factors @ centers[neurons]
            if self._cuts:
                rows[:, : matrix.shape[1]].addmm_(weight * fraction, self._cuts[index].matrix)
                bound = bound + (weight * fraction) @ self._cuts[index].intercept
        shifts = chord_intercept * (weights < 0) * (1 - cut_fractions) - centers.relu()
        minimum, minimizer = self._problem.region.find_minimizer(
            rows[None, :, :offset], _L2_ITERATIONS
        )
        bound = bound + minimum[0] + (weights * shifts).sum(1)

        point, upper_weights = (
            F.pad(minimizer[0], (0, len(centers))),
            weights.clamp_max(0) * is_free,
        )
        preactivations, cut_excess = torch.empty_like(splits), torch.zeros_like(splits)
        for index, (neurons, matrix) in enumerate(self._layers):
            inputs = point[:, : matrix.shape[1]]
            preactivations[:, neurons] = values = torch.addmm(centers[neurons], inputs, matrix.T)
            outputs = shifts[:, neurons].addcmul(slopes[:, neurons], values)
            if self._cuts:
                cuts = self._cuts[index]
                planes = torch.addmm(cuts.intercept, inputs, cuts.matrix.T)
                outputs.addcmul_(cut_fractions[:, neurons], planes)
                chords = chord_intercept[:, neurons].addcmul(chord_slope[:, neurons], values)
                cut_excess[:, neurons] = planes - chords
                # Not scaled by the cut's weight, so that an unused cut improves too.
                cuts.set_gradient(upper_weights[:, neurons], inputs)
            point[:, offset:][:, neurons] = outputs
        first_gradient = preactivations * (weights.relu() * is_free - splits * weights.abs())
        parameters.grad = torch.stack([first_gradient, upper_weights * cut_excess], 1)
        return bound, -upper_weights * chord_intercept
