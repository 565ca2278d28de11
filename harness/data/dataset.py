"""The contract of a dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Sample(NamedTuple):
    """One input and its ground truth (label)."""

    inputs: Any
    """A tensor or array, (C, H, W) or (views, C, H, W): uint8, or floats in [0, 1]."""
    truth: Any


@dataclass(frozen=True)
class Split:
    """A test or training split, with random access: `read(index)` returns one `Sample`."""

    ids: Sequence[str]
    """One unique, stable id per sample. It seeds the sample's random stream."""
    read: Callable[[int], Sample]
    files: Sequence[Path] = ()
    """All files that `read` uses. If they are unchanged, a rerun reads only a few samples."""
    order: Sequence[int] | None = None
    """The order in which `limit` takes samples, if the stored order would be biased."""
    tags: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Per sample, values to slice results by, such as {"weather": [...]}."""
    groups: Sequence[str] | None = None
    """Per sample, its cluster (such as a drive) for the cluster bootstrap of intervals."""
    is_thread_safe: bool = False
    """`read` may be called from several threads at once, to decode large images on all cores."""
    shapes: Sequence[tuple[int, ...]] | None = None
    """Per sample, its (H, W). Samples are then ordered by shape, so that they fill batches."""


@dataclass(frozen=True)
class Dataset:
    """The splits and metadata that a dataset function returns. `task` is the name of a task."""

    task: str
    test: Split
    train: Callable[[], Split] | None = None
    """Returns the training split. It is called only if a model or defense trains."""
    classes: Sequence[str] = ()
    partial_classes: bool = False
    """Whether `classes` was inferred from the labels present, so that a model may have more."""
    remark: str = ""
    """A note that reports show next to the dataset's name, such as "synthetic"."""
    is_public: bool = False
    """Whether its code downloads, bundles or renders the samples; reports then show them."""


def mixed_order(labels: NDArray[np.int64]) -> list[int] | None:
    """Return a class-stratified `Split.order` if (N,) `labels` are grouped by class, or else None.

    Every prefix of the order has about the class proportions of the split.
    """
    if not len(labels):
        return None
    starts = np.flatnonzero(np.diff(labels, prepend=labels[0] - 1))
    # With one sample per class, only ascending labels show that the split is sorted by class.
    is_shuffled = len(starts) == len(labels) and (np.diff(labels) < 0).any()
    if is_shuffled or len(starts) != len(np.unique(labels)):
        return None
    lengths = np.diff(starts, append=len(labels))
    # A multiplicative hash shuffles the classes identically under every NumPy release.
    class_hashes = (labels + 1) * 2654435761 % 2**32
    quantiles = (np.arange(len(labels)) - np.repeat(starts, lengths)) / np.repeat(lengths, lengths)
    return np.lexsort((class_hashes, quantiles)).tolist()
