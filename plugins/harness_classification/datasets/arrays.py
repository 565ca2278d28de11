"""Datasets stored as NumPy arrays."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness import BadInput, Dataset, Split, did_you_mean
from harness_classification.datasets.class_names import Classes, read_class_names
from harness_classification.datasets.labels import create_split, list_class_numbers, validate_labels
from harness_classification.task import TASK

_DIGITS_TRAIN_COUNT = 1297
_BLOCK_BYTES = 2**17
_KEYS = [  # of the test images and labels, then of the training ones
    ("images", "labels", "images", "labels"),
    ("x_test", "y_test", "x_train", "y_train"),
    ("test_images", "test_labels", "train_images", "train_labels"),
]


def digits() -> Dataset:
    """The UCI handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships.

    The first 1,297 are the train split, and the last 500 the test split.
    """
    from sklearn.datasets import load_digits

    data, classes = load_digits(), list("0123456789")
    images = (data.images[:, None] / 16).astype(np.float32)

    def slice_split(rows: slice) -> Split:
        return create_split(images[rows].__getitem__, data.target[rows], classes, ())

    train, test = slice(_DIGITS_TRAIN_COUNT), slice(_DIGITS_TRAIN_COUNT, None)
    return Dataset(TASK, slice_split(test), lambda: slice_split(train), classes, is_public=True)


def arrays(
    *,
    path: Path,
    train_path: Path | None = None,
    images: str | None = None,
    labels: str | None = None,
    classes: Classes = (),
) -> Dataset:
    """An .npz file with `images` (uint8, or floats in [0, 1]; NHWC, NCHW or NHW) and `labels`.

    By default the arrays have those names, or Keras's or MedMNIST's, which include a train split.
    """
    class_names, keys = read_class_names(classes), _KEYS[0]
    if images is None and labels is None and path.is_file() and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy") for name in archive.namelist()}
        keys = next((item for item in _KEYS if item[0] in members), keys)
        train_path = train_path or (path if keys != _KEYS[0] and keys[2] in members else None)
    test = _Archive(path, images or keys[0], labels or keys[1], class_names)
    train = train_path and _Archive(train_path, images or keys[2], labels or keys[3], class_names)
    all_labels = np.concatenate([archive.labels for archive in (test, train) if archive])
    names = class_names or list_class_numbers(all_labels)
    load_train = (lambda: train.to_split(names)) if train else None
    return Dataset(TASK, test.to_split(names), load_train, names, not class_names)


class _Archive:
    """Read images in blocks, so that memory use is independent of the archive's size."""

    def __init__(self, path: Path, images: str, labels: str, classes: Sequence[str]) -> None:
        self.path = path
        if not path.is_file():
            raise BadInput(f"no such file: {path}")
        try:
            self.archive = zipfile.ZipFile(path)
            self.labels = validate_labels(np.load(self._open_array(labels)), path, classes)
            self._read_header(images)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise BadInput(
                f"{path} is truncated, damaged or not a numeric .npz: {error}"
            ) from error
        if len(self.shape) not in (3, 4) or self.shape[0] != len(self.labels):
            raise BadInput(
                f"{path}: '{images}' has the shape {self.shape}, but should be "
                f"({len(self.labels)}, H, W, C) to match the labels"
            )

    def _open_array(self, name: str) -> Any:
        names = [member.removesuffix(".npy") for member in self.archive.namelist()]
        if name not in names:
            raise BadInput(f"{self.path} has no array '{name}'; {did_you_mean(name, names)}")
        return self.archive.open(f"{name}.npy")

    def _read_header(self, name: str) -> None:
        self.stream, npy = self._open_array(name), np.lib.format
        is_version_1 = npy.read_magic(self.stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        self.shape, is_fortran, self.dtype = read_header(self.stream)
        self.data_offset, self.block_start = self.stream.tell(), 0
        # In Fortran order one image is strided across the entire array.
        self.block = np.load(self._open_array(name)) if is_fortran else np.empty(0)

    def _read_image(self, index: int) -> Any:
        if not 0 <= index - self.block_start < len(self.block):
            self.block, self.block_start = self._read_block(index), index
        return _to_channels_first(self.block[index - self.block_start])

    def _read_block(self, index: int) -> Any:
        image_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        count = min(1 + _BLOCK_BYTES // max(image_bytes, 1), self.shape[0] - index)
        try:
            self.stream.seek(self.data_offset + index * image_bytes)
            values = np.frombuffer(self.stream.read(count * image_bytes), self.dtype)
            return values.reshape(count, *self.shape[1:])
        except (zipfile.BadZipFile, zlib.error, ValueError) as error:
            raise BadInput(f"{self.path} is damaged: {error}") from error

    def to_split(self, classes: Sequence[str]) -> Split:
        return create_split(self._read_image, self.labels, classes, [self.path])


def _to_channels_first(image: Any) -> Any:
    if image.ndim == 2:
        return image[None]
    if image.shape[-1] in (1, 3) or image.shape[0] not in (1, 3):
        return image.transpose(2, 0, 1)
    return image
