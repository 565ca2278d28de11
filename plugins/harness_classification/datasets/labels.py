"""Validate labels, and build splits from them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import BadInput, Sample, Split, mixed_order

MAX_CLASSES = 1_000_000
Labels = NDArray[np.int64]


def validate_labels(values: Any, source: Path | str, classes: Sequence[str] = ()) -> Labels:
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "biuf" or (labels % 1 != 0).any():
        raise BadInput(
            f"{source}: labels must be one integer per image, but they are "
            f"{labels.dtype} of shape {labels.shape}"
        )
    class_count = len(classes) or MAX_CLASSES
    if len(invalid := np.flatnonzero((labels < 0) | (labels >= class_count))):
        valid_range = f"0 to {class_count - 1}" if classes else "class indices count from 0"
        raise BadInput(
            f"{source}: the label {labels[invalid[0]]} of sample {invalid[0]} is out of range "
            f"({valid_range})"
        )
    return labels.astype(np.int64)


def list_class_numbers(labels: Labels) -> list[str]:
    return [str(label) for label in range(labels.max(initial=-1) + 1)]


def create_split(
    read_image: Callable[[int], Any],
    labels: Labels,
    classes: Sequence[str],
    files: Sequence[Path],
    ids: Sequence[str] | None = None,
) -> Split:
    label_list = labels.tolist()
    return Split(
        ids=ids or [str(index) for index in range(len(labels))],
        read=lambda index: Sample(read_image(index), label_list[index]),
        files=files,
        order=mixed_order(labels),
        tags={"class": [classes[label] for label in label_list]},
    )
