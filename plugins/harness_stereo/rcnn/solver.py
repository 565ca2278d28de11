"""Least-squares estimation of a car's pose from its boxes, size and keypoint.

A pose is (x, y, z, rotation) in the left camera's frame. The rotation is KITTI's; the authors'
heading is that plus pi / 2.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import leastsq

from harness_stereo.detection.geometry import compute_footprints, wrap_angle
from harness_stereo.detection.objects import Array

_X_MARGIN, _Y_MARGIN = 20, 10  # a box edge this close to the image border is truncated
# (min alpha, max alpha) in degrees, and the corners that touch the box's left, right and bottom
# edges. The first matching row applies.
_EDGE_CORNERS = (
    (-94, -86, (0, 3, 3)),
    (-176, -94, (1, 3, 0)),
    (-180, -176, (1, 0, 0)),
    (176, 180, (1, 0, 0)),
    (94, 176, (2, 0, 1)),
    (86, 94, (2, 1, 1)),
    (4, 86, (3, 1, 2)),
    (-4, 4, (3, 2, 2)),
    (-86, -4, (0, 2, 3)),
)


class Calibration(NamedTuple):
    focal_length: float
    center_x: float
    center_y: float
    baseline: float
    offset: float  # x in the left camera's frame minus x in the labels' frame

    @classmethod
    def from_cameras(cls, cameras: Array) -> Self:
        left, right = cameras.tolist()
        focal, _, center_x, shift = left[0]
        return cls(focal, center_x, left[1][2], (shift - right[0][3]) / focal, shift / focal)


class Observation(NamedTuple):
    """The heads' predictions for one car, in pixels of the original image."""

    pair: Array  # (2, 4)
    size: Array  # width, height, length
    alpha: float
    keypoint: float
    corner: int


def solve_pose(
    car: Observation,
    calibration: Calibration,
    image_size: tuple[int, int],
    depth: float | None = None,
) -> Array:
    """Return the pose. Given `depth`, z is fixed to it and the right box is not used."""
    (x1, y1, x2, y2), (right_x1, _, right_x2, _) = car.pair.tolist()
    focal_length, center_x, center_y, baseline, _ = calibration
    width, height, length = car.size.tolist()
    is_truncated = x1 < _X_MARGIN or x2 > image_size[1] - _X_MARGIN
    alpha = car.alpha if is_truncated else _estimate_alpha(car)
    degrees = math.degrees(wrap_angle(alpha))
    left, right, bottom = next(row for low, high, row in _EDGE_CORNERS if low <= degrees <= high)
    columns = np.array([x1, x2, car.keypoint, right_x1, right_x2]) - center_x
    observed = np.array([*columns, y2 - center_y, y1 - center_y]) / focal_length
    uses_right = is_truncated and depth is None
    weights = np.array(
        [
            x1 >= _X_MARGIN,
            x2 <= image_size[1] - _X_MARGIN,
            2 * (not is_truncated),
            uses_right and right_x1 >= _X_MARGIN,
            uses_right and right_x2 <= image_size[1] - _X_MARGIN,
            y2 <= image_size[0] - _Y_MARGIN,
            y1 >= _Y_MARGIN,
        ]
    )
    touching = [left, right, car.corner, left, right, bottom, (bottom + 2) % 4]
    camera_x = np.array([0, 0, 0, baseline, baseline])

    def compute_residuals(pose: Array) -> Array:
        x, y, rotation, z = *pose[:3], depth or pose[3]
        xs, zs = compute_footprints(x, z, width, length, rotation)
        projected = np.append(xs[touching[:5]] - camera_x, (y, y - height)) / zs[touching]
        angle_error = rotation - math.atan2(x, z) - alpha
        return np.append(weights * (projected - observed), is_truncated * angle_error)

    with np.errstate(all="ignore"):
        z = depth or baseline / ((observed[0] + observed[1] - observed[3] - observed[4]) / 2)
        x, y = z * (observed[0] + observed[1]) / 2, z * (observed[5] + observed[6]) / 2 + height / 2
        start = [x, y, alpha + math.atan2(x, z), z][: 3 if depth else 4]
        solution = leastsq(compute_residuals, start, full_output=True, maxfev=300)[0]
    return np.array([solution[0], solution[1], depth or solution[3], solution[2]])


def _estimate_alpha(car: Observation) -> float:
    x1, _, x2, _ = car.pair[0]
    fraction = np.clip((car.keypoint - x1) / (x2 - x1), -1, 1)
    return (-math.pi / 2, math.pi, math.pi / 2, 0)[car.corner] - math.asin(fraction)
