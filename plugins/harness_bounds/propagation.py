"""Interval bounds (IBP) and backward linear bounds (CROWN) on a graph.

Linear bounds are on offsets from the values at the region's center, so they contain no bias.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from harness_bounds.nodes import Graph, Interval, Monotone, Node, ReLU, Scale, Weighted
from harness_bounds.regions import Region

_MAX_CPU_VALUES, _MAX_ACCELERATOR_VALUES = 2**19, 2**26  # of one node's coefficients

Visitor = Callable[[Node, Tensor], Tensor | None]


def propagate_backward(
    graph: Graph, start: Node, coefficients: Tensor, visit: Visitor
) -> Tensor | None:
    """Rewrite a linear function of `start`, (B, R, size), as one of the input, or None if
    `visit` stops every path.

    visit: (a `ReLU` or `Monotone`, its coefficients) -> those of its first source, or None to stop.
    """
    rows, pending = coefficients.shape[:2], {start: coefficients}
    for node in reversed(graph.nodes[1:]):
        if (current := pending.pop(node, None)) is None:
            continue
        if isinstance(node, ReLU | Monotone):
            results = [] if (result := visit(node, current)) is None else [result]
        else:
            results = [item.unflatten(0, rows) for item in node.transpose(current.flatten(0, 1))]
        for source, result in zip(node.sources, results, strict=False):
            pending[source] = pending[source] + result if source in pending else result
    return pending.get(graph.input)


def create_margins(labels: Tensor, class_count: int) -> Tensor:
    """Return the coefficients of the label's logit minus each logit, (B, classes, classes)."""
    identity = torch.eye(class_count, device=labels.device)
    return identity[labels.long(), None] - identity


