"""MNIST (LeCun, Cortes and Burges)."""

import gzip
import math
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness import BadInput, Dataset, Split
from harness_classification.datasets.arrays import arrays
from harness_classification.datasets.labels import create_split, validate_labels
from harness_classification.datasets.parquet import ParquetImages, parquet
from harness_classification.datasets.preprocessing import ImageDecoder
from harness_classification.hub import download_dataset_file
from harness_classification.task import TASK

_CLASSES = list("0123456789")
_MAX_BYTES = 2**30


def mnist(*, root: Path | None = None) -> Dataset:
    """MNIST. `root` has the IDX files, torchvision's directory or the hub's Parquet files, or is an
    .npz file. Omit it to download."""
    if root is None:
        return Dataset(
            TASK, _download("test"), lambda: _download("train"), _CLASSES, is_public=True
        )
    if root.suffix.lower() == ".npz":
        return arrays(path=root, classes=_CLASSES)
    if not root.is_dir():
        raise BadInput(f"no such directory: {root}")
    for directory in (root, root / "raw", root / "MNIST" / "raw"):
        if _list_files(directory, "t10k-images"):
            dataset = Dataset(TASK, _load_split(directory, "t10k"), classes=_CLASSES)
            return replace(dataset, train=lambda: _load_split(directory, "train"))  # noqa: B023
    if not any(root.rglob("*.parquet")):
        raise BadInput(f"{root} has neither t10k-images-idx3-ubyte nor test*.parquet files")
    return parquet(path=root, classes=_CLASSES, channels=1)


def _download(split: str) -> Split:
    file = download_dataset_file("ylecun/mnist", f"mnist/{split}-00000-of-00001.parquet")
    return ParquetImages([file], None, "label", ImageDecoder(channels=1)).to_split(_CLASSES)


def _list_files(directory: Path, stem: str) -> list[Path]:
    return sorted(path for path in directory.glob(f"{stem}[-.]idx?-ubyte*") if path.is_file())


def _load_split(directory: Path, prefix: str) -> Split:
    files = []
    for stem in (f"{prefix}-images", f"{prefix}-labels"):
        if not (matches := _list_files(directory, stem)):
            raise BadInput(f"{directory} has no file {stem}-idx*-ubyte")
        files.append(matches[0])
    images, labels = _read_idx(files[0], rank=3), _read_idx(files[1], rank=1)
    if len(images) != len(labels):
        raise BadInput(f"{directory} has {len(images)} images but {len(labels)} labels")
    valid_labels = validate_labels(labels, files[1], _CLASSES)
    return create_split(images[:, None].__getitem__, valid_labels, _CLASSES, files)


def _read_idx(path: Path, rank: int) -> Any:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + rank}I", file.read(4 + 4 * rank))
            if magic != 0x800 + rank or math.prod(shape) > _MAX_BYTES:
                raise ValueError(f"the header is {magic:#x} with the shape {shape}")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise BadInput(f"{path} is truncated, damaged or not an IDX file: {error}") from error
