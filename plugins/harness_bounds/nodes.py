"""The nodes of a piecewise linear network. ReLU is the only nonlinear one.

A node's values are flat, (M, size), for M inputs. Feature maps are flattened channels-last, which
is the faster layout for convolutions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Shape = tuple[int, ...]  # of one input's tensor, including its batch dimension of 1
Interval = tuple[Tensor, Tensor]


def flatten_rows(values: Tensor) -> Tensor:
    """(M, *shape) -> (M, size)."""
    return (values.movedim(2, -1) if values.dim() == 5 else values).reshape(len(values), -1)


def unflatten_rows(values: Tensor, shape: Shape) -> Tensor:
    """(M, size) -> (M, *shape)."""
    if len(shape) != 4:
        return values.reshape(len(values), *shape)
    return values.reshape(len(values), shape[0], *shape[2:], shape[1]).movedim(-1, 2)


class Node:
    """The base class is the network's input."""

    def __init__(self, shape: Sequence[int], *sources: "Node") -> None:
        self.shape, self.sources, self.size = tuple(shape), sources, math.prod(shape)

    def apply(self, *values: Tensor) -> Tensor:
        """Return the node's values, from those of its sources."""
        raise NotImplementedError

    def bound(self, *intervals: Interval) -> Interval:
        """Return the node's bounds, from those of its sources. The default assumes monotonicity."""
        lower, upper = zip(*intervals, strict=True)
        return self.apply(*lower), self.apply(*upper)

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        """Multiply (M, size) `coefficients` by the Jacobian of each source, if it is constant."""
        raise NotImplementedError


class ReLU(Node):
    def apply(self, *values: Tensor) -> Tensor:
        return values[0].relu()


class Sum(Node):
    def apply(self, *values: Tensor) -> Tensor:
        return sum(values[1:], values[0])

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        return [coefficients] * len(self.sources)


class Monotone(Node):
    """Equals `expansion`, which computes an increasing `function` of `arguments` with ReLUs.

    Linear bounds pass through `expansion`, and intervals through `function`, where they are exact.
    """

    def __init__(self, expansion: Node, function: Callable[..., Tensor], *arguments: Node) -> None:
        super().__init__(expansion.shape, expansion, *arguments)
        self._function = function

    def apply(self, *values: Tensor) -> Tensor:
        return self._function(*values[1:])


class NonnegativeMap(Node):
    """A linear `function` with nonnegative coefficients, such as slicing or average pooling."""

    def __init__(self, shape: Shape, source: Node, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(shape, source)
        self._function = torch.vmap(function)

    def apply(self, *values: Tensor) -> Tensor:
        return flatten_rows(self._function(unflatten_rows(values[0], self.sources[0].shape)))

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        origin = coefficients.new_zeros(len(coefficients), self.sources[0].size)
        return torch.func.vjp(self.apply, origin)[1](coefficients)


class Weighted(Node):
    """A map that is linear in its input and in `weight`, plus a flat `bias`."""

    def __init__(self, shape: Shape, source: Node, weight: Tensor, bias: Tensor) -> None:
        super().__init__(shape, source)
        self.weight, self.bias = weight, flatten_rows(bias.expand(shape)[None])

    def multiply(self, values: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def apply(self, *values: Tensor) -> Tensor:
        return self.multiply(values[0], self.weight.to(values[0].dtype)) + self.bias

    def bound(self, *intervals: Interval) -> Interval:
        lower, upper = intervals[0]
        center = self.apply((upper + lower) / 2)
        radius = self.multiply((upper - lower) / 2, self.weight.abs())
        return center - radius, center + radius


class Scale(Weighted):
    """Elementwise; `weight` broadcasts against the source."""

    def __init__(self, source: Node, weight: Tensor, bias: Tensor) -> None:
        super().__init__(
            source.shape, source, flatten_rows(weight.expand(source.shape)[None]), bias
        )
        if isinstance(source, Scale):
            self.sources, self.bias = source.sources, self.weight * source.bias + self.bias
            self.weight = self.weight * source.weight

    def multiply(self, values: Tensor, weight: Tensor) -> Tensor:
        return values * weight

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        return [coefficients * self.weight]


class Linear(Weighted):
    """The product of a two-dimensional source and `weight`, (inputs, outputs)."""

    def multiply(self, values: Tensor, weight: Tensor) -> Tensor:
        return (values.reshape(-1, len(weight)) @ weight).view(len(values), -1)

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        return [self.multiply(coefficients, self.weight.T)]


class Convolution(Weighted):
    def __init__(
        self, shape: Shape, source: Node, weight: Tensor, bias: Tensor, **geometry: Any
    ) -> None:
        """geometry: `stride`, `padding`, `dilation` and `groups`."""
        super().__init__(shape, source, weight, bias)
        self._geometry = geometry

    def multiply(self, values: Tensor, weight: Tensor) -> Tensor:
        maps = F.conv2d(_to_maps(values, self.sources[0].shape), weight, **self._geometry)
        return maps.movedim(1, -1).reshape(len(values), -1)

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        geometry, input_shape = self._geometry, self.sources[0].shape
        output_padding = [
            input_shape[2 + axis]
            + 2 * geometry["padding"][axis]
            - geometry["stride"][axis] * (self.shape[2 + axis] - 1)
            - geometry["dilation"][axis] * (self.weight.shape[2 + axis] - 1)
            - 1
            for axis in range(2)
        ]
        maps = _to_maps(coefficients, self.shape)
        maps = F.conv_transpose2d(maps, self.weight, output_padding=output_padding, **geometry)
        return [maps.movedim(1, -1).reshape(len(coefficients), -1)]


def _to_maps(values: Tensor, shape: Shape) -> Tensor:
    return values.reshape(-1, *shape[2:], shape[1]).movedim(-1, 1)


class Graph:
    def __init__(self, nodes: Sequence[Node]) -> None:
        """nodes: in topological order, from the input to the output."""
        self.nodes, self.input, self.output = nodes, nodes[0], nodes[-1]
        self.relus = [node for node in self.nodes if isinstance(node, ReLU)]

    def evaluate(self, inputs: Tensor) -> dict[Node, Tensor]:
        """Return the values of every node, for flat `inputs` of any floating-point dtype."""
        values = {self.input: inputs}
        for node in self.nodes[1:]:
            values[node] = node.apply(*(values[source] for source in node.sources))
        return values
