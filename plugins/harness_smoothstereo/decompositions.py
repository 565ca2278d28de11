"""Equivalent forms of the operators whose higher derivatives torch lacks or gets wrong."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


@contextmanager
def use_decompositions() -> Iterator[None]:
    """In the block, a JVP by double backpropagation can be differentiated in the weights."""
    with sdpa_kernel(SDPBackend.MATH), _DecompositionMode():
        yield


def _standardize(inputs: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centered = inputs - inputs.mean(tuple(dims), keepdim=True)
    return centered * (centered.square().mean(tuple(dims), keepdim=True) + eps).rsqrt()


def _apply_affine(inputs: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = inputs if weight is None else inputs * weight
    return scaled if bias is None else scaled + bias


def _compute_instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Running statistics stay frozen, as batch norm's do."""
    if not use_input_stats:
        return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    normalized = _standardize(input, range(2, input.dim()), eps)
    return _apply_affine(normalized.movedim(1, -1), weight, bias).movedim(-1, 1)


def _compute_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """torch's third derivative treats the mean and the variance as constants."""
    return _apply_affine(_standardize(input, range(-len(normalized_shape), 0), eps), weight, bias)


def _compute_hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = (input / 6 + 0.5).clamp(0, 1)
    return input.copy_(output) if inplace else output


_DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    F.instance_norm: _compute_instance_norm,
    F.layer_norm: _compute_layer_norm,
    F.hardsigmoid: _compute_hardsigmoid,
}


class _DecompositionMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _DECOMPOSITIONS.get(func, func)(*args, **(kwargs or {}))
