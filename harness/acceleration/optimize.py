"""Builds a faster copy of a model for attacks. Results are always scored on the original."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.acceleration.batch_norm_folding import fold_batch_norms
from harness.acceleration.passes import (
    Pass,
    create_layer_pass,
    create_trainable_passes,
    logger,
    select_passes,
    try_passes,
)
from harness.models.crops import Forward, run_on_crop
from harness.models.wrappers import InputCopyingWrapper
from harness.threat_models.lp import magnitude
from harness.utils.pytree import compute_relative_error, list_tensors

_TOLERANCES = torch.tensor([1e-4, 0.02])  # outputs, gradients: rounding can flip a ReLU
_FOLDING, _BFLOAT16 = "fold-batch-norm", "bfloat16-backward"
# The passes to omit, in order of preference. A model may depend on calls of its norm layers.
_FALLBACKS = set[str](), {_FOLDING}, {_BFLOAT16}, {_BFLOAT16, _FOLDING}


def optimize_model(
    model: nn.Module,
    forward: Forward,
    probe: Tensor,
    backward: torch.dtype | None = None,
    is_portable: bool = False,
) -> nn.Module:
    """Return the fastest copy whose `forward(copy, probe)` has `model`'s outputs and gradients.

    If there is none, return `model` in an `InputCopyingWrapper`. `backward` is a lower precision
    for the products of the backward pass. `forward` must also take the first row of `probe` alone.
    If `is_portable`, the copy consists of torch's own layers, which autocast can convert.
    """

    def set_backward_dtype(layer: nn.Module) -> bool:
        if is_supported := hasattr(type(layer), "backward_dtype"):
            vars(layer)["backward_dtype"] = backward
        return is_supported

    extra_passes: dict[str, Pass] = {_FOLDING: lambda net: fold_batch_norms(net, forward, probe)}
    if backward:
        extra_passes[_BFLOAT16] = create_layer_pass(set_backward_dtype)
    passes, original = select_passes(probe.device, extra_passes), InputCopyingWrapper(model)
    if is_portable:
        passes = {name: passes[name] for name in (_FOLDING, "channels-last") if name in passes}
    if not passes:
        return original
    # In a constant image region, rounding alone would break the ties of a max pooling.
    dither = torch.rand(probe.shape, generator=torch.Generator().manual_seed(0))
    try:
        probe, verify = _create_verifier(original, forward, probe.lerp(dither.to(probe), 0.02))
        # The folding pass reads this cropped `probe` too.
        if len(probe) > 1:
            verify = _add_single_row(verify, original, forward, probe[:1])
        for omitted, needs_wrapper in product(_FALLBACKS, (False, True)):
            if omitted <= passes.keys():
                candidate = copy.deepcopy(model)
                candidate = _AnyLayoutWrapper(candidate) if needs_wrapper else candidate
                subset = {name: apply for name, apply in passes.items() if name not in omitted}
                if (applied := try_passes(candidate, subset, verify)) is not None:
                    vars(candidate)["_applied_passes"] = applied
                    return candidate
    except Exception as error:
        logger.info("%s cannot be copied or differentiated: %r", type(model).__name__, error)
    return original


def create_traceable_copy(model: nn.Module, forward: Forward, probe: Tensor) -> nn.Module:
    """Return `model`, or a copy with faster 3D convolutions that consist of ordinary torch calls.

    A surrogate repeats each torch call, so it cannot use the custom gradients of `optimize_model`.
    """
    if probe.device.type != "cpu" or not any(type(m) is nn.Conv3d for m in model.modules()):
        return model
    passes = select_passes(probe.device, create_trainable_passes(probe.device))
    with suppress(Exception):  # the model cannot be copied, or "conv3d" is disabled
        candidate, subset = copy.deepcopy(model), {"conv3d": passes["conv3d"]}
        _, verify = _create_verifier(InputCopyingWrapper(model), forward, probe)
        if try_passes(candidate, subset, lambda net: verify(InputCopyingWrapper(net))):
            return candidate
    return model


def get_applied_passes(model: nn.Module) -> tuple[str, ...]:
    """Return the passes that changed a result of `optimize_model`; () for any other module.

    A converted layer still uses torch's kernel for input shapes that its pass does not support.
    """
    return vars(model).get("_applied_passes", ())


def _add_single_row(
    verify: Callable[[nn.Module], None], original: nn.Module, forward: Forward, row: Tensor
) -> Callable[[nn.Module], None]:
    """One row takes other kernels. With it, torch's CPU instance norm has a wrong backward pass
    for a channels-last gradient."""
    _, verify_row = _create_verifier(original, forward, row)

    def verify_both(candidate: nn.Module) -> None:
        verify(candidate)
        verify_row(candidate)

    return verify_both


def _create_verifier(
    original: nn.Module, forward: Forward, probe: Tensor
) -> tuple[Tensor, Callable[[nn.Module], None]]:
    """Return the cropped probe, and a function that raises if a model differs from `original`."""
    probe, (output, gradient) = run_on_crop(partial(_differentiate, original, forward), probe)

    def compute_errors(model: nn.Module, inputs: Tensor) -> Tensor:
        actual_output, actual_gradient = _differentiate(model, forward, inputs)
        distance = magnitude(gradient - actual_gradient, "l2")
        ratio = (distance / magnitude(gradient, "l2")).where(distance != 0, 0).max()
        return torch.tensor([compute_relative_error(output, actual_output), float(ratio)])

    @cache
    def estimate_tolerances() -> Tensor:
        """A deep network can amplify rounding alone beyond `_TOLERANCES`."""
        rounding_errors = compute_errors(original, probe * (1 - 2**-23))
        return (3 * rounding_errors).clamp(_TOLERANCES, 10 * _TOLERANCES)

    def verify(candidate: nn.Module) -> None:
        errors = compute_errors(candidate, probe)
        if not ((errors <= _TOLERANCES).all() or (errors <= estimate_tolerances()).all()):
            raise ValueError(f"relative errors of outputs and gradients are {errors.tolist()}")

    return probe, verify


@torch.enable_grad()
def _differentiate(model: nn.Module, forward: Forward, probe: Tensor) -> tuple[Any, Tensor]:
    output = forward(model, inputs := probe.clone().requires_grad_())
    # Non-uniform weights, since an unweighted sum of probabilities has zero gradient.
    flat = [tensor.flatten() for tensor in list_tensors(output)]
    total: Any = sum((t * torch.arange(len(t), device=t.device).sin()).sum() for t in flat)
    return output, torch.autograd.grad(total, inputs)[0]


class _AnyLayoutWrapper(InputCopyingWrapper):
    """For models that modify their inputs, or call `.view`, which fails on channels-last."""

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        with _ViewAsReshape():
            return super().forward(*inputs, **keywords)


class _ViewAsReshape(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.reshape if func is Tensor.view else func)(*args, **(kwargs or {}))
