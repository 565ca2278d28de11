"""Boxes are rows of (left, top, right, bottom), in pixels of the input image."""

from torch import Tensor


def compute_areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def compute_iou(detections: Tensor, objects: Tensor, is_crowd: Tensor) -> Tensor:
    """Return the differentiable (detections, objects) IoU. As in COCO, the denominator for a crowd
    region is the detection's area."""
    top_left = detections[:, None, :2].maximum(objects[:, :2])
    bottom_right = detections[:, None, 2:].minimum(objects[:, 2:])
    width, height = (bottom_right - top_left).clamp_min(0).unbind(2)
    intersection, areas = width * height, compute_areas(detections)[:, None]
    union = areas.where(is_crowd, areas + compute_areas(objects) - intersection)
    return intersection / union.where(intersection > 0, 1)
