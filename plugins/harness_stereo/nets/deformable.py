"""Modulated deformable convolution (Zhu et al. 2019), with no compiled operator.

torchvision's is several times slower on a CPU, has no second derivative, and in forward mode
returns zeros without an error.
"""

import math

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F

_GROUPS, _KERNEL_AREA, _DILATION = 2, 9, 2


class DeformableConv(nn.Module):
    """AANet's variant: 3 x 3 kernel, dilation 2, two offset groups, and a mask of 2 * sigmoid."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        bound = 1 / math.sqrt(_KERNEL_AREA * inputs)
        weight = torch.empty(outputs, inputs, 3, 3).uniform_(-bound, bound)
        self.deform_conv = nn.ParameterDict({"weight": weight})
        self.offset_conv = nn.Conv2d(
            inputs, 3 * _GROUPS * _KERNEL_AREA, 3, stride, _DILATION, _DILATION, _GROUPS
        )
        for parameter in self.offset_conv.parameters():
            nn.init.zeros_(parameter)

    def forward(self, maps: Tensor) -> Tensor:
        offsets, mask = self.offset_conv(maps).split(2 * _GROUPS * _KERNEL_AREA, 1)
        weight = self.deform_conv["weight"]
        return deform_conv(maps, offsets, 2 * mask.sigmoid(), weight, self.stride)


def deform_conv(maps: Tensor, offsets: Tensor, mask: Tensor, weight: Tensor, stride: int) -> Tensor:
    """`offsets` and `mask` are laid out as for `torchvision.ops.deform_conv2d`."""
    count, _, height, width = offsets.shape
    kernel = _DILATION * torch.arange(-1, 2, device=maps.device)
    rows = stride * torch.arange(height, device=maps.device)[:, None] + kernel.view(3, 1, 1, 1)
    columns = stride * torch.arange(width, device=maps.device) + kernel.view(3, 1, 1)
    dy, dx = offsets.reshape(count * _GROUPS, 3, 3, 2, height, width).unbind(3)
    grouped = maps.reshape(count * _GROUPS, -1, *maps.shape[2:]).contiguous()
    sampled = sample_bilinear(grouped, (rows + dy).flatten(1, 3), (columns + dx).flatten(1, 3))
    patches = sampled * mask.reshape(count * _GROUPS, 1, -1, width)
    output = weight.flatten(1) @ patches.reshape(count, -1, height * width)
    return output.unflatten(2, (height, width))


def sample_bilinear(maps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return (N, C, h, w): `maps` at the (N, h, w) fractional pixels, with zero padding.

    `grid_sample` has no forward mode, so the tangent is computed here, with ordinary operations
    that are differentiable in turn.
    """
    (maps, d_maps), (rows, d_rows), (columns, d_columns) = map(
        forward_ad.unpack_dual, (maps, rows, columns)
    )
    values = _sample_grid(maps, rows, columns)
    terms = [] if d_maps is None else [_sample_grid(d_maps, rows, columns)]
    # The derivative of linear interpolation is the difference of the two neighboring pixels.
    if d_rows is not None:
        diffs = F.pad(maps, (0, 0, 1, 1)).diff(dim=2)
        terms.append(d_rows[:, None] * _sample_grid(diffs, rows.detach().floor() + 1, columns))
    if d_columns is not None:
        diffs = F.pad(maps, (1, 1)).diff(dim=3)
        terms.append(d_columns[:, None] * _sample_grid(diffs, rows, columns.detach().floor() + 1))
    return forward_ad.make_dual(values, sum(terms[1:], terms[0])) if terms else values


def _sample_grid(maps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    height, width = maps.shape[2:]
    grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], 3)
    return F.grid_sample(maps, grid, align_corners=False)
