"""Row-wise IoU of two arrays of objects, in KITTI's three measures."""

import numpy as np
import shapely

from harness_stereo.detection.geometry import compute_area, compute_corners
from harness_stereo.detection.objects import BOX, HEIGHT, LENGTH, WIDTH, Array, X, Y, Z


def intersect_2d(first: Array, second: Array) -> Array:
    a, b = first[:, BOX], second[:, BOX]
    sides = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])
    return sides.clip(0).prod(1)


def compute_ious(first: Array, second: Array) -> dict[str, Array]:
    """Return the IoU in the image (`2d`), in the bird's-eye view (`bev`) and in 3D (`3d`)."""
    both = first, second
    ground = _intersect_bev(first, second)
    bottom = np.minimum(first[:, Y], second[:, Y])
    top = np.maximum(*(rows[:, Y] - rows[:, HEIGHT] for rows in both))
    box_areas = [compute_area(rows[:, BOX]) for rows in both]
    areas = [rows[:, WIDTH] * rows[:, LENGTH] for rows in both]
    volume = areas[0] * first[:, HEIGHT] + areas[1] * second[:, HEIGHT]
    return {
        "2d": _compute_iou(intersect_2d(*both), box_areas[0] + box_areas[1]),
        "bev": _compute_iou(ground, areas[0] + areas[1]),
        "3d": _compute_iou(ground * (bottom - top).clip(0), volume),
    }


def divide_or_zero(overlap: Array, total: Array) -> Array:
    return np.divide(overlap, total, out=np.zeros(len(overlap)), where=(overlap > 0) & (total > 0))


def _compute_iou(intersection: Array, total: Array) -> Array:
    return divide_or_zero(intersection, total - intersection)


def _intersect_bev(first: Array, second: Array) -> Array:
    both = first, second
    radii = sum(np.hypot(rows[:, WIDTH], rows[:, LENGTH]) for rows in both) / 2
    is_near = np.hypot(*(first - second)[:, [X, Z]].T) < radii
    for rows in both:
        is_near &= (rows[:, WIDTH] > 0) & (rows[:, LENGTH] > 0)
    shapes = (shapely.polygons(compute_corners(rows[is_near])[:, :4, ::2]) for rows in both)
    areas = np.zeros(len(first))
    areas[is_near] = shapely.area(shapely.intersection(*shapes))
    return areas