def split_one_hot(graph: Graph, node: Node, indices: Tensor, signs: Tensor) -> Iterator[Tensor]:
    """Yield rows (1, R, size) that have `signs` at `indices`, in groups that fit in cache."""
    limit = _MAX_CPU_VALUES if indices.is_cpu else _MAX_ACCELERATOR_VALUES
    size = max(8, limit // max(item.size for item in graph.nodes))
    for group, values in zip(indices.split(size), signs.split(size), strict=True):
        yield values.new_zeros(len(group), node.size).scatter_(1, group[:, None], values[:, None])[
            None
        ]


class IntervalBounds:
    """The bounds of every node over B regions."""

    def __init__(self, graph: Graph, region: Region) -> None:
        self.graph, self.region = graph, region
        self.centers = graph.evaluate(region.center)
        self.intervals = {graph.input: region.interval}
        for node in graph.nodes[1:]:
            if isinstance(node, ReLU):
                self._refine_source(node)
            self.intervals[node] = node.bound(*(self.intervals[item] for item in node.sources))

    def _refine_source(self, relu: ReLU) -> None:
        """Called when all nodes before `relu` have bounds."""

    def bound_output(self, coefficients: Tensor) -> Tensor:
        """Return a lower bound (B, R) on the linear functions `coefficients` of the output.

        They are first merged with the affine layers after the last activations.
        """
        center = _multiply_rows(coefficients, self.centers[self.graph.output])
        return center + self._minimize_offset(self.graph.output, coefficients, {})

    def _minimize_offset(
        self, start: Node, coefficients: Tensor, relaxations: "_Relaxations", *iterations: int
    ) -> Tensor:
        """Return a lower bound (B, R) on linear functions of the offset of `start`.

        The bound passes through the activations in `relaxations`, and takes the others' intervals.
        """
        terms = []

        def visit(node: Node, rows: Tensor) -> Tensor | None:
            if node not in relaxations:
                lower, upper = self.intervals[node]
                terms.append(_multiply_rows(rows, (lower + upper) / 2 - self.centers[node]))
                terms.append(_multiply_rows(rows.abs(), (lower - upper) / 2))
                return None
            if (line := relaxations[node]) is None:
                return rows
            negative = rows.clamp_max(0)
            terms.append(_multiply_rows(rows, line.intercept))
            terms.append(_multiply_rows(negative, line.extra_intercept))
            return negative.mul_(line.extra_slope).addcmul_(rows, line.slope)

        if (remainder := propagate_backward(self.graph, start, coefficients, visit)) is not None:
            terms.append(self.region.minimize(remainder, *iterations))
        return sum(terms[1:], terms[0])


class _Relaxation(NamedTuple):
    """The lower line of a ReLU in offsets, and the upper line minus the lower one."""

    slope: Tensor
    intercept: Tensor
    extra_slope: Tensor
    extra_intercept: Tensor


_Relaxations = dict[Node, _Relaxation | None]  # None for a `Monotone`


def compute_upper_line(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope and intercept of the chord over a ReLU, which is exact for a stable one."""
    low, high = lower.clamp_max(0), upper.clamp_min(0)
    slope = high / (high - low).clamp_min(torch.finfo(lower.dtype).tiny)
    return slope, -low * slope


class LinearBounds(IntervalBounds):
    """CROWN on one region. Neurons that intervals show to be stable are not refined."""

    def __init__(self, graph: Graph, region: Region, is_refined: bool = True) -> None:
        """is_refined: if false, only the first ReLU layer gets linear bounds."""
        self._is_refined = is_refined
        self._relaxations: _Relaxations = {n: None for n in graph.nodes if isinstance(n, Monotone)}
        super().__init__(graph, region)

    def _refine_source(self, relu: ReLU) -> None:
        [source] = relu.sources
        is_exact = self.region.radius is None and _is_single_layer(source)
        if not is_exact and (self._is_refined or relu is self.graph.relus[0]):
            self.intervals[source] = self._tighten_interval(source)
        (lower, upper), center = self.intervals[source], self.centers[source]
        upper_slope, intercept = compute_upper_line(lower, upper)
        slope = (upper_slope > 0.5).to(center)
        extra_slope = upper_slope - slope
        intercepts = slope * center - center.relu(), extra_slope * center + intercept
        self._relaxations[relu] = _Relaxation(slope, intercepts[0], extra_slope, intercepts[1])

    def _tighten_interval(self, node: Node) -> Interval:
        """Tighten the bound that faces zero first. If that makes a neuron stable, the other bound
        has no effect on any relaxation."""
        bounds, center = torch.cat(self.intervals[node]), self.centers[node][0]
        for is_upper in (center < 0, center >= 0):
            if len(indices := find_unstable(*bounds.split(1))):
                sides, signs = is_upper[indices].long(), 1 - 2.0 * is_upper[indices]
                offsets = [
                    self._minimize_offset(node, rows, self._relaxations, 0)[0]
                    for rows in split_one_hot(self.graph, node, indices, signs)
                ]
                values = signs * center[indices] + torch.cat(offsets)
                bounds[sides, indices] = signs * values.maximum(signs * bounds[sides, indices])
        return bounds[:1], bounds[1:]

    def bound_output(self, coefficients: Tensor) -> Tensor:
        bounds, output = super().bound_output(coefficients), self.graph.output
        if not self._is_refined:
            return bounds
        center = _multiply_rows(coefficients, self.centers[output])
        return bounds.maximum(
            center + self._minimize_offset(output, coefficients, self._relaxations)
        )


def find_unstable(lower: Tensor, upper: Tensor) -> Tensor:
    """Return the indices of the neurons of one region whose sign is unknown, as it is for NaN."""
    return (~((lower[0] >= 0) | (upper[0] <= 0))).nonzero()[:, 0]


def _multiply_rows(coefficients: Tensor, values: Tensor) -> Tensor:
    """(B, R, size), (B, size) -> (B, R)."""
    return (values[:, None] @ coefficients.mT)[:, 0]


def _is_single_layer(node: Node) -> bool:
    """Whether `node` is one convolution or linear layer of the input, up to elementwise scaling."""
    layer_count = 0
    while isinstance(node, Weighted):
        layer_count, node = layer_count + (not isinstance(node, Scale)), node.sources[0]
    return layer_count <= 1 and not node.sources
