"""ONNX's operators as torch functions: inputs are positional, and attributes are keywords."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as F

from harness_classification.models.onnx import windows

_DTYPES = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}


def _to_list(values: Tensor | None) -> list[Any]:
    return [] if values is None else values.reshape(-1).tolist()


def _reduce(
    function: Any, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    if not (dims := _to_list(axes)) and noop_with_empty_axes:
        return x
    return function(x, dim=dims or list(range(x.dim())), keepdim=bool(keepdims))


def _multiply_axes(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in dim), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return reduce(torch.unsqueeze, sorted(_to_list(axes % (x.dim() + axes.numel()))), x)


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(starts)
    slices = map(slice, starts.tolist(), ends.tolist(), _to_list(steps) or [1] * count)
    for axis, item in zip(_to_list(axes) or range(count), slices, strict=True):
        indices = range(x.shape[axis])[item]
        if item.step > 0:
            x = x[
                (*[slice(None)] * (axis % x.dim()), slice(indices.start, indices.stop, item.step))
            ]
        else:
            x = x.index_select(axis, torch.tensor(indices, dtype=torch.long, device=x.device))
    return x


def _split(x: Tensor, sizes: Any = None, *, axis: int = 0, num_outputs: int = 1) -> Any:
    return x.split(_to_list(sizes) or math.ceil(x.shape[axis] / num_outputs), axis)


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    selected = x.index_select(axis, indices.flatten().to(x.device) % x.shape[axis])
    return selected.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1, beta: float = 1, **flags: int
) -> Tensor:
    a, b = a.T if flags.get("transA") else a, b.T if flags.get("transB") else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def _normalize_layer(
    x: Tensor, scale: Tensor, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    shape = x.shape[axis:]
    return F.layer_norm(
        x, shape, scale.expand(shape), bias if bias is None else bias.expand(shape), epsilon
    )


def _normalize_batch(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **attributes: Any
) -> Tensor:
    return F.batch_norm(x, mean, variance, scale, bias, eps=attributes.get("epsilon", 1e-5))


def _align(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shape per-channel `values` to broadcast along `axis` of `x`."""
    return (
        values.view(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
        if values.numel() > 1
        else values.view(())
    )


def _quantize(x: Tensor, scale: Tensor, zero: Any = None, *, axis: int = 1, **_: Any) -> Tensor:
    """The levels stay floats, with a straight-through gradient."""
    limits, scaled = (
        torch.iinfo(torch.uint8 if zero is None else zero.dtype),
        x / _align(scale, x, axis),
    )
    levels = scaled.detach().round() + (scaled - scaled.detach())
    return (levels if zero is None else levels + _align(zero, x, axis)).clamp(
        limits.min, limits.max
    )


def _dequantize(x: Tensor, scale: Tensor, zero: Any = None, *, axis: int = 1, **_: Any) -> Tensor:
    return (x.float() - (0 if zero is None else _align(zero, x, axis))) * _align(scale, x, axis)


def _fill(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    value = torch.zeros(1) if value is None else value
    return value.to(shape.device).reshape(()).expand(shape.tolist())


_UNARY = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh"
_BINARY = "Add Greater Less MatMul Mul Pow Sub"

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in f"{_UNARY} {_BINARY} Where".split()},
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Gemm": _gemm,
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    # Activations
    "Clip": lambda x, low=None, high=None: x if low is high is None else x.clamp(low, high),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Gelu": F.gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Mish": F.mish,
    "PRelu": lambda x, slope: x.where(x > 0, slope * x),
    "Softplus": F.softplus,
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    # Windows and normalization
    "Conv": windows.convolve,
    "MaxPool": windows.pool_maximum,
    "AveragePool": windows.pool_average,
    "Pad": windows.pad,
    "Resize": windows.resize,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.dim())), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.dim())), keepdim=True),
    "BatchNormalization": _normalize_batch,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LayerNormalization": _normalize_layer,
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: F.local_response_norm(
        x, size, alpha, beta, bias
    ),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    # Reductions
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(axis, bool(keepdims)),
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceMin": partial(_reduce, torch.amin),
    "ReduceProd": partial(_reduce, _multiply_axes),
    "ReduceSum": partial(_reduce, torch.sum),
    # Shapes
    "Cast": lambda x, to, **_: x.to(_DTYPES.get(to, torch.float32)),
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "ConstantOfShape": _fill,
    "Dropout": lambda x, *_, **__: x,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Identity": lambda x: x,
    "Range": lambda *xs: torch.arange(*(x.item() for x in xs), device=xs[0].device),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: x.new_tensor(x.shape[start:end], dtype=torch.long),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_to_list(axes)),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.dim())))),
    "Unsqueeze": _unsqueeze,
}
