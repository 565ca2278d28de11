"""A convolution with at most four output pixels, as one matrix product per pixel.

An ImageNet network on 32 px images ends in such maps. There a CPU's kernels mostly multiply
padding, and those for the weight gradient are ten times slower than a matrix product.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.acceleration.cpu import linear
from harness.acceleration.layers import FastConv2d

_MAX_OUTPUT_PIXELS = 4


def convert_layer(layer: nn.Module) -> bool:
    if not (isinstance(layer, FastConv2d) and layer.is_standard):
        return False
    layer.implementations += (_convolve,)
    return True


def _convolve(conv: FastConv2d, input: Tensor) -> Tensor | None:
    size, (kernel_height, kernel_width) = input.shape[2:], conv.kernel_size
    assert not isinstance(conv.padding, str)
    tops, lefts = map(_list_window_starts, size, conv.kernel_size, conv.stride, conv.padding)
    if not 0 < len(tops) * len(lefts) <= _MAX_OUTPUT_PIXELS:
        return None
    image, weight = input.permute(0, 2, 3, 1), conv.weight.permute(0, 2, 3, 1)
    if torch.is_autocast_enabled("cpu") and len(tops) * len(lefts) > 1:
        weight = weight.to(torch.get_autocast_dtype("cpu"))  # once, not for each pixel
    pixels = []
    for top, left in product(tops, lefts):
        patch = image[:, _clip(top, kernel_height), _clip(left, kernel_width)]
        taps = weight[:, _clip(-top, size[0]), _clip(-left, size[1])]
        multiply = conv.get_cached((size, top, left), partial(_create_linear, conv, taps))
        pixels.append(multiply(patch.flatten(1)))
    if len(pixels) == 1:  # with default strides, or batch norm's gradient takes a slow path
        output = pixels[0][:, :, None, None]
    else:
        output = torch.stack(pixels, 1).unflatten(1, (len(tops), -1)).permute(0, 3, 1, 2)
    # Once batch norm is folded an in-place ReLU follows, and on a view autograd copies far more.
    return output.clone() if conv.is_frozen else output


def _create_linear(conv: FastConv2d, taps: Tensor) -> Callable[[Tensor], Tensor]:
    if not conv.is_frozen:
        return partial(F.linear, weight=taps.flatten(1), bias=conv.bias)
    layer: Any = nn.Linear(1, len(taps), device="meta")
    layer.weight, layer.bias = nn.Parameter(taps.flatten(1).contiguous(), False), conv.bias
    vars(layer)["backward_dtype"] = conv.backward_dtype
    linear.convert_layer(layer)
    return layer


def _list_window_starts(size: int, kernel_size: int, stride: int, padding: int) -> range:
    return range(-padding, size + padding - kernel_size + 1, stride)


def _clip(start: int, length: int) -> slice:
    return slice(max(start, 0), max(start + length, 0))
