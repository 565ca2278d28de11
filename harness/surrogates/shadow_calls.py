"""Repeat one torch call on the shadows of its arguments (see `shadow_graph`)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_unflatten

from harness.surrogates.shadow_contexts import suppress_model_errors
from harness.utils.pytree import list_tensors


@dataclass(frozen=True)
class Call:
    """One torch call, with its arguments flattened."""

    function: Callable[..., Any]
    name: str
    originals: dict[int, Tensor]  # the tensors that the model passed, by argument index
    arguments: list[Any]  # detached, and with the values from before any in-place write
    structure: TreeSpec
    shadows: dict[int, Tensor]  # by argument index
    is_in_place: bool

    @property
    def is_detach(self) -> bool:
        return self.name in ("detach", "data")

    @property
    def has_weights(self) -> bool:
        return any(isinstance(t, nn.Parameter) and t.dim() > 1 for t in self.originals.values())

    def run(self, replacements: Mapping[int, Tensor]) -> list[Tensor]:
        """Repeat the call without side effects. Return no tensors if it rejects the arguments."""
        arguments = [replacements.get(index, value) for index, value in enumerate(self.arguments)]
        if self.is_in_place:
            arguments[0] = arguments[0].clone()
        args, kwargs = tree_unflatten(arguments, self.structure)
        with suppress_model_errors():
            result = self.function(*args, **{k: v for k, v in kwargs.items() if k != "out"})
            return list_tensors(arguments[0] if self.is_in_place else result)
        return []


def to_float(value: Tensor) -> Tensor:
    """The values of a tensor of any dtype, detached."""
    if value.is_quantized:
        return value.dequantize()
    return value.detach() if is_differentiable(value) else value.float()


def is_differentiable(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()


def attach_gradient(value: Tensor, source: Tensor, slope: Tensor | float = 1) -> Tensor:
    """Return `value` as floats, with the gradient of `slope * source` broadcast to its shape."""
    return _AttachGradient.apply(to_float(value), source, slope)


class _AttachGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor, slope: Tensor | float) -> Tensor:
        ctx.slope, ctx.shape = slope, source.shape
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        return None, (upstream * ctx.slope).sum_to_size(ctx.shape), None


def compute_shadows(call: Call, values: list[Tensor]) -> list[Tensor]:
    if call.is_detach:
        return [call.shadows[0]]
    equivalent = compute_float_equivalent(call.function, call.arguments, call.shadows)
    if equivalent is not None:
        return [attach_gradient(values[0], equivalent)]
    continuous = {i: s for i, s in call.shadows.items() if is_differentiable(call.arguments[i])}
    if len(continuous) == len(call.shadows):
        return call.run(continuous)

    # Integer arithmetic and reshaping give the same values on floats. Indexing does not run.
    floats = {i: to_float(a) for i, a in enumerate(call.arguments) if isinstance(a, Tensor)}
    results = call.run(floats | call.shadows)
    if results and results[0].requires_grad and _has_same_values(results[0], values[0]):
        return results
    results = call.run(continuous) if continuous else []
    for index, shadow in call.shadows.items():
        if (condition := call.arguments[index]).dtype == torch.bool:
            # An elementwise function of a boolean, such as `where`, is linear in it.
            ends = [call.run({index: torch.full_like(condition, end)}) for end in (False, True)]
            shape = values[0].shape
            if all(end and end[0].shape == shape for end in ends) and can_broadcast(shadow, shape):
                slope = (to_float(ends[1][0]) - to_float(ends[0][0])).nan_to_num(0, 0, 0)
                results = [attach_gradient(values[0], sum(results[:1], slope * shadow))]
    return results


def can_broadcast(value: Tensor, shape: torch.Size) -> bool:
    sizes = zip(reversed(value.shape), reversed(shape), strict=False)
    return value.dim() <= len(shape) and all(size in (1, full) for size, full in sizes)


def _has_same_values(shadow: Tensor, value: Tensor) -> bool:
    return shadow.shape == value.shape and shadow.allclose(to_float(value).to(shadow), 1e-3, 1e-5)


def compute_float_equivalent(
    function: Callable[..., Any], arguments: list[Any], shadows: Mapping[int, Tensor]
) -> Tensor | None:
    """Apply the dequantized operator to `shadows`; None if `function` is not a known kernel."""
    name = getattr(function, "__name__", "")
    if name in ("quantize_per_tensor", "quantize_per_channel", "dequantize"):
        return shadows.get(0)
    if not str(function).startswith("quantized.") or 0 not in shadows or len(arguments) < 2:
        return None
    inputs, operand = shadows[0], arguments[1]
    if name.startswith("linear"):
        weight, bias = torch.ops.quantized.linear_unpack(operand)
        output = torch.nn.functional.linear(inputs, weight.dequantize(), bias)
    elif name.startswith(("conv2d", "conv3d")):
        weight, bias = operand.unpack()
        geometry = operand.stride(), operand.padding(), operand.dilation(), operand.groups()
        output = getattr(torch, name[:6])(inputs, weight.dequantize(), bias, *geometry)
    elif name.startswith("add") and isinstance(operand, Tensor):
        output = inputs + shadows.get(1, operand.dequantize())
    else:
        return None
    return output.relu() if "_relu" in name else output
