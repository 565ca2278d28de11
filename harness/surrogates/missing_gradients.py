"""Give attacks a zero gradient, not an exception, for a model that autograd cannot follow."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from harness.models.crops import Forward, run_on_crop
from harness.models.wrappers import InputCopyingWrapper
from harness.surrogates.shadow_contexts import suppress_model_errors
from harness.utils.pytree import list_tensors


class WithoutGradient(InputCopyingWrapper):
    """Runs the model as the evaluator does, so its output never requires a gradient."""

    def forward(self, *inputs: Any, **context: Any) -> Any:
        with torch.no_grad():
            return tree_map_only(Tensor, Tensor.detach, super().forward(*inputs, **context))


def guard_gradient(model: nn.Module, forward: Forward, probe: Tensor) -> nn.Module:
    """Wrap `model` in `WithoutGradient` if differentiating it on `probe` raises an exception."""

    def differentiate(inputs: Tensor) -> None:
        inputs = inputs.clone().requires_grad_()
        outputs = list_tensors(forward(InputCopyingWrapper(model), inputs))
        if sums := [output.sum() for output in outputs if output.requires_grad]:
            torch.autograd.grad(sums, inputs)

    with suppress_model_errors(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        run_on_crop(differentiate, probe)
        return InputCopyingWrapper(model)
    return WithoutGradient(model)


def attach_zero_gradient(output: Any, inputs: Tensor) -> Any:
    """Make the tensors of `output` depend on `inputs`, with a gradient of zero."""
    zero = 0 * inputs.sum()
    if isinstance(output, Tensor):
        return output + zero
    return tree_map_only(Tensor, lambda t: t + zero if t.is_floating_point() else t, output)
