"""The contract of a task."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Size, Tensor, nn

from harness.data.batching import Batch
from harness.data.dataset import Dataset
from harness.tasks.metric import Outcome
from harness.utils import pytree


@dataclass(frozen=True)
class Goal:
    """The objective of a targeted attack. Its loss and margin replace the task's."""

    aim: Callable[[Any, Any], Tensor]
    """(clean prediction, truth) -> the target labels, (N, ...)."""
    loss: Callable[[Any, Tensor], Tensor]
    """(output, aim) -> (N,), higher when the output is closer to the target label."""
    margin: Callable[[Any, Tensor], Tensor] | None = None
    """(output, aim) -> (N,), nonnegative where the targeted attack has succeeded."""
    relabel: Callable[[Any], Any] | None = None
    """truth -> the truth that the attack's passes get, for a model that computes its own loss.
    Every attack then reads `Task.end_to_end_forward`, if there is one."""


@dataclass(frozen=True)
class Task:
    """How a model is called, and the loss and success criterion of attacks on it.

    Inputs are one tensor whose last three dimensions are an image: (N, C, H, W), or
    (N, views, C, H, W). The ground truth (`truth`) and outputs are tensors with N rows, lists of
    N items, or mappings or tuples of those.
    """

    loss: Callable[[Any, Any], Tensor]
    """(output, truth) -> (N,). Attacks maximize it and training minimizes it."""
    metrics: Sequence[str]
    """The default metrics, for a grid that names none."""
    predict: Callable[..., Any] = lambda model, inputs: model(inputs)
    """(model, inputs, **context) -> the inference output, which metrics score."""
    forward: Callable[[nn.Module, Tensor, Any], Any] | None = None
    """(model, inputs, truth) -> the output that `loss` reads, if that is not the prediction."""
    margin: Callable[[Any, Any], Tensor] | None = None
    """(output, truth) -> (N,), nonnegative where misclassified. None: no success criterion."""
    has_logits: bool = False
    """Whether the output is (N, classes) scores, and the truth a class index."""
    check: Callable[[Any, Any, Dataset], None] | None = None
    """(clean prediction, truth, dataset): raises `Unsuitable` for another label space, and
    `BadInput` for a malformed prediction."""
    goal: Callable[[str, Dataset], Goal] | None = None
    """Parses an attack entry's `goal`, or raises `Unsuitable`."""
    views: Sequence[str] = ()
    """The names of a sample's views, of which an attack entry's `views` may choose one."""
    augmentations: Mapping[str, Callable[[Batch], Batch]] = field(default_factory=dict)
    """The valid names in a recipe's `augment`. Each transforms inputs and ground truth."""
    trains_in_bfloat16: bool = False
    """Whether three significant digits in the output are enough to train on by default."""
    context: Callable[[Any], Mapping[str, Any]] = lambda truth: {}
    """truth -> the keywords of `predict` that are available at inference, such as calibration."""
    draw: Callable[[Outcome, Dataset], Mapping[str, str | Tensor]] = lambda outcome, dataset: {}
    """Renders a batch of one for the gallery: by name, texts or (3, H, W) images in [0, 1]."""
    headline: str = ""
    """The label of the metric that leaderboards show first. Default: the grid's first."""
    weighted_losses: Sequence[Callable[[Any, Any], Tensor]] = ()
    """Variants of a dense `loss` with other per-pixel weights, for attacks to restart with."""
    end_to_end_forward: Callable[[nn.Module, Tensor, Any], Any] | None = None
    """As `forward`, but it also covers post-processing that the training loss omits. Only
    attacks that declare `end_to_end` use it, and never during training."""
    find_training_ids: Callable[[Path, Dataset], Collection[str]] | None = None
    """(a file that a model is built from, dataset) -> the ids of the samples that it was trained
    on, if it is a published checkpoint that the task recognizes."""
    select_ids: Callable[[Any, Dataset], Collection[str]] | None = None
    """(selection, dataset) -> the ids that a model's `trained_on` refers to, if the task has its
    own notation for them. The selection is a list of numbers and strings, or a `Path`."""
    renderers: Mapping[str, Callable[[Tensor, Tensor, Any], Tensor]] = field(default_factory=dict)
    """For `views: consistent`, by norm, with "*" for any other: (the perturbed first view, all
    clean views, truth) -> all views of the same perturbed scene. It must be differentiable.
    A norm with its own entry is a physical object: it is always consistent, and may be random."""
    patch_sites: Callable[[Any, Size], Tensor] | None = None
    """(truth, image size) -> (N, H, W), true where a universal patch may have its center."""
    collate: Callable[[Sequence[Any]], Any] = pytree.collate
    """The ground truths of N samples -> that of their batch. The default stacks tensors and
    numbers, also inside mappings. For labels that differ in size, return a list of N items."""

    def prediction(self, model: nn.Module, inputs: Tensor, truth: Any) -> Any:
        """Call `predict` with the `context` of `truth`."""
        return self.predict(model, inputs, **self.context(truth))

    def output(self, model: nn.Module, inputs: Tensor, truth: Any) -> Any:
        """Return the output that `loss` reads: that of `forward`, or else the prediction."""
        return (self.forward or self.prediction)(model, inputs, truth)

    def is_plain_classifier(self, truth: Any) -> bool:
        """Return whether `output` is logits that `predict` computes from the inputs alone."""
        return self.has_logits and not (self.forward or self.context(truth))

    def offers(self) -> set[str]:
        """Return the capabilities, of `loss`, `fooled` and `logits`, that `needs` may require."""
        supported = {"loss": True, "fooled": self.margin is not None, "logits": self.has_logits}
        return {name for name, is_supported in supported.items() if is_supported}
