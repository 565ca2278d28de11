"""Proves that linear functions of the output exceed a threshold: by optimized slopes, then with
hull cuts, and then by branch and bound on the signs of ReLUs."""

import torch
from torch import Tensor

from harness_bounds.dual_solver import DualSolver, Solution
from harness_bounds.propagation import LinearBounds, find_unstable
from harness_bounds.reduced_problem import Layer, Objective, ReducedProblem

_MAX_VALUES = 2**25  # in the reduced problem's matrices, and in the pending subproblems
# The iterations and the learning rate of each kind of optimization.
_ROOT, _NEURONS, _BRANCH = (30, 0.25), (10, 0.3), (16, 0.15)
_TIGHTENED_NEURONS = 24  # per layer
_BATCH_SIZE = 8  # of subproblems that are split at once


def prove_margins(bounds: LinearBounds, margins: Tensor, threshold: float, branches: int) -> bool:
    """Whether each row of `margins`, (R, outputs), is shown to exceed `threshold`.

    branches: the most subproblems to bound, over all rows.
    """
    graph = bounds.graph
    count = sum(len(find_unstable(*bounds.intervals[relu.sources[0]])) for relu in graph.relus)
    if not 0 < count * (count + graph.input.size) <= _MAX_VALUES:
        return False
    problem = ReducedProblem(bounds)
    objective = problem.create_objective(margins)
    root = DualSolver(problem, objective).optimize(*_ROOT)
    if (is_proved := root.bound > threshold).all():
        return True
    for layer in problem.layers[1:]:
        _tighten_neurons(problem, layer, root.losses[~is_proved].amax(0)[layer.neurons])
    for row in root.bound.argsort().tolist():  # a failure is then likely to come first
        if not is_proved[row]:
            single = Objective(*(column[row, None] for column in objective))
            # An L2 ball has no vertices, where the cuts gain.
            solver = DualSolver(problem, single, has_cuts=problem.region.radius is None)
            start = solver.optimize(*_ROOT, root.parameters[row, None])
            if (branches := _branch(solver, start, threshold, branches)) < 0:
                return False
    return True


def _tighten_neurons(problem: ReducedProblem, layer: Layer, losses: Tensor) -> None:
    """Optimize the bounds of the ReLUs of `layer` that have the largest `losses`."""
    indices = losses.argsort(descending=True, stable=True)[:_TIGHTENED_NEURONS]
    weight, neurons = layer.weight[indices], layer.neurons.start + indices
    centers = problem.centers[neurons]
    objective = Objective(torch.cat([weight, -weight]), torch.cat([centers, -centers]))
    lower, negated_upper = DualSolver(problem, objective).optimize(*_NEURONS).bound.chunk(2)
    problem.lower[neurons] = problem.lower[neurons].maximum(lower)
    problem.upper[neurons] = problem.upper[neurons].minimum(-negated_upper)


def _branch(solver: DualSolver, root: Solution, threshold: float, branches: int) -> int:
    """Return how many of `branches` remain after the proof, or -1 if there is none.

    Each subproblem splits the ReLU whose chord costs its bound the most.
    """
    pending = _select_open(root, threshold)
    while count := len(pending.bound):
        can_split = (pending.losses.amax(1) > 0).all()
        if 2 * count > branches or pending.parameters.numel() > _MAX_VALUES or not can_split:
            return -1
        _, parameters, splits, losses = (torch.cat([c[:_BATCH_SIZE]] * 2) for c in pending)
        rows, neurons = torch.arange(len(losses), device=losses.device), losses.argmax(1)
        splits[rows, neurons] = torch.where(rows < len(rows) // 2, 1.0, -1.0)
        parameters[rows, :, neurons] = 0
        children = _select_open(solver.optimize(*_BRANCH, parameters, splits), threshold)
        pairs = zip(pending, children, strict=True)
        pending = Solution(*(torch.cat([old[_BATCH_SIZE:], new]) for old, new in pairs))
        branches -= len(rows)
    return branches


def _select_open(solution: Solution, threshold: float) -> Solution:
    is_open = ~(solution.bound > threshold)  # also if it is NaN
    return Solution(*(column[is_open] for column in solution))
