"""Attack losses on one image's detections, the same for every detector.

AP falls when true positives disappear, and when false positives outrank them. Each term is linear
in a score's logarithm or logit while there is something to gain, and saturates afterward, so that
the budget moves on to the other boxes.
"""

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from harness_detection2d.boxes import compute_iou
from harness_detection2d.detections import Detections
from harness_detection2d.ground_truth import Objects, find_regular_objects

_HIDDEN_ODDS = 0.01  # below these odds, a detection counts as hidden
_NEGLIGIBLE_SCORE = 1e-3
_MATCH_IOU = 0.5
_FALSE_POSITIVES, _MAX_NMS_BOXES = 100, 1000


def compute_attack_loss(detections: Detections, objects: Objects, iou_exponent: int) -> Tensor:
    """Hide, relabel or displace each object, and raise the scores of false positives.

    iou_exponent: the higher, the more a displaced box gains over a lower score.
    """
    iou = compute_iou(detections["boxes"].float(), objects["boxes"], objects["iscrowd"])
    iou = iou * (detections["labels"][:, None] == objects["labels"])
    evidence = _compute_odds(detections) @ iou[:, find_regular_objects(objects)] ** iou_exponent
    visibility = (evidence / _HIDDEN_ODDS).log1p().sum() / max(len(evidence), 1)
    is_false = (iou < _MATCH_IOU).all(1)
    return compute_fabrication_loss(detections, is_false) - visibility


def compute_hiding_loss(detections: Detections) -> Tensor:
    """Lower every score."""
    return -(_compute_odds(detections) / _HIDDEN_ODDS).log1p().sum()


def compute_fabrication_loss(detections: Detections, mask: Tensor | None = None) -> Tensor:
    """Raise the scores of the best boxes in `mask` that NMS would keep."""
    scores = detections["scores"].float()
    rows = scores.argsort(descending=True, stable=True)
    rows = (rows if mask is None else rows[mask[rows]])[:_MAX_NMS_BOXES]
    boxes, labels = detections["boxes"].detach().float()[rows], detections["labels"][rows]
    rows = rows[batched_nms(boxes, scores.detach()[rows], labels, _MATCH_IOU)[:_FALSE_POSITIVES]]
    return (scores[rows] / _NEGLIGIBLE_SCORE).log1p().sum() / _FALSE_POSITIVES


def _compute_odds(detections: Detections) -> Tensor:
    scores = detections["scores"].float()
    return scores / (1 - scores + torch.finfo(scores.dtype).eps)
