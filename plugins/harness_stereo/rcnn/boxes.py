"""Boxes in the authors' convention: (x1, y1, x2, y2), with a width of x2 - x1 + 1.

A pair is (..., 2, 4), left then right. Its six regression deltas are the left box's dx, dy, dw and
dh, and the right box's dx and dw.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision import ops

_PAIR_INDICES = [0, 1, 2, 3, 4, 1, 5, 3]


def get_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2] + 1


def encode_pairs(pairs: Tensor, references: Tensor) -> Tensor:
    size, unit = get_sizes(pairs), get_sizes(references)
    shift = (pairs[..., :2] + size / 2 - references[..., :2] - unit / 2) / unit
    return torch.cat([shift, (size / unit).log()], -1).flatten(-2)[..., [0, 1, 2, 3, 4, 6]]


def decode_pairs(deltas: Tensor, references: Tensor, image_size: Sequence[int]) -> Tensor:
    """Clip to the image. Zero deltas enlarge a box by one pixel, as in the authors' code."""
    deltas, unit = deltas[..., _PAIR_INDICES].unflatten(-1, (2, 4)), get_sizes(references)
    center = references[..., :2] + unit * (deltas[..., :2] + 0.5)
    half = unit * deltas[..., 2:].exp() / 2
    boxes = torch.cat([center - half, center + half], -1).nan_to_num(0).clamp_min(0)
    return boxes.minimum(boxes.new_tensor([image_size[1] - 1, image_size[0] - 1] * 2))


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    return ops.box_iou(_to_exclusive(first), _to_exclusive(second))


def apply_nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    return ops.nms(_to_exclusive(boxes), scores, threshold)


def _to_exclusive(boxes: Tensor) -> Tensor:
    return boxes + boxes.new_tensor([0, 0, 1, 1])
