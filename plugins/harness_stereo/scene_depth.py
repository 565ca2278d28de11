"""The dense geometry of both views, from the ground truth of either stereo task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from harness import BadInput
from harness_stereo.detection.box_depth import get_focal_baseline, render_disparity
from harness_stereo.disparity.ground_truth import interpolate_disparity
from harness_stereo.disparity_maps import MAX_DEPTH, fill_holes, find_left_columns


def compute_view_depths(truth: Any, size: torch.Size) -> Tensor:
    """Return the (N, 2, H, W) depths of both views in meters, up to `MAX_DEPTH`."""
    disparities = compute_view_disparities(truth, size)
    focal_baseline, offset = get_calibration(truth)[..., None]
    return focal_baseline / (disparities + offset).maximum(focal_baseline / MAX_DEPTH)


def compute_view_disparities(truth: Any, size: torch.Size) -> Tensor:
    """Return the (N, 2, H, W) disparities of both views."""
    left = (render_disparity if _has_boxes(truth) else interpolate_disparity)(truth, size)
    sources = find_left_columns(left)
    right = fill_holes(left.gather(2, sources.clamp_min(0)), sources >= 0)
    return torch.stack([left, right], 1)


def _has_boxes(truth: Any) -> bool:
    return isinstance(truth, Mapping) and "cameras" in truth and "disparity" not in truth


def get_calibration(truth: Any) -> Tensor:
    """Return the focal length times the baseline, and the disparity offset, as (2, N, 1, 1)."""
    if _has_boxes(truth):
        values = F.pad(get_focal_baseline(truth), (0, 1))
    elif isinstance(truth, Mapping) and "camera" in truth:
        values = truth["camera"]
    else:
        raise BadInput(
            "depth requires a camera calibration, which this dataset does not have; set "
            "'focal_baseline' to the focal length in pixels times the baseline in meters"
        )
    return values.T[..., None, None].float()
