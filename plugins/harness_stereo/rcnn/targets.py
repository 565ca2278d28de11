"""The heads' ground truth, computed from KITTI's 3D labels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness_stereo.detection import geometry
from harness_stereo.detection import objects as o
from harness_stereo.detection.objects import Array

NONE = -1


class Cars(NamedTuple):
    pairs: Tensor  # (M, 2, 4)
    shapes: Tensor  # (M, 5): width, height, length, and the sine and cosine of alpha
    keypoints: Tensor  # (M, 6): the columns of four bottom corners and two boundaries, or NONE

    def scale_pixels(self, scale: float, width: int) -> "Cars":
        columns = self.keypoints * scale
        is_inside = (columns >= 0) & (columns <= width - 1)
        return Cars(self.pairs * scale, self.shapes, columns.where(is_inside, NONE))


def select_cars(objects: Array, cameras: Array, image_size: tuple[int, int]) -> tuple[Array, Array]:
    """Return the valid cars, and (M, 2, 10): their box and six keypoint columns in each view."""
    objects = objects[np.isin(objects[:, o.TYPE], [o.CAR, o.VAN, o.TRUCK, o.MISC])]
    views = np.zeros((len(objects), 2, 10))
    present = np.ones(len(objects), dtype=bool)
    for view, camera in enumerate(cameras):  # objects hidden in the left view are skipped next
        views[present, view], present[present] = _project_objects(
            objects[present], camera, image_size
        )
    is_valid = (
        present
        & (objects[:, o.TYPE] == o.CAR)
        & (objects[:, o.TRUNCATION] < 0.98)
        & (objects[:, o.OCCLUSION] < 3)
        & (views[:, 0, 3] - views[:, 0, 1] > 10)
        & (views[:, :, 9] - views[:, :, 8] > 3).all(1)
    )
    return objects[is_valid], views[is_valid]


def create_cars(
    objects: Array, cameras: Array, image_size: tuple[int, int], device: torch.device
) -> Cars:
    objects, views = select_cars(objects, cameras, image_size)
    alpha = objects[:, o.ALPHA]
    sizes = objects[:, [o.WIDTH, o.HEIGHT, o.LENGTH]]
    shapes = np.column_stack([sizes, np.sin(alpha), np.cos(alpha)])
    fields = views[:, :, :4], shapes, views[:, 0, 4:]
    return Cars(*(torch.tensor(x, dtype=torch.float32, device=device) for x in fields))


def find_visible_ranges(boxes: Array, depths: Array, width: int) -> tuple[Array, Array]:
    """Return each box's unoccluded column range and whether it is visible, by the authors' rule."""
    nearest = np.zeros(width + 1)
    segments = [nearest[int(left) : int(right) + 1] for left, right in boxes[:, ::2]]
    for segment, depth in zip(segments, depths, strict=True):
        segment[:] = np.where(segment == 0, depth, np.minimum(segment, (segment + depth) / 2))
    ranges, is_visible = boxes[:, ::2].copy(), np.ones(len(boxes), dtype=bool)
    for index, (segment, depth) in enumerate(zip(segments, depths, strict=True)):
        is_occluded, start = segment < depth, int(boxes[index, 0])
        if not len(segment) or (is_occluded[0] and is_occluded[-1]):
            ranges[index, 1], is_visible[index] = ranges[index, 0], False
            continue
        if not is_occluded[0]:
            ranges[index, 1] = start + np.flatnonzero(~is_occluded)[-1]
        if not is_occluded[-1] and is_occluded.any():
            ranges[index, 0] = start + np.flatnonzero(is_occluded)[-1]
    return ranges, is_visible


def _project_objects(
    objects: Array, camera: Array, image_size: tuple[int, int]
) -> tuple[Array, Array]:
    points = geometry.compute_corners(objects)
    pixels = geometry.project_points(points, camera)
    boxes = geometry.clip_boxes(geometry.enclose_pixels(pixels), image_size)
    columns = np.nan_to_num(pixels[:, :4, 0], nan=NONE)
    first, last = columns.min(1, keepdims=True), columns.max(1, keepdims=True)
    is_behind = (columns > first) & (columns < last) & (points[:, :4, 2] > objects[:, o.Z, None])
    columns[is_behind] = NONE
    ranges, is_visible = find_visible_ranges(boxes, objects[:, o.Z], image_size[1])
    is_visible &= columns.sum(1) > 4 * NONE
    is_in_range = (columns >= ranges[:, :1] - 5) & (columns <= ranges[:, 1:] + 5)
    is_between = (columns >= first + 3) & (columns <= last - 3)
    return np.hstack([boxes, np.where(is_in_range & is_between, columns, NONE), ranges]), is_visible
