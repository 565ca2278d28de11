"""Matches one image's detections to its objects, by the rules of COCO's evaluator."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from harness_detection2d.boxes import compute_areas, compute_iou
from harness_detection2d.detections import Detections
from harness_detection2d.ground_truth import Objects

Array = NDArray[Any]
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2)}
AREA_RANGES["large"] = 96**2, 1e10  # each includes both of its limits
MAX_DETECTIONS = 100  # per image and class


@dataclass(frozen=True)
class Matches:
    """For M detections in descending order of score, K objects, A areas and T IoU thresholds."""

    image_id: int  # breaks ties between the scores of different images
    labels: Array  # (M,)
    scores: Array  # (M,)
    ranks: Array  # (M,), within a detection's class
    is_true: Array  # (A, T, M)
    is_ignored: Array  # (A, T, M): neither a true nor a false positive
    object_labels: Array  # (K,)
    is_counted: Array  # (A, K)


def match_detections(detections: Detections, objects: Objects) -> Matches:
    """Any non-finite value in `detections` is the worst outcome: no detection."""
    boxes, scores = (detections[name].detach().cpu().double() for name in ("boxes", "scores"))
    is_finite = bool(boxes.isfinite().all() and scores.isfinite().all())
    order = np.argsort(-scores.numpy(), kind="stable")[: None if is_finite else 0]
    labels = detections["labels"].numpy(force=True)
    ranks = _rank_within_classes(labels[order])
    order, ranks = order[ranks < MAX_DETECTIONS], ranks[ranks < MAX_DETECTIONS]
    boxes, labels = boxes[torch.from_numpy(order)], labels[order]
    object_labels, is_crowd = objects["labels"].numpy(force=True), objects["iscrowd"].cpu()
    iou = compute_iou(boxes, torch.from_numpy(objects["exact_boxes"]), is_crowd).numpy()
    iou *= labels[:, None] == object_labels
    is_counted = _find_areas_in_range(objects["area"]) & ~is_crowd.numpy()
    is_true, is_matched = _match_greedily(iou, is_counted, is_crowd.numpy())
    is_in_range = _find_areas_in_range(compute_areas(boxes).numpy())[:, None]
    is_ignored = ~is_true & (is_matched | ~is_in_range)
    image_id = objects.get("image_id", 0)
    image_id = int(image_id) if isinstance(image_id, Integral | torch.Tensor) else 0
    columns = labels, scores.numpy()[order], ranks, is_true, is_ignored
    return Matches(image_id, *columns, object_labels, is_counted)


def _rank_within_classes(labels: Array) -> Array:
    order, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _find_areas_in_range(areas: Array) -> Array:
    limits = np.array(list(AREA_RANGES.values()))
    return (areas >= limits[:, :1]) & (areas <= limits[:, 1:])


def _match_greedily(iou: Array, is_counted: Array, is_crowd: Array) -> tuple[Array, Array]:
    """Return the (A, T, M) masks of the detections that match a counted object, and any object.

    Each detection takes the free object with the highest IoU, the last among equals, and one that
    is not counted only if there is no other. A crowd region always stays free.
    """
    shape = len(AREA_RANGES), len(IOU_THRESHOLDS)
    is_true, is_matched = np.zeros((2, *shape, len(iou)), bool)
    is_free, indices = np.ones((*shape, len(is_crowd)), bool), np.arange(len(is_crowd))
    for row in np.flatnonzero((iou >= IOU_THRESHOLDS[0]).any(1)):
        is_eligible = is_free & (iou[row] >= IOU_THRESHOLDS[:, None])
        is_preferred = is_eligible & is_counted[:, None]
        is_true[..., row], is_matched[..., row] = is_preferred.any(2), is_eligible.any(2)
        is_eligible = np.where(is_true[..., row, None], is_preferred, is_eligible)
        best = indices[-1] - (is_eligible * iou[row])[..., ::-1].argmax(2)
        is_free &= ~(is_eligible & (indices == best[..., None])) | is_crowd
    return is_true, is_matched
