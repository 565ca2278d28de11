"""3x3 convolution of small maps with as few as a quarter of the multiplications.

Winograd's minimal filtering (Lavin and Gray, 2016), written as matrix products, so that autograd
provides every derivative. Results agree with a direct convolution to about 1e-6.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from harness.acceleration.layers import FastConv2d
from harness.utils.device import MKL_IS_FASTEST

_TILE_SIZE = 4
_POINTS = 0, 0.625, -0.625, 1.5, -1.5  # and infinity; integers would round several times worse
# For a side of 2, half of a tile would be padding, and Karatsuba's three products suffice.
_KARATSUBA = [[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1, 0], [1, 0, 1]]
_MAX_SIDE = 16  # the transforms are dense, and grow with the side
_MIN_CHANNELS = 64
_MIN_BATCH_PIXELS = 128  # below this, reading the kernels dominates


class _Transforms(NamedTuple):
    input: Tensor  # (points * tiles, side)
    kernel: Tensor  # (points, 3)
    output: Tensor  # (side, points * tiles)


def convert_layer(layer: nn.Module) -> bool:
    if not (MKL_IS_FASTEST and isinstance(layer, FastConv2d) and layer.is_standard):
        return False
    is_3x3 = layer.kernel_size == (3, 3) and layer.stride == layer.padding == (1, 1)
    if is_supported := is_3x3 and min(layer.weight.shape[:2]) >= _MIN_CHANNELS:
        layer.implementations += (_convolve_if_faster,)
    return is_supported


def _convolve_if_faster(conv: FastConv2d, input: Tensor) -> Tensor | None:
    size = input.shape[2:]
    if conv.backward_dtype or input.itemsize < 4 or torch.is_autocast_enabled("cpu"):
        return None  # the transforms need at least float32
    if min(size) < 2 or max(size) > _MAX_SIDE or len(input) * size.numel() < _MIN_BATCH_PIXELS:
        return None
    kernels = conv.get_cached(size, lambda: transform_weight(conv.weight, size))
    return convolve(input, kernels, conv.bias)


def transform_weight(weight: Tensor, size: torch.Size) -> Tensor:
    """Return an (in_channels, out_channels) matrix per point, for maps of this `size`."""
    rows, columns = (_compute_transforms(side, weight.dtype) for side in size)
    matrices = torch.kron(rows.kernel, columns.kernel) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    matrices = matrices.view(len(rows.kernel), 1, -1, weight.shape[1], len(weight))
    # Repeated for each row of tiles, which avoids reordering the activations.
    return matrices.expand(-1, len(rows.input) // len(rows.kernel), -1, -1, -1).flatten(0, 2)


def convolve(input: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    batch_size, channels, height, width = input.shape
    rows, columns = (_compute_transforms(side, input.dtype) for side in (height, width))
    row_count = len(rows.input)
    tiles = (rows.input @ input.permute(2, 3, 0, 1).reshape(height, -1)).view(row_count, width, -1)
    tiles = torch.bmm(columns.input.expand(row_count, -1, -1), tiles)
    products = torch.bmm(tiles.view(len(kernels), -1, channels), kernels)
    products = products.view(row_count, len(columns.input), -1)
    output = torch.bmm(columns.output.expand(row_count, -1, -1), products).view(row_count, -1)
    output = (rows.output @ output).view(height, width, batch_size, -1).permute(2, 3, 0, 1)
    output = output.clone(memory_format=torch.channels_last)
    return output if bias is None else output.add_(bias[:, None, None])


@cache
@torch.inference_mode(False)
def _compute_transforms(side: int, dtype: torch.dtype) -> _Transforms:
    if side == 2:
        return _Transforms(*(torch.tensor(rows, dtype=dtype) for rows in _KARATSUBA))
    tiles, points = math.ceil(side / _TILE_SIZE), _TILE_SIZE + 2
    input = torch.zeros(points, tiles, tiles * _TILE_SIZE + 2, dtype=torch.float64)
    output = torch.zeros(tiles * _TILE_SIZE, points, tiles, dtype=torch.float64)
    for tile, start in enumerate(range(0, side, _TILE_SIZE)):
        input[:, tile, start : start + points] = _build_vandermonde(points).inverse().T
        output[start : start + _TILE_SIZE, :, tile] = _build_vandermonde(_TILE_SIZE).T
    input, output = input[..., 1 : side + 1].flatten(0, 1), output[:side].flatten(1)
    matrices = input, _build_vandermonde(3), output
    return _Transforms(*(matrix.to(dtype).contiguous() for matrix in matrices))


def _build_vandermonde(term_count: int) -> Tensor:
    """The map from a polynomial's coefficients to its values at the points."""
    finite = torch.vander(torch.tensor(_POINTS, dtype=torch.float64), term_count, increasing=True)
    return torch.cat([finite, torch.eye(term_count, dtype=torch.float64)[-1:]])
