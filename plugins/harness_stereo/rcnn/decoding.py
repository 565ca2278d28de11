"""Decoding of one frame's head outputs into 3D detections."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness_stereo.detection.geometry import wrap_angle
from harness_stereo.detection.objects import Array
from harness_stereo.rcnn import boxes, losses
from harness_stereo.rcnn.alignment import Aligner
from harness_stereo.rcnn.losses import BINS, DELTA_STDS, SHAPE_MEAN, SHAPE_STD, Heads
from harness_stereo.rcnn.solver import Calibration, Observation, solve_pose
from harness_stereo.rcnn.targets import find_visible_ranges

_MIN_SCORE, _MAX_DEPTH = 0.05, 100
_FIELDS = "boxes", "right_boxes", "dimensions", "locations", "rotations", "scores"
_WIDTHS = [4, 4, 3, 3, 1, 1]


@dataclass(frozen=True)
class Frame:
    views: Tensor  # (2, 3, H, W), preprocessed
    scale: float
    image_size: tuple[int, int]  # the size before scaling
    calibration: Calibration
    disparity_offset: float

    def correct_depth(self, depth: Any) -> Any:
        """Return the depth after `disparity_offset` is added to the aligned disparity."""
        focal_baseline = self.calibration.focal_length * self.calibration.baseline
        return focal_baseline / (focal_baseline / depth + self.disparity_offset)


def decode_detections(
    frame: Frame, regions: Tensor, heads: Heads, predict_keypoints: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """Run the keypoint head only on the regions that NMS keeps, which gives the same result."""
    scores = heads.logits.softmax(1)[:, 1]
    deltas = heads.deltas[:, 1] * regions.new_tensor(DELTA_STDS)
    pairs = boxes.decode_pairs(deltas, regions, frame.views.shape[2:]) / frame.scale
    shapes = heads.shapes[:, 1] * SHAPE_STD + regions.new_tensor(SHAPE_MEAN)
    keep = ((scores > _MIN_SCORE) & shapes.isfinite().all(1)).nonzero().squeeze(1)
    keep = keep[boxes.apply_nms(pairs[keep, 0], scores[keep], 0.3)]
    rows = []
    if len(keep):
        left = regions[keep, 0]
        logits = losses.split_keypoints(predict_keypoints(left))
        bins = torch.stack([x.argmax(1) for x in logits], 1)
        columns = (left[:, :1] + bins % BINS * boxes.get_sizes(left)[:, :1] / BINS) / frame.scale
        inputs = pairs[keep], shapes[keep], columns, bins[:, 0] // BINS, scores[keep]
        rows = list(_localize_cars(frame, *(x.detach().cpu().double().numpy() for x in inputs)))
    table = regions.new_tensor(rows).view(-1, sum(_WIDTHS))
    fields = (x.squeeze(1) for x in table.split(_WIDTHS, 1))
    return dict(zip(_FIELDS, fields, strict=True))


def _localize_cars(
    frame: Frame, pairs: Array, shapes: Array, columns: Array, corners: Array, scores: Array
) -> Iterator[list[float]]:
    calibration, aligner = frame.calibration, Aligner(frame.views, frame.scale, frame.calibration)
    ranges = _get_boundaries(pairs[:, 0], columns[:, 1:], frame.image_size[1])
    for n, (pair, size) in enumerate(zip(pairs, shapes[:, :3], strict=True)):
        if np.diff(ranges[n]) < 3 or (pair[0, 2:] - pair[0, :2] < 10).any():
            continue
        car = Observation(pair, size, math.atan2(*shapes[n, 3:]), columns[n, 0], int(corners[n]))
        pose = solve_pose(car, calibration, frame.image_size)
        if not (np.isfinite(pose).all() and pose[2] <= _MAX_DEPTH):
            continue
        if (depth := aligner.find_depth(pair[0], ranges[n], pose, size)) is None:
            continue
        depth = frame.correct_depth(depth)
        x, y, z, rotation = solve_pose(car, calibration, frame.image_size, depth)
        location = x - calibration.offset, y, z, wrap_angle(rotation)
        if np.isfinite(location).all():
            yield [*pair.ravel(), *size[[1, 0, 2]], *location, scores[n]]


def _get_boundaries(left: Array, predicted: Array, width: int) -> Array:
    """Use the range inferred from occlusion wherever the predicted one is under half as wide."""
    depths = 1050 / left[:, 3].clip(1e-6)  # a lower bottom edge means a nearer car
    inferred, _ = find_visible_ranges(left, depths, width)
    return np.where(np.diff(predicted) < np.diff(inferred) / 2, inferred, predicted)
