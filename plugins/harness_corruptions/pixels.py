"""Random values and pixel conversions for (N, views, C, H, W) images."""

from typing import Literal

import torch
from torch import Tensor

from harness import random_like

LEVEL_COUNT = 2**12
_LUMA_WEIGHTS = 0.299, 0.587, 0.114
_ROUNDING_TOLERANCE = 1e-3  # of a level, so that float32's k / 255 is not truncated to k - 1


def sample_per_view(
    images: Tensor, *shape: int, distribution: Literal["uniform", "normal"] = "uniform"
) -> Tensor:
    """Return (N, views, *shape) values from each sample's random stream."""
    return random_like(images.new_empty(()).expand(*images.shape[:2], *shape), distribution)


def sample_shared(
    images: Tensor, *shape: int, distribution: Literal["uniform", "normal"] = "uniform"
) -> Tensor:
    """Return (N, 1, *shape) values, which all views of a sample share."""
    return sample_per_view(images[:, :1], *shape, distribution=distribution)


def sample_levels(images: Tensor) -> Tensor:
    """Return floats like `images`, uniform on the integers below `LEVEL_COUNT`.

    A CPU's generator is the slowest part of a noise, so each of its 24-bit values gives two.
    """
    count = images[0].numel()
    values = images.new_empty(len(images), 2, (count + 1) // 2)
    noise = random_like(values[:, 0]).mul_(LEVEL_COUNT)
    values[:, 0] = noise
    values[:, 1] = noise.frac_().mul_(LEVEL_COUNT)
    return values.floor_().flatten(1)[:, :count].reshape(images.shape)


def quantize_pixels_(images: Tensor) -> Tensor:
    """Clip and truncate to 8 bits in place, as the benchmark's generator does."""
    levels = torch.add(torch.tensor(_ROUNDING_TOLERANCE), images, alpha=255, out=images)
    return levels.floor_().clamp_(0, 255).div_(255)


def to_levels(images: Tensor) -> Tensor:
    """Return the nearest 8-bit values, from 0 to 255, as floats."""
    return (images * 255).round_()


def to_gray(images: Tensor) -> Tensor:
    """(..., C, H, W) -> (..., 1, H, W)."""
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, -3)
    gray = red * _LUMA_WEIGHTS[0]
    return gray.add_(green, alpha=_LUMA_WEIGHTS[1]).add_(blue, alpha=_LUMA_WEIGHTS[2])


def match_channels(colors: Tensor, images: Tensor) -> Tensor:
    """Convert (..., 3, H, W) `colors` to the channel count, device and dtype of `images`."""
    return (to_gray(colors) if images.shape[-3] == 1 else colors).to(images)


def create_color(images: Tensor, *levels: int) -> Tensor:
    """Return the 8-bit RGB color `levels` as (C, 1, 1)."""
    return match_channels(torch.tensor(levels)[:, None, None] / 255, images)
