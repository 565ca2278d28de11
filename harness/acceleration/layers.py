"""Channels-last convolutions for any device, and the in-place conversion of a layer."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn


def to_channels_last(tensor: Tensor) -> Tensor:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    return tensor if layout is None else tensor.contiguous(memory_format=layout)


def is_unhooked(layer: nn.Module) -> bool:
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks
    return not any(hooks) and "forward" not in vars(layer)


def replace_class(layer: nn.Module, source: type, target: type[nn.Module]) -> bool:
    """Convert an unhooked `source` layer in place, so that references to it remain valid."""
    if is_convertible := type(layer) is source and is_unhooked(layer):
        layer.__class__ = target
    return is_convertible


def convert_to_channels_last(layer: nn.Module) -> bool:
    return FastConv2d.convert_layer(layer) or replace_class(layer, nn.Conv3d, ChannelsLastConv3d)


class ChannelsLastConv3d(nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(to_channels_last(input))


class FastConv2d(nn.Conv2d):
    """A channels-last `nn.Conv2d`. If `is_frozen`, only its input gets a gradient."""

    is_frozen = True
    backward_dtype: torch.dtype | None = None
    implementations: tuple[Callable[["FastConv2d", Tensor], Tensor | None], ...] = ()
    """Tried in order before torch's. Each returns None for an input that it does not support."""

    @classmethod
    def convert_layer(cls, layer: Any) -> bool:
        if is_converted := replace_class(layer, nn.Conv2d, cls):
            layer.weight.data = to_channels_last(layer.weight.data)
        return is_converted

    @property
    def has_explicit_zero_padding(self) -> bool:
        return self.padding_mode == "zeros" and not isinstance(self.padding, str)

    @property
    def is_standard(self) -> bool:
        return self.has_explicit_zero_padding and self.groups == 1 and self.dilation == (1, 1)

    def get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, a function of the weights, which is cached if they are frozen."""
        cache = vars(self).setdefault("_cache", {}) if self.is_frozen else {}
        return cache[key] if key in cache else cache.setdefault(key, compute())

    def forward(self, input: Tensor) -> Tensor:
        for convolve in self.implementations:
            if input.dim() == 4 and (output := convolve(self, input)) is not None:
                return output
        if self.backward_dtype and self.has_explicit_zero_padding and input.requires_grad:
            return _LowPrecisionBackward.apply(input, self)
        return super().forward(to_channels_last(input))


class CustomBackwardConv(torch.autograd.Function):
    """Subclasses define `backward`. The forward pass stays exact, and so does each prediction."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, conv: FastConv2d) -> Tensor:
        ctx.conv, ctx.shape = conv, input.shape
        return conv._conv_forward(to_channels_last(input), conv.weight, conv.bias)


class _LowPrecisionBackward(CustomBackwardConv):
    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        conv, dtype = ctx.conv, ctx.conv.backward_dtype
        weight = conv.get_cached(dtype, lambda: conv.weight.data.to(dtype))
        placeholder = torch.empty(
            ctx.shape, dtype=dtype, device=weight.device, memory_format=torch.channels_last
        )
        gradient, _, _ = torch.ops.aten.convolution_backward(
            to_channels_last(grad_output.to(dtype)), placeholder, weight, None, conv.stride,
            conv.padding, conv.dilation, False, (0, 0), conv.groups, (True, False, False),
        )  # fmt: skip
        return gradient.to(grad_output.dtype), None
