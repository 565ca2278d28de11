"""Geometry of 3D boxes and of their 2D projections."""

from typing import Any

import numpy as np

from harness_stereo.detection.objects import HEIGHT, LENGTH, ROTATION, WIDTH, Array, X, Y, Z

# Offsets of the bottom corners in box lengths (forward) and widths (left), from the rear left.
_FORWARD, _LEFT = np.array([-1, 1, 1, -1]) / 2, np.array([1, 1, -1, -1]) / 2


def compute_footprints(x: Any, z: Any, width: Any, length: Any, yaw: Any) -> tuple[Array, Array]:
    """Return the x and z coordinates of the four bottom corners, along a new last axis."""
    forward, left = np.multiply.outer(length, _FORWARD), np.multiply.outer(width, _LEFT)
    cos, sin, x, z = (np.asarray(v)[..., None] for v in (np.cos(yaw), np.sin(yaw), x, z))
    return x + forward * cos + left * sin, z - forward * sin + left * cos


def compute_corners(objects: Array) -> Array:
    """Return the (M, 8, 3) corners: those of the bottom face, then those of the top face."""
    x, z = compute_footprints(*objects[:, [X, Z, WIDTH, LENGTH, ROTATION]].T)
    y = objects[:, Y, None] - objects[:, HEIGHT, None] * np.repeat([0, 1], 4)
    return np.stack([np.tile(x, 2), y, np.tile(z, 2)], 2)


def project_points(points: Array, camera: Array) -> Array:
    """Return (column, row) pixels under a 3 x 4 matrix; NaN for points behind the camera."""
    homogeneous = points @ camera[:, :3].T + camera[:, 3]
    return homogeneous[..., :2] / np.where(homogeneous[..., 2:] > 0, homogeneous[..., 2:], np.nan)


def enclose_pixels(pixels: Array) -> Array:
    """Return the (M, 4) bounding boxes of (M, K, 2) pixels."""
    return np.nan_to_num(np.concatenate([np.fmin.reduce(pixels, 1), np.fmax.reduce(pixels, 1)], 1))


def clip_boxes(boxes: Array, size: tuple[int, int]) -> Array:
    return boxes.clip(0, [size[1] - 1, size[0] - 1] * 2)


def compute_area(boxes: Array) -> Array:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def wrap_angle(angle: Any) -> Any:
    return (angle + np.pi) % (2 * np.pi) - np.pi


def compute_alpha(rotation: Any, x: Any, z: Any) -> Any:
    """Return KITTI's observation angle alpha."""
    return wrap_angle(rotation - np.arctan2(x, z))
