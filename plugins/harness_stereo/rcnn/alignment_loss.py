"""An attack loss for the dense alignment, which no training loss covers."""

import numpy as np
import torch
from torch import Tensor

from harness_stereo.detection import objects as o
from harness_stereo.detection.objects import Array
from harness_stereo.rcnn.alignment import Aligner
from harness_stereo.rcnn.decoding import Frame
from harness_stereo.rcnn.targets import select_cars

_OFFSETS = 4 * np.linspace(-1, 1, 41) * np.abs(np.linspace(-1, 1, 41))  # meters from the label
_TEMPERATURE = 0.03  # of the lowest matching cost
_ERROR_SCALE = 1.0  # meters; a depth error of this size puts any car's 3D IoU below 0.7
_WEIGHT = 20  # relative to the sum of the six training losses


def compute_alignment_loss(
    frame: Frame, objects: Array, cameras: Array, car_scores: Tensor, region_cars: Tensor
) -> Tensor:
    """Return a loss that increases when a car is either undetected or aligned to a wrong depth.

    An undetected car adds no alignment gradient, so its pixels serve the network's losses.
    `car_scores` is each region's car probability, and `region_cars` its car index or -1.
    """
    errors = compute_depth_errors(frame, objects, cameras)
    if not len(errors):
        return car_scores.new_zeros(())
    is_member = region_cars == torch.arange(len(errors), device=errors.device)[:, None]
    scores = (car_scores * is_member).amax(1)
    return _WEIGHT * (1 - scores * (-errors / _ERROR_SCALE).exp()).mean()


def compute_depth_errors(frame: Frame, objects: Array, cameras: Array) -> Tensor:
    """Return, for each car of `select_cars`, the alignment error in meters at its true pose.

    The value is that of the lowest cost, and the gradient that of a softmin over the costs.
    """
    cars, measurements = select_cars(objects, cameras, frame.image_size)
    if not len(cars):
        return frame.views.new_zeros(0)
    aligner = Aligner(frame.views, frame.scale, frame.calibration)
    errors = []
    for car, left_view in zip(cars, measurements[:, 0], strict=True):
        pose = car[o.X : o.SCORE] + np.array([frame.calibration.offset, 0, 0, 0])
        size = car[[o.WIDTH, o.HEIGHT, o.LENGTH]]
        # The detector's sparse pixel grid moves with its predicted box, so all pixels count here.
        surface = aligner.sample_surface(left_view[:4], left_view[8:], pose, size, is_dense=True)
        if not len(surface):
            errors.append(frame.views.new_zeros(()))
            continue
        depths = (car[o.Z] + _OFFSETS).clip(1.5)
        costs = aligner.compute_costs(aligner.views.new_tensor(surface), depths)
        distances = costs.new_tensor(np.abs(frame.correct_depth(depths) - car[o.Z]))
        temperature = _TEMPERATURE * costs.detach().min().clamp_min(len(surface))
        expected = (-costs / temperature).softmax(0) @ distances
        errors.append(distances[costs.argmin()] + (expected - expected.detach()))
    return torch.stack(errors)
