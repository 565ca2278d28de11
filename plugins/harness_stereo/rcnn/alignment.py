"""Dense alignment: the depth that minimizes a car's photometric error between the two views."""

import math

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from harness_stereo.detection.objects import Array
from harness_stereo.rcnn.solver import Calibration

_SAMPLES, _MARGIN = 56, 0.01


class Aligner:
    def __init__(self, views: Tensor, scale: float, calibration: Calibration) -> None:
        """`views` are the network's (2, 3, H, W) inputs, at `scale` times the image size."""
        self.views = F.interpolate(views.float(), scale_factor=2, mode="bilinear")
        self.zoom, self.calibration = 2 * scale, calibration

    def find_depth(self, box: Array, boundaries: Array, pose: Array, size: Array) -> float | None:
        """Return the aligned depth, or None if no pixel in the box's lower half is on the car."""
        surface = self.sample_surface(box, boundaries, pose, size)
        if not len(surface):
            return None
        pixels = self.views.new_tensor(surface)
        coarse = self._minimize_cost(pixels, (pose[2] - 12.5 + 0.5 * np.arange(50)).clip(1.5))
        return self._minimize_cost(pixels, coarse - 0.5 + 0.05 * np.arange(20))

    def sample_surface(
        self, box: Array, boundaries: Array, pose: Array, size: Array, is_dense: bool = False
    ) -> Array:
        """Return the (column, row, depth relative to the center) of pixels on the car.

        With `is_dense`, sample every pixel of the original image, however large the box is.
        """
        (_, top, _, bottom), (first, last) = box * self.zoom, boundaries * self.zoom
        height, width = self.views.shape[2:]
        limit = _SAMPLES * self.zoom if is_dense else np.inf
        extents = np.minimum([bottom - top, last - first], limit)
        rows = _sample_range((top + bottom) / 2, bottom - 0.1 * (bottom - top), extents[0], height)
        columns = _sample_range(first, last, extents[1], width)
        columns, rows = map(np.ravel, np.meshgrid(columns, rows))
        focal_length, center_x, center_y = np.multiply(self.calibration[:3], self.zoom)
        ray_x, ray_y = (columns - center_x) / focal_length, (rows - center_y) / focal_length
        depths = _intersect_box(np.stack([ray_x, ray_y, np.ones(len(rows))], 1), pose, size)
        return np.stack([columns, rows, depths - pose[2]], 1)[~np.isnan(depths)]

    def _minimize_cost(self, pixels: Tensor, depths: Array) -> float:
        return float(depths[int(self.compute_costs(pixels, depths).argmin())])

    def compute_costs(self, pixels: Tensor, depths: Array) -> Tensor:
        """For each of `depths`, the summed absolute difference between the views at `pixels`."""
        columns, rows, offsets = pixels.unbind(1)
        focal_baseline = self.calibration.focal_length * self.zoom * self.calibration.baseline
        matches = columns - focal_baseline / (pixels.new_tensor(depths)[:, None] + offsets)
        # The rows are integers, so only the columns need interpolation.
        width = self.views.shape[3]
        matches = matches.nan_to_num().clamp_(0, width - 1)
        lower = matches.floor().clamp_max_(width - 2)
        left, right = self.views.flatten(2)
        index, left_index = rows.long() * width + lower.long(), rows.long() * width + columns.long()
        sampled = right[:, index].lerp_(right[:, index + 1], matches - lower)
        return sampled.sub_(left[:, None, left_index]).abs_().sum((0, 2))


def _sample_range(start: float, stop: float, extent: float, limit: int) -> Array:
    step = max(1, int(extent / _SAMPLES))
    return np.arange(max(0, int(start + 0.5)), min(limit, int(stop + 0.5)), step)


def _intersect_box(rays: Array, pose: Array, size: Array) -> Array:
    """Return each ray's depth on one of the three faces at the nearest corner, or NaN."""
    cos, sin = math.cos(pose[3]), math.sin(pose[3])
    axes = np.array([[cos, 0, -sin], [sin, 0, cos], [0, 1, 0]])
    half = size[[2, 0, 1]] / 2
    origin, rays = axes @ ((0, half[2], 0) - pose[:3]), rays @ axes.T
    depths = np.full(len(rays), np.nan)
    with np.errstate(all="ignore"):
        for axis in (2, 1, 0):  # vertical faces come last and take precedence
            depth = (math.copysign(half[axis], origin[axis]) - origin[axis]) / rays[:, axis]
            is_hit = (np.abs(origin + depth[:, None] * rays) <= half + _MARGIN).all(1)
            depths[is_hit] = depth[is_hit]
    return depths
