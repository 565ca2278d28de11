"""3D convolutions. For a single thin volume, torch's CPU kernel is ten times slower."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.acceleration.cpu.linear import LinearMap
from harness.acceleration.layers import ChannelsLastConv3d, replace_class, to_channels_last

# Depth times channels. Up to here, multiplying zeros costs less than idle SIMD lanes.
_MAX_BANDED_CHANNELS = 32


def convert_layer(layer: nn.Module) -> bool:
    return _is_supported(layer) and replace_class(layer, ChannelsLastConv3d, FastConv3d)


def convert_trainable_layer(layer: nn.Module) -> bool:
    return _is_supported(layer) and replace_class(layer, nn.Conv3d, TrainingConv3d)


def _is_supported(layer: nn.Module) -> bool:
    if not (isinstance(layer, nn.Conv3d) and torch.backends.mkldnn.is_available()):
        return False
    padded_size = tuple(2 * side + 1 for side in layer._reversed_padding_repeated_twice[::-2])
    keeps_size = layer.kernel_size == padded_size and layer.stride == layer.dilation == (1, 1, 1)
    return keeps_size and layer.groups == 1 and layer.padding_mode == "zeros"


class FastConv3d(ChannelsLastConv3d):
    """Equivalent to a size-preserving `nn.Conv3d`. Only its input gets a gradient."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 5 or input.dtype != torch.float32:
            return super().forward(input)
        kernels, depth = vars(self).setdefault("_kernels", {}), input.shape[2]
        if depth not in kernels:
            kernel = _compute_kernel(self.weight, depth)
            adjoint = kernel.transpose(0, 1).flip(list(range(2, kernel.dim())))
            kernels[depth] = kernel, to_channels_last(adjoint)
        return LinearMap.apply(input, _convolve, *kernels[depth], self.bias)


class TrainingConv3d(nn.Conv3d):
    """Equivalent to a size-preserving `nn.Conv3d`, in 2D convolutions that autograd can follow."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 5:
            return super().forward(input)
        if _is_thin(self.weight, depth := input.shape[2]):
            return _convolve(input, _compute_kernel(self.weight, depth), self.bias)
        if len(input) > 1:  # torch then selects oneDNN
            return super().forward(input)
        # Each slice becomes an image, with its neighboring slices as further channels.
        radius, *padding = (side // 2 for side in self.kernel_size)
        slices = F.pad(input[0].permute(1, 2, 3, 0), (0, 0, 0, 0, 0, 0, radius, radius))
        images = torch.cat([slices[start : start + depth] for start in range(2 * radius + 1)], 3)
        kernel = self.weight.transpose(1, 2).flatten(1, 2)
        output = F.conv2d(images.permute(0, 3, 1, 2), kernel, self.bias, 1, padding)
        return output[None].transpose(1, 2)


def _is_thin(weight: Tensor, depth: int) -> bool:
    return depth * max(weight.shape[:2]) <= _MAX_BANDED_CHANNELS


def _compute_kernel(weight: Tensor, depth: int) -> Tensor:
    """For a thin volume: a banded 2D kernel, (depth * out_channels, depth * in_channels, H, W)."""
    if _is_thin(weight, depth):
        bands = _create_bands(depth, weight.shape[2]).to(weight)
        weight = torch.einsum("abk,oikhw->aobihw", bands, weight).flatten(2, 3).flatten(0, 1)
    return to_channels_last(weight)


@cache
@torch.inference_mode(False)
def _create_bands(depth: int, size: int) -> Tensor:
    """(depth, depth, size): whether a kernel slice connects an output slice to an input slice."""
    indices = torch.arange(depth)
    return (indices - indices[:, None] + size // 2)[..., None] == torch.arange(size)


def _convolve(volume: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    padding, ones = [side // 2 for side in kernel.shape[2:]], [1] * (kernel.dim() - 2)
    if kernel.dim() == 5:
        volume = to_channels_last(volume)
        return torch.mkldnn_convolution(volume, kernel, bias, padding, ones, ones, 1)
    depth = volume.shape[2]
    image = volume.permute(0, 3, 4, 2, 1).contiguous().flatten(3).permute(0, 3, 1, 2)
    output = F.conv2d(image, kernel, None if bias is None else bias.repeat(depth), 1, padding)
    # Elementwise layers preserve this memory order, so the next convolution needs no copy.
    return output.unflatten(1, (depth, -1)).transpose(1, 2)
