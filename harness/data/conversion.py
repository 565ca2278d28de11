"""Converts what a dataset function returns to a `Dataset`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from harness.config.scalars import to_built_in
from harness.data.dataset import Dataset, Sample, Split, mixed_order
from harness.data.image_io import convert_image, to_channels_first
from harness.errors import BadInput

_INPUT_KEYS = ("image", "images", "img", "pixel_values", "input", "inputs", "x", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y", "truth")


def to_dataset(value: Any, task: str | None) -> Dataset:
    """`value` is a `Dataset`, (images, labels), a torch dataset, a `DataLoader` or an iterable."""
    if isinstance(value, Dataset):
        return value
    if task is None:
        raise BadInput("add 'task:' to the entry, or return a harness.Dataset")
    if isinstance(value, data.DataLoader):
        return Dataset(task, _convert_loader(value))
    if _is_columns(value):
        inputs, labels = _select_fields(value)
        if len(inputs) != len(labels):
            raise BadInput(f"there are {len(inputs)} inputs but {len(labels)} labels")
        inputs = _convert_integer_pixels(inputs)
        labels = labels.to_numpy() if hasattr(labels, "to_numpy") else labels  # pandas
        if getattr(labels, "shape", ())[1:] == (1,) and ((labels == 0) | (labels == 1)).all():
            labels = labels[:, 0]  # binary labels, as a binary cross entropy takes them
        return Dataset(
            task, _create_split(range(len(inputs)), lambda n: (inputs[n], labels[n]), labels)
        )
    if not _is_map_style(value):
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise BadInput(f"expected a dataset, but the function returned {type(value).__name__}")
        value = list(value)
    return Dataset(task, _create_split(range(len(value)), value.__getitem__, _get_labels(value)))


def _is_map_style(value: Any) -> bool:
    is_indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return is_indexable and not isinstance(value, data.IterableDataset | str)


def _is_columns(value: Any) -> bool:
    """Whether `value` holds all inputs and all labels, and is not a sequence of samples."""
    if isinstance(value, Mapping):
        return any(isinstance(key, str) for key in value)
    if not isinstance(value, list | tuple) or len(value) < 2:
        return False
    is_list_of_images = isinstance(value[0], list) and all(map(_is_image, value[0]))
    return hasattr(value[0], "shape") or (is_list_of_images and isinstance(value, tuple))


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _convert_loader(loader: data.DataLoader[Any]) -> Split:
    """The samples that `loader` draws from, in the dataset's order, with its `collate_fn`."""
    dataset: Any = loader.dataset
    if _is_map_style(dataset):
        indices = _list_loader_indices(loader)
    else:
        dataset = list(dataset)
        indices = range(len(dataset))

    def read_item(index: int) -> Any:
        if loader.collate_fn in (data.default_collate, data.default_convert):
            return dataset[index]
        if loader.batch_sampler is None:
            return loader.collate_fn(dataset[index])
        batch = _select_fields(loader.collate_fn([dataset[index]]))
        return [{k: v[0] for k, v in f.items()} if isinstance(f, Mapping) else f[0] for f in batch]

    return _create_split(indices, read_item, _get_labels(dataset))


def _list_loader_indices(loader: data.DataLoader[Any]) -> Sequence[int]:
    sampler: Any = loader.batch_sampler
    if sampler is None or type(sampler) is data.BatchSampler:  # `drop_last` would lose samples
        sampler = getattr(sampler, "sampler", loader.sampler)

    def list_indices() -> list[int]:
        return sorted(int(index) for item in sampler for index in np.ravel(item))

    if (indices := list_indices()) != list_indices() or len(set(indices)) < len(indices):
        raise BadInput(
            f"the DataLoader's {type(sampler).__name__} repeats samples or draws a random subset; "
            "return its dataset, and set 'sample' for a subset"
        )
    return indices


def _get_labels(dataset: Any) -> Any:
    """The labels, if they are known without reading the images."""
    if isinstance(dataset, data.Subset) and (labels := _get_labels(dataset.dataset)) is not None:
        return [labels[index] for index in dataset.indices]
    if isinstance(dataset, data.TensorDataset):
        return _select_fields(dataset.tensors)[1]
    if isinstance(dataset, list):
        return [_select_fields(item)[1] for item in dataset]
    return getattr(dataset, "targets", None)  # torchvision's convention


def _create_split(indices: Sequence[int], read_item: Callable[[int], Any], labels: Any) -> Split:
    def read_sample(position: int) -> Sample:
        inputs, truth = _select_fields(read_item(indices[position]))
        if isinstance(inputs, Image.Image):
            is_gray = inputs.mode == "L" or inputs.mode.startswith("I")
            inputs = np.asarray(convert_image(inputs, "L" if is_gray else "RGB", "it"))
        if isinstance(truth, np.ndarray | Tensor) and truth.shape == (1,) and _is_integer(truth):
            truth = truth[0]  # a column of labels
        return Sample(to_channels_first(inputs) if _is_image(inputs) else inputs, truth)

    order = None
    labels = labels.tolist() if getattr(labels, "ndim", 0) == 1 else labels
    if isinstance(labels, list) and len(labels) > max(indices, default=0):
        selected = [to_built_in(labels[index]) for index in indices]
        if all(isinstance(label, Integral) for label in selected):
            order = mixed_order(np.array(selected, np.int64))
    return Split(list(map(str, indices)), read_sample, order=order)


def _select_fields(item: Any) -> tuple[Any, Any]:
    """Return the inputs and the labels of a sample, or of all samples."""
    if isinstance(item, Mapping):
        return item[_find_key(item, _INPUT_KEYS)], item[_find_key(item, _LABEL_KEYS)]
    if not isinstance(item, list | tuple) or len(item) < 2:
        raise BadInput(f"expected (inputs, label) or a mapping, got {type(item).__name__}")
    inputs, truth, *extras = item
    if extras and _is_image(truth) and np.shape(truth) == np.shape(inputs):
        raise BadInput(
            f"the first two of {len(item)} fields are images of one shape; "
            "return (inputs, label), with several views stacked in 'inputs'"
        )
    return inputs, truth


def _find_key(item: Mapping[Any, Any], names: Sequence[str]) -> Any:
    matches = [key for key in item if str(key).lower() in names]
    if len(matches) != 1:
        raise BadInput(
            f"expected exactly one of the keys {', '.join(names)}, but the keys are "
            f"{', '.join(map(str, item))}; return (inputs, label) instead"
        )
    return matches[0]


def _is_integer(values: Any) -> bool:
    return "int" in str(getattr(values, "dtype", ""))


def _convert_integer_pixels(inputs: Any) -> Any:
    """8-bit values in a wider type, as read from a CSV file. Only all of them show their range."""
    if not (_is_integer(inputs) and "uint8" not in str(inputs.dtype) and len(inputs)):
        return inputs
    if inputs.min() < 0 or not 1 < inputs.max() <= 255:
        return inputs
    return inputs.to(torch.uint8) if isinstance(inputs, Tensor) else inputs.astype(np.uint8)
