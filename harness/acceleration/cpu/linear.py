"""A frozen linear layer on oneDNN. torch's uses MKL, which ignores AVX-512 on AMD CPUs."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from harness.acceleration.layers import replace_class
from harness.utils.device import MKL_IS_FASTEST

_MIN_MULTIPLICATIONS = 2**21  # below this, the call overhead dominates


def convert_layer(layer: nn.Module) -> bool:
    is_faster = not MKL_IS_FASTEST and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_faster and replace_class(layer, nn.Linear, FastLinear)


class FastLinear(nn.Linear):
    """Equivalent to `nn.Linear`. Only its input gets a gradient."""

    backward_dtype: torch.dtype | None = None

    @cached_property
    def _adjoint(self) -> Tensor:
        return self.weight.T.to(self.backward_dtype or self.weight.dtype).contiguous()

    def forward(self, input: Tensor) -> Tensor:
        is_large = input.numel() * self.out_features >= _MIN_MULTIPLICATIONS
        if is_large and input.dtype == torch.float32:
            return LinearMap.apply(input, _multiply, self.weight, self._adjoint, self.bias)
        return super().forward(input)


def _multiply(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = input.to(weight.dtype).reshape(-1, input.shape[-1]).contiguous()
    output = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return output.view(*input.shape[:-1], -1).to(input.dtype)


class LinearMap(torch.autograd.Function):
    """`kernel(input, weight, bias)`, with input derivatives of any order: its gradient is the same
    kernel with `adjoint` as the weight."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, kernel: Callable[..., Tensor], weight: Tensor, adjoint: Tensor,
        bias: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.adjoint_arguments = kernel, adjoint, weight, None
        # Detached, since autograd forbids an in-place ReLU on a view created inside a Function.
        return kernel(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None, None]:
        return LinearMap.apply(grad_output, *ctx.adjoint_arguments), None, None, None, None
