"""The ground truth of a batch: a list with one mapping per image, as in torchvision."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from harness import BadInput, Batch, per_row
from harness_detection2d.boxes import compute_areas

Objects = Mapping[str, Any]
"""One image's `boxes` (K, 4) and `labels` (K,), and optionally `iscrowd` (K,), `area` (K,),
`names` (K class names) and `image_id`."""


def collate_objects(items: Sequence[Any]) -> list[Objects]:
    return list(map(_validate_objects, items))


def _validate_objects(item: Any) -> Objects:
    if not isinstance(item, Mapping) or not {"boxes", "labels"} <= item.keys():
        actual = f"the keys {list(item)}" if isinstance(item, Mapping) else type(item).__name__
        raise BadInput(f"an image's ground truth must have 'boxes' and 'labels'; got {actual}")
    boxes = item["boxes"]
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = convert_bounding_box_format(boxes, new_format="XYXY").as_subclass(Tensor)
    boxes = torch.as_tensor(boxes, dtype=torch.float64, device="cpu")
    boxes, labels = boxes if boxes.numel() else boxes.view(0, 4), torch.as_tensor(item["labels"])
    if labels.dim() != 1 or boxes.shape != (len(labels), 4):
        shapes = f"{tuple(boxes.shape)} and {tuple(labels.shape)}"
        raise BadInput(f"ground truth 'boxes' and 'labels' must be (K, 4) and (K,), not {shapes}")
    if len(labels) and (labels.is_floating_point() or labels.min() < 0):
        raise BadInput(f"ground truth 'labels' must be nonnegative integers: {labels.tolist()}")
    if not (boxes.isfinite().all() and (boxes[:, 2:] >= boxes[:, :2]).all()):
        raise BadInput("ground truth 'boxes' must be finite (left, top, right, bottom) coordinates")
    is_crowd = torch.as_tensor(item.get("iscrowd", [False] * len(boxes))).bool()
    areas = torch.as_tensor(item.get("area", compute_areas(boxes)), dtype=torch.float64)
    for key, values in ("iscrowd", is_crowd), ("area", areas):
        if (shape := tuple(values.shape)) != (len(boxes),):
            raise BadInput(f"ground truth '{key}' must have shape ({len(boxes)},), not {shape}")
    objects = {"boxes": boxes.float(), "labels": labels.long(), "iscrowd": is_crowd}
    # Arrays stay on the host in float64, so that IoUs at a threshold compare as in pycocotools.
    exact = {"exact_boxes": boxes.numpy(force=True), "area": areas.numpy(force=True)}
    return {**item, **objects, **exact}


def find_regular_objects(objects: Objects) -> Tensor:
    """Return the mask of the objects that are neither crowd regions nor empty boxes."""
    return ~objects["iscrowd"] & (compute_areas(objects["boxes"]) > 0)


def create_training_target(objects: Objects) -> dict[str, Any]:
    mask = find_regular_objects(objects)
    target = {key: objects[key][mask] for key in ("boxes", "labels")}
    if "names" in objects:
        target["names"] = [objects["names"][index] for index in mask.nonzero()[:, 0].tolist()]
    return target


def flip_batch(batch: Batch) -> Batch:
    """Flip each image horizontally with probability 0.5."""
    images, is_flipped = batch.inputs, torch.rand(len(batch.inputs)) < 0.5

    def flip_objects(objects: Objects) -> Objects:
        boxes = objects["exact_boxes"][:, [2, 1, 0, 3]]
        boxes[:, ::2] = images.shape[-1] - boxes[:, ::2]
        return {**objects, "boxes": objects["boxes"].new_tensor(boxes), "exact_boxes": boxes}

    pairs = zip(batch.truth, is_flipped.tolist(), strict=True)
    truth = [flip_objects(objects) if flip else objects for objects, flip in pairs]
    mask = per_row(is_flipped.to(images.device), images)
    return replace(batch, inputs=images.flip(-1).where(mask, images), truth=truth)
