"""The targets of the RPN and the heads, and the six losses of one frame."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from harness_stereo.rcnn import boxes
from harness_stereo.rcnn.targets import Cars

BINS = 28
DELTA_STDS = 0.1, 0.1, 0.2, 0.2, 0.1, 0.2
SHAPE_MEAN, SHAPE_STD = (1.6, 1.5, 4.0, 0, 0), 0.5


class Heads(NamedTuple):
    """The box head's outputs, indexed by region and class."""

    logits: Tensor  # (R, 2)
    deltas: Tensor  # (R, 2, 6)
    shapes: Tensor  # (R, 2, 5)


class Targets(NamedTuple):
    """The regression and keypoint targets of the F foreground regions."""

    deltas: Tensor
    shapes: Tensor
    bins: Tensor  # (F, 3): the bins of the keypoint and of the two boundaries, or -1


def compute_rpn_losses(
    logits: Tensor, deltas: Tensor, anchors: Tensor, labels: Tensor, car: Tensor, cars: Cars
) -> list[Tensor]:
    used, positive = labels >= 0, labels == 1
    count = used.sum().clamp_min(1)
    targets = boxes.encode_pairs(cars.pairs[car[positive]], anchors[positive, None])
    class_loss = F.cross_entropy(logits[used], labels[used], reduction="sum")
    box_loss = F.smooth_l1_loss(deltas[positive], targets.to(deltas), reduction="sum", beta=1 / 9)
    return [class_loss / count, box_loss / count / 6]


def compute_targets(regions: Tensor, car: Tensor, cars: Cars) -> Targets:
    """`regions` are (F, 2, 4) foreground pairs, and `car` is the car index of each."""
    deltas = boxes.encode_pairs(cars.pairs[car], regions) / regions.new_tensor(DELTA_STDS)
    shapes = (cars.shapes[car] - regions.new_tensor(SHAPE_MEAN)) / SHAPE_STD
    left = regions[:, 0]
    # A column of NONE goes through the same formula, as in the authors' code.
    widths = boxes.get_sizes(left)[:, :1]
    bins = ((cars.keypoints[car] - left[:, :1]) * BINS / widths).round().long()
    bins = bins.where((bins >= 0) & (bins < BINS), -1)
    largest, corner = bins[:, :4].max(1, keepdim=True)
    keypoint = (corner * BINS + largest).where(largest >= 0, -1)
    return Targets(deltas, shapes, torch.cat([keypoint, bins[:, 4:]], 1))


def compute_head_losses(
    heads: Heads, keypoints: Tensor, is_car: Tensor, targets: Targets
) -> list[Tensor]:
    """`keypoints` are the (F, 6, BINS) logits of the foreground regions; others have no loss."""

    def compute_l1(actual: Tensor, expected: Tensor) -> Tensor:
        return F.smooth_l1_loss(actual, expected.to(actual), reduction="sum") / len(is_car)

    background = heads.shapes[~is_car, 0]
    background_loss = compute_l1(background, 0 * background.detach())
    bin_losses = [
        F.cross_entropy(logits, bins, ignore_index=-1, reduction="sum") / (bins >= 0).sum().clamp(1)
        for logits, bins in zip(split_keypoints(keypoints), targets.bins.unbind(1), strict=True)
    ]
    return [
        F.cross_entropy(heads.logits, is_car.long()),
        compute_l1(heads.deltas[is_car, 1], targets.deltas),
        compute_l1(heads.shapes[is_car, 1], targets.shapes) + background_loss,
        torch.stack(bin_losses).mean(),
    ]


def split_keypoints(keypoints: Tensor) -> list[Tensor]:
    """Split into the logits of three softmaxes: all four corners' bins, and each boundary's."""
    return [keypoints[:, :4].flatten(1), keypoints[:, 4], keypoints[:, 5]]
