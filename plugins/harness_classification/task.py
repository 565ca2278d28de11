from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness import BadInput, Dataset, Goal, Metric, Outcome, Task, Unsuitable, did_you_mean
from harness_classification.augmentations import flip, shift

TASK = "classification"


def classification() -> Task:
    """Classification from (N, classes) logits. A tie for the top logit is a misclassification.

    A single logit per sample is that of class 1, against 0 for class 0.
    """
    return Task(
        loss=lambda logits, labels: F.cross_entropy(logits, labels.long(), reduction="none"),
        metrics=["accuracy"],
        predict=_predict_logits,
        margin=_compute_margin,
        has_logits=True,
        check=_validate_labels,
        goal=_create_goal,
        augmentations={"flip": flip, "shift": shift},
        trains_in_bfloat16=True,
        draw=_render_panels,
    )


def accuracy() -> Metric:
    """The fraction of samples whose label has the highest logit. A tie counts as an error."""
    return Metric(
        derive=lambda records: 1 - records["fooled"],
        is_rate=True,
        better="higher",
        task=TASK,
        on_certificates=True,
    )


def _predict_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    output = model(inputs)
    logits = getattr(output, "logits", output)  # as transformers returns them
    is_float = isinstance(logits, Tensor) and logits.is_floating_point()
    if is_float and logits.shape in ((len(inputs),), (len(inputs), 1)):
        return F.pad(logits.reshape(-1, 1), (1, 0))  # its softmax is the sigmoid of the logit
    if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != len(inputs):
        actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise BadInput(f"a classifier must return (N, classes) logits, not {actual}")
    return logits


def _render_panels(outcome: Outcome, dataset: Dataset) -> dict[str, str]:
    def get_name(label: Tensor) -> str:
        return dataset.classes[int(label)] if label < len(dataset.classes) else str(int(label))

    probability, label = outcome.output[0].softmax(0).max(0)
    prediction = f"{get_name(label)} ({float(probability):.0%})"
    return {"truth": get_name(outcome.truth[0]), "prediction": prediction}


def _mask_labels(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels.long()[:, None], -torch.inf)


def _compute_margin(logits: Tensor, labels: Tensor) -> Tensor:
    return _mask_labels(logits, labels).amax(1) - logits.gather(1, labels.long()[:, None])[:, 0]


def _create_goal(name: str, dataset: Dataset) -> Goal:
    """Parse the `goal` of a targeted attack: a class name or index, `next` (label + 1), or
    `runner-up` or `least-likely` (the wrong class with the highest or lowest clean logit)."""
    selectors: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "next": lambda logits, labels: (labels.long() + 1) % logits.shape[1],
        "runner-up": lambda logits, labels: _mask_labels(logits, labels).argmax(1),
        "least-likely": lambda logits, labels: _mask_labels(-logits, labels).argmax(1),
    }
    names = [class_name.lower() for class_name in dataset.classes]
    if (select_target := selectors.get(name.lower())) is None:
        if name.lower() in names:
            index = names.index(name.lower())
        elif name.isdecimal() and (int(name) < len(names) or dataset.partial_classes or not names):
            index = int(name)
        else:
            hint = did_you_mean(name, [*selectors, *names[:20]])
            raise Unsuitable(f"unknown goal '{name}', which is no class index either; {hint}")
        select_target = partial(_repeat_class, index)
    return Goal(
        select_target,
        loss=lambda logits, targets: -F.cross_entropy(logits, targets, reduction="none"),
        margin=lambda logits, targets: -_compute_margin(logits, targets),
    )


def _repeat_class(index: int, logits: Tensor, labels: Tensor) -> Tensor:
    if index >= (count := logits.shape[1]):
        raise BadInput(f"'goal' is {index}, but the model has {count} outputs (0 to {count - 1})")
    return torch.full_like(labels, index).long()


def _validate_labels(logits: Tensor, labels: Any, dataset: Dataset) -> None:
    output_count, class_count = logits.shape[1], len(dataset.classes)
    if not isinstance(labels, Tensor) or labels.dim() != 1 or (labels % 1 != 0).any():
        raise BadInput("each label must be one integer: the index of its class")
    if class_count and not dataset.partial_classes and output_count != class_count:
        raise Unsuitable(
            f"the model has {output_count} outputs, but the dataset has {class_count} classes"
        )
    low, high = int(labels.min()), max(int(labels.max()), class_count - 1)
    if low < 0 or high >= output_count:
        raise Unsuitable(
            f"the label {low if low < 0 else high} is out of range for a model with "
            f"{output_count} outputs (0 to {output_count - 1})"
        )
