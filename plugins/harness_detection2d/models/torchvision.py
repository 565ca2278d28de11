"""Detectors from torchvision."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal
from urllib.error import URLError

from pydantic import PositiveInt
from torch import Tensor
from torchvision import models

from harness import BadInput, Dataset, Model, did_you_mean
from harness_detection2d.detector import Detector
from harness_detection2d.task import TASK

_FAMILIES = "fasterrcnn", "retinanet", "fcos", "ssd"


def torchvision_detector(
    dataset: Dataset,
    checkpoint: Mapping[str, Tensor] | None,
    *,
    name: str,
    pretrained: bool = True,
    classes: Literal["coco", "dataset"] | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    image_size: PositiveInt | None = None,
) -> Model:
    """torchvision's detector `name`, such as fasterrcnn_resnet50_fpn, with its COCO weights.

    `weights:` needs `classes`, the name of each label from 0: a list, `coco` for torchvision's 91,
    or `dataset` for the background followed by the dataset's classes. The last is the default for
    `pretrained: false`. `rename` maps the model's class names to the dataset's. `image_size` is the
    shorter side that images are resized to.
    """
    valid_names = [n for n in models.list_models(models.detection) if n.startswith(_FAMILIES)]
    if name not in valid_names:
        raise BadInput(f"torchvision has no detector '{name}'; {did_you_mean(name, valid_names)}")
    if checkpoint is not None and classes is None:
        raise BadInput("'weights' has no class names; set 'classes' to a list, coco or dataset")
    weights, is_pretrained = models.get_model_weights(name).DEFAULT, pretrained and not checkpoint
    if is_pretrained and classes not in (None, "coco"):
        raise BadInput("'classes' needs 'weights' or 'pretrained: false'; to rename, set 'rename'")
    if is_pretrained or classes == "coco":
        classes = weights.meta["categories"]
    elif classes is None or classes == "dataset":
        classes = ["__background__", *dataset.classes]
    options: dict[str, Any] = {"num_classes": len(classes), "weights_backbone": None}
    if image_size:
        if name.startswith("ssd"):
            raise BadInput(f"{name} has a fixed input size; remove 'image_size'")
        options |= {"min_size": image_size, "max_size": round(image_size * 1333 / 800)}
    try:
        network = models.get_model(name, weights=weights if is_pretrained else None, **options)
    except URLError as error:
        raise BadInput(
            f"could not download {weights.url} ({error.reason}); "
            "set 'weights' to a local copy, with 'classes: coco'"
        ) from error
    return Model(Detector(network, classes, dataset, rename), trained=is_pretrained, task=TASK)
