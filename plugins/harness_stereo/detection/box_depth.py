"""The dense geometry of a frame that has only 3D labels: its boxes on a flat road."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness_stereo.detection import geometry
from harness_stereo.detection import objects as o
from harness_stereo.detection.objects import Array, as_objects
from harness_stereo.disparity_maps import MAX_DEPTH

_CAMERA_HEIGHT = 1.65  # meters above the road, as in KITTI


def render_disparity(truth: Any, size: torch.Size) -> Tensor:
    """Return the left view's (N, H, W) disparities."""
    frames = zip(truth["objects"], truth["cameras"][:, 0].cpu().double().numpy(), strict=True)
    depths = np.stack([_render_depth(as_objects(rows), camera, size) for rows, camera in frames])
    focal_baseline = get_focal_baseline(truth)
    return focal_baseline[..., None] / torch.from_numpy(depths).to(focal_baseline)


def get_focal_baseline(truth: Any) -> Tensor:
    """Return the focal length times the baseline in meters, (N, 1)."""
    return -truth["cameras"][:, :, 0, 3].diff(dim=1)


def _render_depth(objects: Array, camera: Array, size: torch.Size) -> Array:
    """Cast a ray through each pixel. Its length is in units of depth."""
    inverse = np.linalg.inv(camera[:, :3])
    rows, columns = np.indices(size)
    rays = np.stack([columns, rows, np.ones(size)], 2) @ inverse.T
    origin = -inverse @ camera[:, 3]
    depths = _CAMERA_HEIGHT / rays[..., 1].clip(_CAMERA_HEIGHT / MAX_DEPTH)
    objects = objects[(objects[:, o.TYPE] != o.DONT_CARE) & (objects[:, o.Z] > 0)]
    boxes = geometry.clip_boxes(objects[:, o.BOX], (size[0], size[1])).round().astype(int)
    for box, (left, top, right, bottom) in zip(objects, boxes, strict=True):
        window = slice(top, bottom + 1), slice(left, right + 1)
        depths[window] = np.minimum(depths[window], _intersect_box(box, origin, rays[window]))
    return depths


def _intersect_box(box: Array, origin: Array, rays: Array) -> Array:
    """Return the depth at which each ray enters the 3D `box`, or infinity."""
    cos, sin = np.cos(box[o.ROTATION]), np.sin(box[o.ROTATION])
    axes = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
    half_sizes = box[[o.LENGTH, o.HEIGHT, o.WIDTH]] / 2
    start = axes @ (origin - box[o.LOCATION] + [0, half_sizes[1], 0])
    with np.errstate(divide="ignore", invalid="ignore"):
        limits = np.stack([(sign * half_sizes - start) / (rays @ axes.T) for sign in (-1, 1)])
    near, far = limits.min(0).max(-1), limits.max(0).min(-1)
    return np.where((near <= far) & (near > 0), near, np.inf)
