"""Converts each supported core ATen operator to nodes.

An argument is a `Node` if it depends on the network's input. Any other argument is a constant.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from harness_bounds.nodes import (
    Convolution,
    Linear,
    Monotone,
    Node,
    NonnegativeMap,
    ReLU,
    Scale,
    Shape,
    Sum,
)

# These are affine in their tensor arguments, with nonnegative coefficients.
_NONNEGATIVE_OPERATORS = {
    *("alias", "cat", "clone", "constant_pad_nd", "detach", "expand", "flip", "index_select"),
    *("permute", "reflection_pad2d", "repeat", "replication_pad2d", "select", "slice", "squeeze"),
    *("unsqueeze", "view", "index", "upsample_nearest2d", "upsample_bilinear2d"),
    *("select_scatter", "slice_scatter", "where"),
    *("avg_pool2d", "_adaptive_avg_pool2d", "mean", "sum"),
}


class UnsupportedOperator(Exception):
    """Its message, if any, describes the unsupported use of a supported operator."""


class Converter:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def convert_call(self, operator: Any, shape: Shape, *arguments: Any, **keywords: Any) -> Any:
        """Return the node of the call's result, which has `shape`, or a list of results."""
        name = operator.overloadpacket.__name__
        if name in _NONNEGATIVE_OPERATORS:
            operator = Tensor.reshape if operator is torch.ops.aten.view.default else operator
            return self._create_linear_maps(partial(operator, **keywords), shape, arguments)
        if convert := getattr(self, f"_convert_{name.lstrip('_')}", None):
            return convert(shape, *arguments, **keywords)
        raise UnsupportedOperator

    def _to_tensor(self, value: Any) -> Tensor:
        if isinstance(value, Node):
            raise UnsupportedOperator("with an operand that depends on the input")
        return torch.as_tensor(value, dtype=torch.float32, device=self._device)

    def _scale(self, source: Node, weight: Any = 1, bias: Any = 0) -> Node:
        return Scale(source, self._to_tensor(weight), self._to_tensor(bias))

    def _broadcast(self, source: Node, shape: Shape) -> Node:
        if source.shape == shape:
            return source
        return NonnegativeMap(shape, source, lambda values: values.expand(shape))

    def _create_linear_maps(self, operator: Any, shape: Shape, arguments: Sequence[Any]) -> Node:
        """Split the call into its result on zeros, and a linear map for each source."""
        sources = list(dict.fromkeys(x for x in tree_leaves(arguments) if isinstance(x, Node)))

        def call(source: Node | None, values: Tensor) -> Tensor:
            def get_argument(item: Any) -> Any:
                if isinstance(item, Node):
                    return values if item is source else values.new_zeros(item.shape)
                return item.to(values.dtype) if item.is_floating_point() else item

            return operator(*tree_map_only((Node, Tensor), get_argument, arguments))

        offset = call(None, self._to_tensor(0))
        if has_offset := bool(offset.any()):
            terms = [lambda x, s=s: call(s, x) - offset for s in sources]
        else:
            terms = [partial(call, source) for source in sources]
        nodes = [NonnegativeMap(shape, s, term) for s, term in zip(sources, terms, strict=True)]
        result = nodes[0] if len(nodes) == 1 else Sum(shape, *nodes)
        if has_offset:
            return self._scale(result, bias=offset)
        if [source.shape for source in sources] == [shape]:
            indices = torch.arange(1, 1 + result.size, device=self._device).double()[None]
            return sources[0] if result.apply(indices).equal(indices) else result
        return result

    def _convert_split_with_sizes(
        self, _: Shape, source: Node, sizes: list[int], dim: int = 0
    ) -> list[Node]:
        shapes = [part.shape for part in torch.empty(source.shape, device="meta").split(sizes, dim)]
        return [
            NonnegativeMap(tuple(shape), source, lambda x, i=index: x.split(sizes, dim)[i])  # type: ignore[misc]
            for index, shape in enumerate(shapes)
        ]

    def _convert_to_copy(self, _: Shape, source: Node, **options: Any) -> Node:
        return source

    def _convert_copy(self, shape: Shape, _: Any, source: Any) -> Node | Tensor:
        return (
            self._broadcast(source, shape)
            if isinstance(source, Node)
            else self._to_tensor(source).expand(shape)
        )

    def _convert_full_like(self, shape: Shape, _: Node, value: float, **options: Any) -> Tensor:
        return self._to_tensor(value).expand(shape)

    def _convert_neg(self, _: Shape, source: Node) -> Node:
        return self._scale(source, -1)

    def _convert_add(self, shape: Shape, first: Any, second: Any, alpha: float = 1) -> Node:
        if not isinstance(second, Node):
            return self._scale(self._broadcast(first, shape), bias=alpha * second)
        second = self._broadcast(second, shape)
        if not isinstance(first, Node):
            return self._scale(second, alpha, first)
        second = second if alpha == 1 else self._scale(second, alpha)
        return Sum(shape, self._broadcast(first, shape), second)

    def _convert_sub(self, shape: Shape, first: Any, second: Any, alpha: float = 1) -> Node:
        return self._convert_add(shape, first, second, -alpha)

    def _convert_mul(self, shape: Shape, first: Any, second: Any) -> Node:
        source, factor = (first, second) if isinstance(first, Node) else (second, first)
        return self._scale(self._broadcast(source, shape), factor)

    def _convert_div(
        self, shape: Shape, source: Any, divisor: Any, rounding_mode: Any = None
    ) -> Node:
        if rounding_mode:
            raise UnsupportedOperator("with rounding")
        return self._convert_mul(shape, source, 1 / self._to_tensor(divisor))

    def _convert_native_batch_norm_legit_no_training(
        self, shape: Shape, source: Node, *parameters: Any
    ) -> list[Node]:
        weight, bias, mean, variance, _, eps = parameters
        scale = (self._to_tensor(variance) + eps).rsqrt()
        scale = scale if weight is None else scale * self._to_tensor(weight)
        shift = self._to_tensor(0 if bias is None else bias) - self._to_tensor(mean) * scale
        view = -1, *[1] * (len(shape) - 2)
        return [self._scale(source, scale.view(view), shift.view(view))]

    def _convert_mm(self, shape: Shape, source: Any, weight: Any) -> Node:
        return self._convert_addmm(shape, 0, source, weight)

    def _convert_addmm(
        self, shape: Shape, bias: Any, source: Any, weight: Any, beta: float = 1, alpha: float = 1
    ) -> Node:
        weight, bias = self._to_tensor(weight), self._to_tensor(bias)
        return Linear(shape, source, weight if alpha == 1 else alpha * weight, beta * bias)

    def _convert_convolution(self, shape: Shape, source: Any, *parameters: Any) -> Node:
        weight, bias, stride, padding, dilation, is_transposed, _, groups = parameters
        if is_transposed or len(shape) != 4:
            raise UnsupportedOperator("other than Conv2d")
        weight = self._to_tensor(weight).contiguous(memory_format=torch.channels_last)
        bias = self._to_tensor(0 if bias is None else bias).reshape(-1, 1, 1)
        sizes = {"stride": stride, "padding": padding, "dilation": dilation}
        pairs = {name: _to_pair(size) for name, size in sizes.items()}
        return Convolution(shape, source, weight, bias, groups=groups, **pairs)

    def _convert_relu(self, shape: Shape, source: Node) -> Node:
        return ReLU(shape, source)

    def _convert_leaky_relu(self, shape: Shape, source: Node, slope: float = 0.01) -> Node:
        terms = self._scale(source, slope), self._scale(ReLU(shape, source), 1 - slope)
        function = partial(F.leaky_relu, negative_slope=slope)
        return Monotone(Sum(shape, *terms), function, source) if slope >= 0 else Sum(shape, *terms)

    def _convert_abs(self, shape: Shape, source: Node) -> Node:
        return Sum(shape, ReLU(shape, source), ReLU(shape, self._scale(source, -1)))

    def _convert_hardtanh(self, shape: Shape, source: Node, low: Any = -1, high: Any = 1) -> Node:
        return self._convert_clamp(shape, source, low, high)

    def _convert_clamp(self, shape: Shape, source: Node, low: Any = None, high: Any = None) -> Node:
        if not all(isinstance(limit, int | float | None) for limit in (low, high)):
            raise UnsupportedOperator("with limits that are tensors")
        if low is not None and high is not None and low > high:
            raise UnsupportedOperator("with min above max")
        terms = [source]
        if low is not None and math.isfinite(low):
            terms = [self._scale(ReLU(shape, self._scale(source, bias=-low)), bias=low)]
        if high is not None and math.isfinite(high):
            terms.append(self._scale(ReLU(shape, self._scale(source, bias=-high)), -1))
        return Monotone(Sum(shape, *terms), lambda values: values.clamp(low, high), source)

    def _convert_maximum(self, shape: Shape, first: Any, second: Any) -> Node:
        if not (isinstance(first, Node) and isinstance(second, Node)):
            raise UnsupportedOperator("with a constant operand")
        first, second = self._broadcast(first, shape), self._broadcast(second, shape)
        excess = ReLU(shape, self._convert_sub(shape, second, first))
        return Monotone(Sum(shape, first, excess), torch.maximum, first, second)

    def _convert_max_pool2d_with_indices(
        self,
        shape: Shape,
        source: Node,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> list[Node]:
        geometry, windows = [_to_pair(x) for x in (kernel, stride or kernel, padding, dilation)], []
        for axis in (-2, -1):
            size, step, margin, spacing = (pair[axis] for pair in geometry)
            indices = (
                step * torch.arange(shape[axis]) - margin + spacing * torch.arange(size)[:, None]
            )
            is_valid = (indices >= 0) & (indices < source.shape[axis])
            windows.append(indices.where(is_valid, indices.where(is_valid, -1).amax(0)))
        return [self._create_window_maxima(source, windows)]

    def _convert_adaptive_max_pool2d(self, shape: Shape, source: Node, _: Any) -> list[Node]:
        windows = []
        for size, count in zip(source.shape[-2:], shape[-2:], strict=True):
            starts, lasts = (
                size * torch.arange(count) // count,
                (size * torch.arange(1, count + 1) - 1) // count,
            )
            windows.append(
                lasts.minimum(starts + torch.arange(int((lasts - starts).max()) + 1)[:, None])
            )
        return [self._create_window_maxima(source, windows)]

    def _create_window_maxima(self, source: Node, windows: list[Tensor]) -> Node:
        """Reduce the rows and then the columns, by pairwise maxima.

        windows: per axis, the (window size, outputs) indices. A shorter window repeats an index.
        """
        for axis, indices in zip((-2, -1), windows, strict=True):
            shape = list(source.shape)
            shape[axis] = indices.shape[1]
            terms: list[Node] = [
                NonnegativeMap(tuple(shape), source, _create_selection(axis, row))
                for row in indices.to(self._device)
            ]
            while len(terms) > 1:
                terms = [*terms[2:], self._convert_maximum(tuple(shape), *terms[:2])]
            source = terms[0]
        return source


def _create_selection(axis: int, indices: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda values: values.index_select(axis, indices)


def _to_pair(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
