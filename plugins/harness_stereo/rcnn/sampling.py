"""Sampling of the anchors and regions that a frame's loss is computed on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from harness_stereo.rcnn import boxes

_ANCHORS, _POSITIVE_ANCHORS = 512, 256


def create_generator(module: nn.Module) -> torch.Generator | None:
    """In eval mode, return a fixed-seed generator, so that a frame's loss is deterministic."""
    return None if module.training else torch.Generator().manual_seed(0)


def label_anchors(
    anchors: Tensor, cars: Tensor, image_size: Sequence[int], rng: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Return each anchor's label (1, 0, or -1 if ignored) and its best-matching car's index."""
    x1, y1, x2, y2 = anchors.unbind(1)
    inside = _find_indices((x1 >= 0) & (y1 >= 0) & (x2 < image_size[1]) & (y2 < image_size[0]))
    unions = torch.cat([cars[:, :, :2].amin(1), cars[:, :, 2:].amax(1)], 1)
    overlaps = boxes.compute_iou(unions, anchors[inside])
    best, car = _match_best(overlaps)
    is_positive = best >= 0.7
    if overlaps.numel():
        is_positive |= ((overlaps == overlaps.amax(1, keepdim=True)) & (overlaps > 0)).any(0)
    positives, negatives = inside[is_positive], inside[(best < 0.3) & ~is_positive]
    labels = torch.full_like(anchors[:, 0], -1, dtype=torch.long)
    labels[_sample_unique(positives, _POSITIVE_ANCHORS, rng)] = 1
    labels[_sample_unique(negatives, max(0, _ANCHORS - len(positives)), rng)] = 0
    return labels, torch.zeros_like(labels).index_copy_(0, inside, car)


def sample_rois(
    proposals: Tensor, cars: Tensor, count: int, rng: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Return `count` pairs, up to a quarter of them foreground, and each one's car index or -1."""
    pairs = torch.cat([proposals[proposals.flatten(1).any(1)], cars])
    ious = (boxes.compute_iou(cars[:, view], pairs[:, view]) for view in (0, 1))
    (left, car), (right, right_car) = map(_match_best, ious)
    is_match = (left >= 0.5) & (right >= 0.5)
    foreground, background = _find_indices(is_match & (car == right_car)), _find_indices(~is_match)
    if len(background):
        foreground = _sample_unique(foreground, count // 4, rng)
        background = _sample_with_replacement(background, count - len(foreground), rng)
        rows = torch.cat([foreground, background])
    elif len(foreground):
        rows = _sample_with_replacement(foreground, count, rng)
    else:
        return proposals.new_zeros(count, 2, 4), car.new_full((count,), -1)
    return pairs[rows], car.where(is_match, -1)[rows]


def _match_best(overlaps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum IoU over the cars, of which there may be none, and its index."""
    maximum = (overlaps if len(overlaps) else overlaps.new_zeros(1, overlaps.shape[1])).max(0)
    return maximum.values, maximum.indices


def _find_indices(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def _sample_unique(rows: Tensor, max_count: int, rng: torch.Generator | None) -> Tensor:
    return rows[torch.randperm(len(rows), generator=rng)[:max_count]]


def _sample_with_replacement(rows: Tensor, count: int, rng: torch.Generator | None) -> Tensor:
    return rows[torch.randint(len(rows), (count,), generator=rng)]
