"""Semantic segmentation. One file keeps it short, though `harness list` then imports torch."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Component, Dataset, Metric, Model, Outcome, Sample, Split, Task, hookimpl

CLASSES = "background", "disc", "square"
COLORS = torch.tensor([[0.5, 0.5, 0.5], [0.75, 0.4, 0.4], [0.4, 0.4, 0.75]])


def segmentation() -> Task:
    """The model returns (N, classes, H, W) logits, and the labels are (N, H, W) class indices."""

    def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none").mean((1, 2))  # for each sample

    def render_panels(outcome: Outcome, _: Dataset) -> dict[str, Tensor]:
        maps = {"truth": outcome.truth[0], "prediction": outcome.output[0].argmax(0)}
        return {name: COLORS[classes.cpu()].permute(2, 0, 1) for name, classes in maps.items()}

    return Task(loss=compute_loss, metrics=["mean-iou"], draw=render_panels)


def shapes(*, side: int = 24, test: int = 50, train: int = 200) -> Dataset:
    """Noisy images of one disc and one square."""

    def render_sample(seed: int) -> Sample:
        generator = torch.Generator().manual_seed(seed)
        pixels = torch.stack(torch.meshgrid(*[torch.arange(side)] * 2, indexing="ij"))
        offsets = pixels - side * torch.rand(2, 2, 1, 1, generator=generator)
        labels = (offsets[0].norm(dim=0) < side / 4).long()
        labels[offsets[1].abs().amax(0) < side / 5] = 2
        noise = 0.1 * torch.randn(3, side, side, generator=generator)
        return Sample((COLORS[labels].permute(2, 0, 1) + noise).clamp(0, 1), labels)

    def create_split(start: int, count: int) -> Split:
        return Split([str(start + n) for n in range(count)], lambda n: render_sample(start + n))

    load_train = partial(create_split, test, train)
    return Dataset("segmentation", create_split(0, test), load_train, CLASSES, is_public=True)


def small_fcn(dataset: Dataset, *, width: int = 8) -> Model:
    """Two convolutions."""
    head = nn.Conv2d(width, len(dataset.classes), 3, padding=1)
    network = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), head)
    return Model(network, mean=[0.5], std=[0.25], trained=False, task="segmentation")


def mean_iou() -> Metric:
    """Intersection over union per class, accumulated over all samples, averaged over classes."""

    def count_pixels(outcome: Outcome) -> Tensor:
        predicted = F.one_hot(outcome.output.argmax(1), outcome.output.shape[1])
        expected = F.one_hot(outcome.truth, outcome.output.shape[1])
        intersection, union = (predicted & expected).sum((1, 2)), (predicted | expected).sum((1, 2))
        # The worst case is selected by column 0, so it holds the per-sample IoU.
        return torch.cat([(intersection / union).nanmean(1, keepdim=True), intersection, union], 1)

    def reduce_counts(rows: np.ndarray) -> float:
        intersection, union = rows[:, 1:].sum(0).reshape(2, -1)
        return float(np.nanmean(intersection / union))

    return Metric(measure=count_pixels, reduce=reduce_counts, better="higher", task="segmentation")


@hookimpl
def harness_tasks() -> list[Component]:
    return [Component("segmentation", "A class for each pixel", segmentation)]


@hookimpl
def harness_datasets() -> list[Component]:
    return [Component("shapes", "Discs and squares in noise", shapes)]


@hookimpl
def harness_models() -> list[Component]:
    return [Component("small-fcn", "Two convolutions", small_fcn)]


@hookimpl
def harness_metrics() -> list[Component]:
    return [Component("mean-iou", "Mean intersection over union", mean_iou)]
