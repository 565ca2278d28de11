"""A detector's output: a list with one mapping per image, as in torchvision."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from harness import BadInput, Dataset, Unsuitable

Detections = Mapping[str, Any]
"""One image's `boxes` (M, 4), `scores` (M,) in [0, 1] and `labels` (M,). `Detector` adds
`classes`, the name of each label."""
FIELDS = "boxes", "scores", "labels"
_MAX_NORMALIZED_COORDINATE, _MIN_UNIT_RATIO = 2, 4  # a box that is not clipped can exceed 1


def validate_structure(output: Any, image_count: int) -> None:
    if not isinstance(output, list) or len(output) != image_count:
        actual = f"{len(output)} items" if isinstance(output, list) else type(output).__name__
        raise BadInput(f"a detector must return a list of {image_count} mappings, not {actual}")
    for item in output:
        for name in FIELDS:
            if not isinstance(item, Mapping) or not isinstance(item.get(name), Tensor):
                raise BadInput(f"an image's detections must be a mapping with the tensor '{name}'")
        shapes, count = [tuple(item[name].shape) for name in FIELDS], item["scores"].numel()
        if shapes != [(count, 4), (count,), (count,)]:
            expected = "'boxes', 'scores' and 'labels' must be (M, 4), (M,) and (M,)"
            raise BadInput(f"{expected}, not {shapes}")
        if item["labels"].is_floating_point():
            raise BadInput(f"a detector's 'labels' must be integers, not {item['labels'].dtype}")


def _check_box_units(output: list[Detections], ground_truth: Any) -> None:
    """Boxes in fractions of the image would match no object, and so hide what an attack changes."""
    detected, annotated = (
        max((float(item["boxes"].max()) for item in items if len(item["boxes"])), default=0)
        for items in (output, ground_truth)
    )
    if 0 < detected <= _MAX_NORMALIZED_COORDINATE < annotated / _MIN_UNIT_RATIO:
        raise BadInput(
            f"a detector's 'boxes' must be in pixels, but their largest coordinate is {detected:g} "
            f"and the ground truth's is {annotated:g}; multiply by the image's width and height"
        )


def validate_output(output: Any, ground_truth: Any, dataset: Dataset) -> None:
    validate_structure(output, len(ground_truth))
    _check_box_units(output, ground_truth)
    for item in output:
        boxes, scores = item["boxes"], item["scores"]
        if ((scores < 0) | (scores > 1)).any():
            span = f"[{scores.min():g}, {scores.max():g}]"
            raise BadInput(f"a detector's 'scores' must be in [0, 1], but span {span}")
        if (boxes[:, 2:] < boxes[:, :2]).any():
            raise BadInput("a detector's 'boxes' must be (left, top, right, bottom) coordinates")
        if dataset.classes and "classes" not in item:
            raise BadInput(
                "the detector does not declare what its labels mean; return "
                "harness_detection2d.detector.Detector(network, class_names, dataset)"
            )
        if dataset.classes and tuple(item["classes"]) != tuple(dataset.classes):
            raise Unsuitable("the detector's labels were mapped to another dataset's classes")
