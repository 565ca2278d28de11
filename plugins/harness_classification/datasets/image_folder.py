"""Datasets of image files, labeled by their directory or by a file."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import PositiveInt

from harness import BadInput, Dataset, Split, did_you_mean
from harness_classification.datasets.class_names import Classes, ClassIndex, read_class_names
from harness_classification.datasets.image_files import ImageScanner, list_subdirectories
from harness_classification.datasets.label_files import read_label_file
from harness_classification.datasets.labels import create_split
from harness_classification.datasets.preprocessing import ImageDecoder, Interpolation
from harness_classification.datasets.split_directories import find_splits
from harness_classification.task import TASK


class _Listing(NamedTuple):
    directory: Path
    ids: list[str]  # relative paths
    class_names: list[str]  # of each image
    label_file: Path | None
    remark: str


def image_folder(
    *,
    root: Path,
    split: str | None = None,
    train_split: str | None = None,
    labels: Path | None = None,
    classes: Classes = (),
    class_order: Literal["numeric", "text"] = "numeric",
    resize: PositiveInt | None = None,
    crop: PositiveInt | None = None,
    interpolation: Interpolation = "bilinear",
    channels: Literal[1, 3] = 3,
) -> Dataset:
    """Images in ROOT/CLASS/, or in ROOT/train/CLASS/ and ROOT/test/CLASS/ (or ROOT/val/CLASS/).

    `split` and `train_split` name other directories. `labels` is a file that labels the test
    images, in place of class directories. Classes are numbered in sorted order, and by value if
    all are numbers; `class_order: text` puts 10 before 2, as torchvision does. If the directories
    cover only some of the model's classes, set `classes`.
    """
    test, train = find_splits(root, split, train_split, labels is not None)
    listing = _list_split(test, labels)
    directories = filter(None, [None if labels else test, train])
    names = {path.name for directory in directories for path in list_subdirectories(directory)}
    if labels and not train:
        names = set(listing.class_names)
    class_names = read_class_names(classes) or _sort_names(names, class_order)
    return _create_dataset(
        listing, train, class_names, ImageDecoder(resize, crop, interpolation, channels)
    )


def imagenet(
    *,
    root: Path,
    split: str | None = None,
    labels: Path | None = None,
    resize: PositiveInt | None = 235,
    crop: PositiveInt | None = 224,
    interpolation: Interpolation = "bicubic",
) -> Dataset:
    """Directories named by WordNet id, such as n01443537, for any of ImageNet's 1,000 classes.

    For an unsorted validation set, `labels` is a file such as LOC_val_solution.csv. The default
    preprocessing is that of timm's `a1` ResNets. For torchvision's models and RobustBench, use
    `resize: 256, interpolation: bilinear`. With `resize: null, crop: null`, each pretrained model
    applies its own.
    """
    from timm.data import ImageNetInfo

    classes = ImageNetInfo("imagenet-1k").label_names()
    test, train = find_splits(root, split, None, labels is not None)
    return _create_dataset(
        _list_split(test, labels), train, classes, ImageDecoder(resize, crop, interpolation)
    )


def _sort_names(names: Collection[str], order: str) -> list[str]:
    is_numeric = order == "numeric" and all(name.isdecimal() for name in names)
    return sorted(sorted(names), key=int) if is_numeric else sorted(names)


def _list_split(directory: Path, label_file: Path | None = None) -> _Listing:
    scanner = ImageScanner()
    paths = scanner.list_images(directory)
    ids, unsorted = list(map("/".join, paths)), [parts[0] for parts in paths if len(parts) == 1]
    if not ids or (not label_file and len(unsorted) == len(ids)):
        raise BadInput(
            f"{directory} has no images in class directories, such as {directory / 'cat/1.jpg'}"
            + ("; set 'labels' to a file that labels its images" if ids else "")
        )
    if unsorted and not label_file:
        raise BadInput(
            f"{directory} has {len(unsorted)} images outside its class directories, such as "
            f"{unsorted[0]}; move them, or set 'labels' to a file that labels every image"
        )
    if label_file and label_file.name in scanner.skipped:
        scanner.skipped.remove(label_file.name)
    names = read_label_file(label_file, ids) if label_file else [parts[0] for parts in paths]
    return _Listing(directory, ids, names, label_file, scanner.format_remark())


def _create_dataset(
    test: _Listing, train: Path | None, classes: Sequence[str], decoder: ImageDecoder
) -> Dataset:
    load_train = (lambda: _load_split(_list_split(train), classes, decoder)) if train else None
    return Dataset(
        TASK, _load_split(test, classes, decoder), load_train, classes, remark=test.remark
    )


def _load_split(listing: _Listing, classes: Sequence[str], decoder: ImageDecoder) -> Split:
    index, label_file, labels_by_name = ClassIndex(classes), listing.label_file, {}
    has_named_classes = not all(name.isdecimal() for name in classes)
    for name in dict.fromkeys(listing.class_names):
        label = index.find(name)
        if label is None and has_named_classes and name.isdecimal() and int(name) < len(classes):
            label = int(name)
        if label is None:
            source = f"{label_file}: '{name}'" if label_file else listing.directory / name
            hint = did_you_mean(name, classes) if len(classes) < 50 else "correct or remove it"
            raise BadInput(f"{source} is not one of the {len(classes)} classes; {hint}")
        labels_by_name[name] = label
    files = [listing.directory / image_id for image_id in listing.ids]
    labels = np.array([labels_by_name[name] for name in listing.class_names])
    all_files = [*files, label_file] if label_file else files
    split = create_split(
        lambda n: decoder.decode(files[n], files[n]), labels, classes, all_files, listing.ids
    )
    return replace(split, is_thread_safe=True)
