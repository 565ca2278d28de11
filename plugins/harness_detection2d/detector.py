"""Maps a detector's labels to a dataset's classes by name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness import BadInput, Dataset, Unsuitable, Wrapper, did_you_mean
from harness_detection2d.detections import FIELDS, Detections, validate_structure

_MAX_LISTED_NAMES = 8


class Detector(Wrapper):
    """Translates the labels of `model` to indices into `dataset.classes`.

    classes: the name of each of the model's labels, from 0. Case, spaces, hyphens and underscores
        are ignored. Detections of a class that the dataset lacks are dropped.
    rename: the dataset's name for a class that the model names differently.

    Raises `Unsuitable` unless each of the dataset's classes matches exactly one label.
    """

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        dataset: Dataset,
        rename: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(model)
        rename = rename or {}
        for name in rename.keys() - set(classes):
            raise BadInput(f"'rename': the model has no '{name}'; {did_you_mean(name, classes)}")
        self.classes = tuple(dataset.classes)
        self.model_labels = _match_names([rename.get(n, n) for n in classes], self.classes)
        indices = {label: index for index, label in enumerate(self.model_labels)}
        self.class_indices = [indices.get(label, -1) for label in range(len(classes))]

    def forward(self, images: Tensor, targets: Sequence[Mapping[str, Any]] | None = None) -> Any:
        if targets is not None:
            return self.model(images, targets=list(map(self._convert_target, targets)))
        validate_structure(output := self.model(images), len(images))
        class_indices = torch.tensor(self.class_indices, device=images.device)
        return [self._convert_detections(item, class_indices) for item in output]

    def _convert_target(self, target: Mapping[str, Any]) -> dict[str, Tensor]:
        labels = target["labels"].tolist()
        if "names" in target:  # the training set may number its classes differently
            if unknown := sorted(set(target["names"]) - set(self.classes)):
                raise BadInput(f"the training set's class '{unknown[0]}' is not in the test set")
            labels = list(map(self.classes.index, target["names"]))
        labels = [self.model_labels[label] for label in labels]
        return {"boxes": target["boxes"], "labels": target["labels"].new_tensor(labels)}

    def _convert_detections(self, detections: Detections, class_indices: Tensor) -> Detections:
        labels, count = detections["labels"].long(), len(class_indices)
        if len(invalid := labels[(labels < 0) | (labels >= count)]):
            raise BadInput(f"the detector returned the label {invalid[0]}, but has {count} classes")
        converted = {**detections, "labels": class_indices[labels]}
        rows = (converted["labels"] >= 0).nonzero()[:, 0]
        return {name: converted[name][rows] for name in FIELDS} | {"classes": self.classes}


def _match_names(model_classes: Sequence[str], dataset_classes: Sequence[str]) -> list[int]:
    """Return the model's label for each of `dataset_classes`."""
    if not dataset_classes:
        raise Unsuitable("the dataset has no class names to map labels to; set Dataset.classes")
    labels: dict[str, list[int]] = {}
    for label, name in enumerate(model_classes):
        labels.setdefault(_normalize_name(name), []).append(label)
    keys = list(map(_normalize_name, dataset_classes))
    if missing := [name for name in dataset_classes if _normalize_name(name) not in labels]:
        raise Unsuitable(
            f"the model lacks {len(missing)} of the dataset's classes: "
            f"{', '.join(missing[:_MAX_LISTED_NAMES])}; set the model's 'rename' or 'classes', "
            "or select classes with the dataset's 'classes'"
        )
    for name, key in zip(dataset_classes, keys, strict=True):
        if len(labels[key]) > 1 or keys.count(key) > 1:
            raise Unsuitable(f"the class name '{name}' is ambiguous: several labels have it")
    return [labels[key][0] for key in keys]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
