"""Operations that stereo networks share, with exact forward- and reverse-mode derivatives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Stages(NamedTuple):
    """A network's output in training mode: full-size disparity maps and their loss weights."""

    maps: list[Tensor]
    weights: list[float]


class StereoNet(nn.Module):
    """Pads the normalized views at the top and right, as all the authors do, and crops the output.

    It returns the last stage in eval mode, and all stages in training mode.
    """

    multiple = 1
    smallest = 1
    loss_weights: Sequence[float] = (1,)

    def compute_stages(self, left: Tensor, right: Tensor) -> list[Tensor]:
        """Return coarse-to-fine (N, 1, h, w) disparities at their scales; eval uses the last."""
        raise NotImplementedError

    def forward(self, left: Tensor, right: Tensor) -> Tensor | Stages:
        height, width = left.shape[-2:]
        size = [max(self.smallest, side + -side % self.multiple) for side in (height, width)]
        padding = 0, size[1] - width, size[0] - height, 0
        stages = self.compute_stages(F.pad(left, padding), F.pad(right, padding))
        maps = [
            resize_disparity(stage, size)[:, 0, -height:, :width]
            for stage in (stages if self.training else stages[-1:])
        ]
        return Stages(maps, list(self.loss_weights[-len(maps) :])) if self.training else maps[0]


def resize_maps(maps: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    if tuple(maps.shape[2:]) == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=align_corners)


def resize_disparity(disparity: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a disparity map, and scale its values by the change in width."""
    ratio = size[1] / disparity.shape[-1]
    if ratio > 1:  # multiply at the smaller resolution
        return resize_maps(disparity * ratio, size)
    return resize_maps(disparity, size) * ratio if ratio < 1 else disparity


def compute_correlation(left: Tensor, right: Tensor, count: int) -> Tensor:
    """Return (N, count, H, W): the channel mean of left(x) right(x - d), and zero where x < d.

    One matrix product per image row is much faster than one pass per disparity.
    """
    width, device = left.shape[-1], left.device
    padded = F.pad(right, (count - 1, 0)).permute(0, 2, 1, 3)
    products = left.permute(0, 2, 3, 1) @ padded
    band = torch.arange(width, device=device)[:, None] + torch.arange(count, device=device).flip(0)
    volume = products.gather(3, band.expand(*products.shape[:2], -1, -1))
    return volume.permute(0, 3, 1, 2) / left.shape[1]


def stack_shifts(right: Tensor, count: int) -> Tensor:
    """Return (N, C, count, H, W): right(x - d) for each disparity d, and zero where x < d."""
    width = right.shape[-1]
    padded = F.pad(right, (count - 1, 0))
    return torch.stack([padded.narrow(-1, count - 1 - d, width) for d in range(count)], 2)


def sample_rows(maps: Tensor, columns: Tensor, count: int = 1) -> Tensor:
    """Return (N, C, count, H, W): `maps` at the (N, 1, H, W) `columns` plus 0 to `count` - 1.

    Interpolation is linear within each row, with zero padding.
    """
    floor = columns.detach().nan_to_num().floor()
    offsets = torch.arange(1, count + 2, device=maps.device)[:, None, None]
    index = (floor.long()[:, :, None] + offsets).clamp_(0, maps.shape[-1] + 1)
    padded = F.pad(maps, (1, 1))[:, :, None].expand(-1, -1, count + 1, -1, -1)
    values = padded.gather(4, index.expand(-1, maps.shape[1], -1, -1, -1))
    lower = values[:, :, :-1]
    return lower + (columns - floor)[:, :, None] * (values[:, :, 1:] - lower)


def get_right_columns(disparity: Tensor) -> Tensor:
    """Return the right-view column that corresponds to each left-view pixel."""
    return torch.arange(disparity.shape[-1], device=disparity.device) - disparity


def soft_argmax(scores: Tensor, first: int = 0) -> Tensor:
    """Return (N, 1, H, W): the expected index under a softmax of `scores`, counted from `first`."""
    values = torch.arange(first, first + scores.shape[1]).to(scores)
    return (values[None] @ scores.softmax(1).flatten(2)).unflatten(2, scores.shape[2:])
