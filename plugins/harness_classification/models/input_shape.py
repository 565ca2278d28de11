"""Infer a built-in network's input shape and class count from its dataset and checkpoint."""

from collections.abc import Mapping

from torch import Tensor

from harness import Dataset, Unsuitable
from harness_classification.task import TASK

Checkpoint = Mapping[str, Tensor] | None


def get_image_shape(dataset: Dataset) -> tuple[int, int, int]:
    if dataset.task != TASK:
        raise Unsuitable(f"it is for the task '{TASK}', not '{dataset.task}'")
    channels, height, width = dataset.test.read(0).inputs.shape
    return channels, height, width


def infer_class_count(dataset: Dataset, checkpoint: Checkpoint, head: str) -> int:
    """Prefer the checkpoint's count, so that a mismatch skips the dataset instead of failing."""
    if checkpoint and f"{head}.weight" in checkpoint:
        return len(checkpoint[f"{head}.weight"])
    if dataset.classes:
        return len(dataset.classes)
    return 1 + max(int(dataset.test.read(index).truth) for index in range(len(dataset.test.ids)))


def may_have_pretraining_classes(dataset: Dataset, pretraining_size: int) -> bool:
    """Whether the labels are unnamed, and the images large enough to be the pretraining data's."""
    return dataset.partial_classes and min(get_image_shape(dataset)[1:]) >= pretraining_size // 2


def infer_channel_count(dataset: Dataset, checkpoint: Checkpoint, stem: str) -> int:
    channels = get_image_shape(dataset)[0]
    weight = (checkpoint or {}).get(f"{stem}.weight")
    if weight is not None and weight.dim() == 4 and weight.shape[1] != channels:
        raise Unsuitable(f"the weights are for {weight.shape[1]} channels, not {channels}")
    return channels
