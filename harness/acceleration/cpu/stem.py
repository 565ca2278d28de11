"""The input gradient of a network's first convolution, if its stride is 2.

A gradient with three channels fills few SIMD lanes. Computing the four pixels of each 2x2 block
together makes it a stride-1 convolution with twelve.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from harness.acceleration.layers import CustomBackwardConv, FastConv2d, to_channels_last


def convert_layer(layer: nn.Module) -> bool:
    if not (isinstance(layer, FastConv2d) and layer.is_standard and layer.stride == (2, 2)):
        return False
    if is_supported := layer.in_channels <= 4 and min(layer.kernel_size) > 1:
        layer.implementations += (_convolve,)
    return is_supported


def _convolve(conv: FastConv2d, input: Tensor) -> Tensor | None:
    return _StridedStem.apply(input, conv) if input.requires_grad else None


def _compute_phase_kernels(conv: FastConv2d) -> Tensor:
    """Return a kernel for each pixel of a 2x2 input block, ordered (row, column, channel)."""
    weight, (height, width) = conv.weight.data.to(conv.backward_dtype), conv.kernel_size
    padded = F.pad(weight, (0, width % 2, 0, height % 2))
    blocks = padded.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    phases = blocks.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).flip(2, 3)
    return to_channels_last(F.pad(phases, (0, 0, 0, 0, 0, 0, 0, -len(phases) % 8)))


class _StridedStem(CustomBackwardConv):
    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (batch_size, channels, height, width), (top, left) = ctx.shape, ctx.conv.padding
        phases = ctx.conv.get_cached("phases", lambda: _compute_phase_kernels(ctx.conv))
        padding = phases.shape[2] - 1, phases.shape[3] - 1
        blocks = F.conv2d(to_channels_last(grad_output.to(phases.dtype)), phases, padding=padding)
        pixels = blocks[:, : 4 * channels].unflatten(1, (2, 2, channels)).permute(0, 3, 4, 1, 5, 2)
        padded = pixels.reshape(batch_size, channels, 2 * blocks.shape[2], -1)
        result = padded[..., top : top + height, left : left + width]
        if result.shape != ctx.shape:  # no window covers the last row or column
            result = F.pad(result, (0, width - result.shape[3], 0, height - result.shape[2]))
        return result.to(grad_output.dtype).contiguous(), None
