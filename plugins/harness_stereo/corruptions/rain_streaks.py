"""Renders the raindrops near a stereo rig as streaks, from one set of 3D positions per pair."""

import math

import torch
from torch import Tensor

from harness import random_like

_FOCAL_LENGTH = 0.58  # in image widths, as in KITTI; a disparity map does not determine it
_NEAR, _FAR = 0.3, 5.0  # meters; a farther drop is too faint to see on its own
_MARGIN = 1.0  # meters beside the left view's frustum, for the drops of the right view
_MIN_DIAMETER = 1.0  # mm
_EXPOSURE_SECONDS = 0.005
_MAX_SLANT = 0.3  # horizontal over vertical speed


def render_streaks(depths: Tensor, calibration: Tensor, rate: float) -> Tensor:
    """Return the fraction of each pixel and its exposure that drops cover, shape (N, 2, H, W).

    depths: the scene's, (N, 2, H, W), which hides the drops behind it.
    calibration: (N or 1, 2); a disparity is calibration[:, 0] / depth - calibration[:, 1].
    rate: in mm/h, which gives the drops' number and sizes (Marshall and Palmer 1948).
    """
    count, _, height, width = depths.shape
    focal_length = _FOCAL_LENGTH * width
    box = _FAR * width / focal_length + 2 * _MARGIN, _FAR * height / focal_length, _FAR - _NEAR
    decay = 4.1 * rate**-0.21  # per mm of diameter
    drop_count = round(8000 / decay * math.exp(-decay * _MIN_DIAMETER) * math.prod(box))
    slants = (2 * random_like(depths.new_empty(count)) - 1) * _MAX_SLANT
    x, y, z, quantiles = random_like(depths.new_empty(count, 4, drop_count)).unbind(1)
    z = _NEAR + z * box[2]
    scales, diameters = focal_length / z, _MIN_DIAMETER - torch.log1p(-quantiles) / decay
    speeds = 9.65 - 10.3 * torch.exp(-0.6 * diameters)  # terminal velocity in m/s
    columns, rows = (
        width / 2 + (x - 0.5) * box[0] * scales,
        height / 2 + (y - 0.5) * box[1] * scales,
    )
    lengths, areas = speeds * _EXPOSURE_SECONDS * scales, (diameters * scales / 2000) ** 2 * math.pi
    disparities = calibration[:, :1] / z - calibration[:, 1:]
    coverage = torch.zeros_like(depths)
    for n in range(count):
        for view, view_columns in enumerate((columns[n], columns[n] - disparities[n])):
            drops = torch.stack([view_columns, rows[n], z[n], lengths[n], areas[n]])
            coverage[n, view] = _rasterize_streaks(drops, slants[n], depths[n, view])
    return coverage


def _rasterize_streaks(drops: Tensor, slant: Tensor, depth: Tensor) -> Tensor:
    """Spread each drop's area evenly over the rows that it crosses, and over two columns.

    drops: (5, M); the column and row of each streak's center, its depth, length and area.
    """
    height, width = depth.shape
    columns, rows, _, lengths, _ = drops
    is_near_image = (columns - width / 2).abs() < width / 2 + lengths + 1
    drops = drops[:, is_near_image & ((rows - height / 2).abs() < height / 2 + lengths)]
    row_counts = drops[3].ceil().long()
    owners = torch.repeat_interleave(row_counts)
    first_indices = row_counts.cumsum(0) - row_counts
    steps = torch.arange(len(owners), device=owners.device) - first_indices[owners]
    columns, rows, z, _, areas = drops[:, owners]
    offsets = steps - row_counts[owners] // 2
    columns, rows = columns + slant * offsets, rows.floor().long() + offsets
    neighbors = columns.floor() + torch.arange(2, device=columns.device)[:, None]
    weights = (1 - (neighbors - columns).abs()) * areas / row_counts[owners]
    is_inside = (neighbors >= 0) & (neighbors < width) & (rows >= 0) & (rows < height)
    pixels = (rows * width + neighbors.long()) * is_inside
    weights = weights * (is_inside & (z < depth.flatten()[pixels]))
    coverage = depth.new_zeros(height * width).index_add_(0, pixels.flatten(), weights.flatten())
    return coverage.view(height, width)
