"""One sample's network with only its unstable ReLUs.

Stable ReLUs are linear, so they merge into matrices. The variables are the offsets from the
region's center of the input, and then of the unstable ReLUs' outputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from harness_bounds.nodes import Monotone, Node
from harness_bounds.propagation import (
    LinearBounds,
    find_unstable,
    propagate_backward,
    split_one_hot,
)


class Objective(NamedTuple):
    coefficients: Tensor  # (R or 1, size)
    constant: Tensor  # (R or 1,)


class Layer(NamedTuple):
    neurons: slice  # among the unstable ReLUs
    weight: Tensor  # (its ReLUs, the input and the earlier ReLUs)


class ReducedProblem:
    def __init__(self, bounds: LinearBounds) -> None:
        self._bounds, graph = bounds, bounds.graph
        self.region, self.input_size = bounds.region, graph.input.size
        self._unstable: dict[Node, Tensor] = {
            n: find_unstable(*bounds.intervals[n.sources[0]]) for n in graph.relus
        }
        self._columns: dict[Node, slice] = {}
        self.size, self.layers = self.input_size, list[Layer]()
        columns: list[list[Tensor]] = []
        for relu, indices in self._unstable.items():
            [source] = relu.sources
            values = *bounds.intervals[source], bounds.centers[source]
            columns.append([item[0, indices] for item in values])
            if len(indices):
                groups = split_one_hot(graph, source, indices, torch.ones_like(indices).float())
                weight = torch.cat([self._reduce_rows(source, rows) for rows in groups])
                start = self.size - self.input_size
                self.layers.append(Layer(slice(start, start + len(indices)), weight))
                self._columns[relu] = slice(self.size, self.size + len(indices))
                self.size += len(indices)
        self.lower, self.upper, self.centers = map(torch.cat, zip(*columns, strict=True))

    def _reduce_rows(self, start: Node, rows: Tensor) -> Tensor:
        """Rewrite linear functions (1, R, size) of `start` over the variables defined so far."""
        result = rows.new_zeros(rows.shape[1], self.size)

        def extract_unstable(node: Node, coefficients: Tensor) -> Tensor:
            if isinstance(node, Monotone):
                return coefficients
            if node in self._columns:
                result[:, self._columns[node]] = coefficients[0][:, self._unstable[node]]
            return coefficients * (self._bounds.intervals[node.sources[0]][0] >= 0)

        remainder = propagate_backward(self._bounds.graph, start, rows, extract_unstable)
        assert remainder is not None
        result[:, : self.input_size] = remainder[0]
        return result

    def create_objective(self, coefficients: Tensor) -> Objective:
        """coefficients: (R, outputs), linear functions of the network's output."""
        output = self._bounds.graph.output
        constant = coefficients @ self._bounds.centers[output][0]
        return Objective(self._reduce_rows(output, coefficients[None]), constant)

    def get_box(self) -> tuple[Tensor, Tensor]:
        """Return the center and the half-width of each variable's interval."""
        lower = torch.cat([self.region.low[0, 0], self.lower.relu() - self.centers.relu()])
        upper = torch.cat([self.region.high[0, 0], self.upper.relu() - self.centers.relu()])
        return (upper + lower) / 2, (upper - lower) / 2
