"""Classify one torch call by its behavior, and choose a gradient rule if it needs one."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from harness.surrogates import gradient_rules
from harness.surrogates.gradient_rules import ConstantSlope, Rule, SecantSlope, SoftSelection
from harness.surrogates.shadow_calls import Call, can_broadcast, to_float
from harness.surrogates.tensor_statistics import compute_correlation, compute_slope, sample_elements

_MAX_SELECTED = 32  # a soft selection needs memory for this many copies of the scores
_LINEAR_CORRELATION = 0.95
_MAX_PREDICTION_ERROR = 0.8  # relative to the observed change; a zero gradient scores 1
_MAX_SLOPE_RATIO = 2.0
_SATURATED_PROBABILITY = 0.95


class Measurement(NamedTuple):
    """Sampled elements of a tensor, and their change under a small perturbation of the input."""

    values: Tensor
    change: Tensor

    @property
    def all_values(self) -> Tensor:
        """Those of both passes: on a flat image, one pass alone has almost no spread."""
        return torch.cat([self.values, self.values + self.change])


def find_call_rule(
    call: Call,
    value: Tensor,
    shadow: Tensor | None,
    arguments: Mapping[int, Measurement | None],
    result: Measurement | None,
) -> Rule | None:
    """Return None if `shadow` has a usable gradient, or if no rule fits the call.

    arguments, result: the measurements of the arguments that have a shadow, and of `value`.
    """
    if result is None or value.is_quantized or value.numel() == 0:
        return None
    if shadow is None and (selection := _find_selection(call, value)):
        return selection
    if softmax := _find_saturated_softmax(call, value):
        return softmax
    indices = [i for i in call.shadows if can_broadcast(call.arguments[i], value.shape)]
    if not indices or (result.all_values == result.values[0]).all():
        return None
    index, argument = indices[0], call.arguments[indices[0]]
    measurement = arguments[index] if len(indices) == 1 and argument.shape == value.shape else None
    if shadow is not None and (
        measurement is None or _predicts_change(shadow, call.shadows[index], measurement, result)
    ):
        return None
    if not all(_is_elementwise(call, i, value) for i in indices):
        return None
    if measurement:
        correlation = compute_correlation(measurement.all_values, result.all_values)
        if abs(correlation) >= _LINEAR_CORRELATION:
            return ConstantSlope(index, compute_slope(measurement.all_values, result.all_values))
    if not all(call.arguments[i].is_floating_point() for i in indices):
        return None
    operand = argument - call.arguments[indices[1]] if len(indices) > 1 else argument
    values = measurement.all_values if measurement else sample_elements(operand)
    scale = float(values.std(correction=0))
    return SecantSlope(tuple(indices), (scale,)) if scale > 0 else None


def merge_rules(previous: SecantSlope | None, rule: Rule | None, visit_count: int) -> Rule | None:
    """A site keeps its first rule. A `SecantSlope` is extended to `visit_count` scales."""
    if not isinstance(first := previous or rule, SecantSlope):
        return rule
    scales = previous.scales if previous else ()
    scale = (rule if isinstance(rule, SecantSlope) else first).scales[-1]
    return SecantSlope(first.argument_indices, scales + (scale,) * (visit_count - len(scales)))


def _predicts_change(
    shadow: Tensor, source: Tensor, argument: Measurement, result: Measurement
) -> bool:
    """Valid for an elementwise call, whose Jacobian is diagonal."""
    if shadow is source:
        return True
    try:
        [gradient] = torch.autograd.grad(
            shadow.sum(), source, retain_graph=True, materialize_grads=True
        )
    except RuntimeError:  # an operator without a derivative
        return False
    slopes = sample_elements(gradient)
    error = (slopes * argument.change - result.change).norm()
    rounding = 1e-6 * result.values.norm()
    is_flat = (slopes.abs() * argument.all_values.std(correction=0)).norm() < 1e3 * rounding
    if is_flat or error <= _MAX_PREDICTION_ERROR * result.change.norm() + rounding:
        return not is_flat
    # A ReLU mispredicts where many units switch, but its steepest slope is that of its secants.
    is_large = argument.change.abs() >= argument.change.abs().mean()
    steepest_secant = (result.change / argument.change)[is_large].abs().max()
    return bool(1 / _MAX_SLOPE_RATIO < slopes.abs().max() / steepest_secant < _MAX_SLOPE_RATIO)


def _is_elementwise(call: Call, index: int, value: Tensor) -> bool:
    """Whether replacing some elements of the argument changes the result only at those."""
    argument = call.arguments[index]
    if argument.is_quantized or argument.is_complex():
        return False
    generator = torch.Generator().manual_seed(0)
    is_replaced = (torch.rand(argument.shape, generator=generator) < 0.5).to(argument.device)
    flipped = argument.flatten().flip(0).reshape(argument.shape)
    results = call.run({index: flipped}) + call.run({index: flipped.where(is_replaced, argument)})
    if [result.shape for result in results] != [value.shape] * 2:
        return False
    expected, actual = to_float(results[0]).where(is_replaced, to_float(value)), results[1]
    return expected.allclose(to_float(actual), equal_nan=True)


def _find_selection(call: Call, indices: Tensor) -> SoftSelection | None:
    if indices.dtype != torch.int64 or list(call.shadows) != [0]:
        return None
    scores = to_float(call.arguments[0])
    for dim, size in enumerate(scores.shape):
        selected = indices.unsqueeze(dim) if indices.dim() == scores.dim() - 1 else indices
        if selected.dim() != scores.dim() or size < 2:
            continue
        count = selected.shape[dim]
        expected_shape = (*scores.shape[:dim], count, *scores.shape[dim + 1 :])
        if selected.shape != expected_shape or count > min(size, _MAX_SELECTED):
            continue
        if selected.min() < 0 or selected.max() >= size:
            continue
        for sign in (1, -1):
            actual = (sign * scores).gather(dim, selected).sort(dim, descending=True).values
            if actual.equal((sign * scores).topk(count, dim).values):
                return SoftSelection(dim, sign)
    return None


def _find_saturated_softmax(call: Call, value: Tensor) -> Rule | None:
    scores = call.arguments[0]
    if list(call.shadows) != [0] or scores.shape != value.shape or not value.is_floating_point():
        return None
    if not scores.is_floating_point() or value.min() < 0 or not 0.99 < value.max() <= 1:
        return None
    for dim, size in enumerate(value.shape):
        if size > 1 and value.amax(dim).mean() > _SATURATED_PROBABILITY:
            for sign in (1, -1):
                if (sign * scores).softmax(dim).allclose(value, atol=1e-5):
                    return gradient_rules.TemperedSoftmax(dim, sign)
    return None
