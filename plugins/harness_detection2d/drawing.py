"""Draws boxes for the gallery."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.utils import draw_bounding_boxes

from harness import Dataset, Outcome

_MIN_SCORE, _MAX_BOXES = 0.5, 50
_SIDE = 640  # the gallery's largest size, at which captions are legible


def render_outcome(outcome: Outcome, dataset: Dataset) -> dict[str, str | Tensor]:
    objects, detections = outcome.truth[0], outcome.output[0]
    boxes, scores = detections["boxes"], detections["scores"]
    rows = scores.argsort(descending=True, stable=True)
    rows = rows[((scores >= _MIN_SCORE) & boxes.isfinite().all(1))[rows]]
    count, rows = len(rows), rows[:_MAX_BOXES]

    def get_names(labels: Tensor) -> list[str]:
        return [dataset.classes[n] if dataset.classes else str(n) for n in labels.tolist()]

    pairs = zip(get_names(detections["labels"][rows]), scores[rows].tolist(), strict=True)
    captions, names = [f"{name} {score:.2f}" for name, score in pairs], get_names(objects["labels"])
    return {
        "ground truth": _draw_boxes(outcome.clean[0], objects["boxes"], names, "lime"),
        "detections": _draw_boxes(outcome.inputs[0], boxes[rows], captions, "yellow"),
        f"scores of {_MIN_SCORE} or more": str(count),
    }


def _draw_boxes(image: Tensor, boxes: Tensor, captions: Sequence[str], color: str) -> Tensor:
    scale = _SIDE / max(image.shape[-2:])
    size = [max(1, round(scale * side)) for side in image.shape[-2:]]
    image = F.interpolate(image[None].cpu(), size, mode="bilinear", antialias=True)[0]
    pixels = (255 * image).round().to(torch.uint8).expand(3, -1, -1)
    if len(boxes):
        corners = (scale * boxes.cpu()).clamp(0, _SIDE)
        corners[:, 2:] = corners[:, 2:].maximum(corners[:, :2])
        pixels = draw_bounding_boxes(pixels, corners, list(captions), color, width=2)
    return pixels / 255
