"""The ground truth of the `disparity` task.

It is the left view's (H, W) disparity in pixels, or a mapping with it under `disparity`. A pixel is
valid if that is finite and positive. The mapping may also have:

- `valid`, an (H, W) mask. A pixel is then valid if it is in the mask, finite and not zero, so
  negative disparities count.
- `foreground`, an (H, W) mask.
- `camera`, (focal length times baseline in meters, offset), so that the depth is
  camera[0] / (disparity + offset).
- `threshold_scale`, which multiplies the thresholds of the `bad-N` metrics.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from harness_stereo.disparity_maps import fill_holes


def get_true_disparity(ground_truth: Any) -> Tensor:
    """Return the (N, H, W) ground-truth disparity, with zero at invalid pixels."""
    fields = ground_truth if isinstance(ground_truth, Mapping) else {"disparity": ground_truth}
    maps = fields["disparity"]
    maps = maps if maps.is_floating_point() else maps.float()
    maps = maps.reshape(len(maps), *maps.shape[-2:]).nan_to_num(0, 0, 0)
    if "valid" in fields:
        return maps.masked_fill_(fields["valid"].reshape(maps.shape) == 0, 0)
    return maps.clamp_min_(0)


def interpolate_disparity(ground_truth: Any, size: torch.Size) -> Tensor:
    """Return the (N, H, W) ground-truth disparity, interpolated at invalid pixels."""
    return fill_holes(disparity := get_true_disparity(ground_truth), disparity != 0)


def average_valid_pixels(values: Tensor, expected: Tensor) -> Tensor:
    """Return (N,) means; zero for a sample without valid pixels, as a training crop may be."""
    is_valid = expected != 0
    return values.where(is_valid, 0).sum((1, 2)) / is_valid.sum((1, 2)).clamp_min(1)
