"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton, 2009)."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness import BadInput, Dataset, Split
from harness_classification.datasets.labels import create_split, validate_labels
from harness_classification.datasets.parquet import ParquetImages
from harness_classification.datasets.parquet_layout import ParquetLayout
from harness_classification.datasets.preprocessing import ImageDecoder
from harness_classification.hub import download_dataset_file
from harness_classification.task import TASK


@dataclass(frozen=True)
class _Layout:
    hub_name: str
    hub_directory: str
    label_key: str
    class_count: int
    directory: str
    batch_files: dict[str, list[str]]
    metadata_file: str


_CIFAR10 = _Layout(
    "uoft-cs/cifar10",
    "plain_text",
    "label",
    10,
    "cifar-10-batches-py",
    {"test": ["test_batch"], "train": [f"data_batch_{n}" for n in range(1, 6)]},
    "batches.meta",
)
_CIFAR100 = _Layout(
    "uoft-cs/cifar100",
    "cifar100",
    "fine_label",
    100,
    "cifar-100-python",
    {"test": ["test"], "train": ["train"]},
    "meta",
)


def cifar10(*, root: Path | None = None) -> Dataset:
    """CIFAR-10. `root` has torchvision's files or the hub's Parquet files; omit it to download."""
    return _load_cifar(_CIFAR10, root)


def cifar100(*, root: Path | None = None) -> Dataset:
    """CIFAR-100. `root` has torchvision's files or the hub's Parquet files; omit it to download."""
    return _load_cifar(_CIFAR100, root)


def _load_cifar(layout: _Layout, root: Path | None) -> Dataset:
    if root is not None:
        if not root.is_dir():
            raise BadInput(f"no such directory: {root}")
        for directory in (root / layout.directory, root):
            if (directory / layout.batch_files["test"][0]).is_file():
                return _load_batches(layout, directory)

    def open_split(split: str) -> ParquetImages:
        files = _find_parquet_files(layout, root, split) if root else [_download(layout, split)]
        return ParquetImages(files, None, layout.label_key, ImageDecoder())

    test = open_split("test")
    classes = test.read_class_names() or [str(label) for label in range(layout.class_count)]
    return Dataset(
        TASK,
        test.to_split(classes),
        lambda: open_split("train").to_split(classes),
        classes,
        is_public=root is None,  # any images may be stored in CIFAR's layout
    )


def _find_parquet_files(layout: _Layout, root: Path, split: str) -> list[Path]:
    parquet_layout = ParquetLayout(root, "root")
    if not (test := parquet_layout.find_test("test")):
        raise BadInput(f"{root} has neither {layout.directory} nor test*.parquet files")
    return (test if split == "test" else parquet_layout.find_train(test)).files


def _download(layout: _Layout, split: str) -> Path:
    name = f"{layout.hub_directory}/{split}-00000-of-00001.parquet"
    return download_dataset_file(layout.hub_name, name)


def _load_batches(layout: _Layout, directory: Path) -> Dataset:
    classes = [str(label) for label in range(layout.class_count)]
    if (directory / layout.metadata_file).is_file():
        classes = _read_batch(directory / layout.metadata_file)[f"{layout.label_key}_names"]

    def load_split(name: str) -> Split:
        files = [directory / batch for batch in layout.batch_files[name]]
        batches = [_read_batch(file) for file in files]
        images = np.concatenate([batch["data"].to_images() for batch in batches])
        labels = [label for batch in batches for label in batch[f"{layout.label_key}s"]]
        valid_labels = validate_labels(labels, directory, classes)
        return create_split(images.__getitem__, valid_labels, classes, files)

    return Dataset(TASK, load_split("test"), lambda: load_split("train"), classes)


class _PickleStub:
    """Replaces every class and function that a batch file references, so that none is called."""

    def __init__(self, *arguments: Any) -> None:
        self.state: Any = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_images(self) -> Any:
        if isinstance(self.state[0], bytes | bytearray):  # protocol 5
            raw, _, shape, order = self.state
        else:
            _, shape, _, is_fortran, raw = self.state
            order = "F" if is_fortran else "C"
        raw = raw.state[0] if isinstance(raw, _PickleStub) else raw  # bytes, in protocol 2
        data = raw.encode("latin1") if isinstance(raw, str) else raw
        return np.frombuffer(data, np.uint8).reshape(shape, order=order).reshape(-1, 3, 32, 32)


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _PickleStub


def _read_batch(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            batch = _StubUnpickler(file, encoding="latin1").load()
        return {k.decode() if isinstance(k, bytes) else k: value for k, value in batch.items()}
    except Exception as error:
        raise BadInput(f"{path} is missing, truncated or not a CIFAR batch") from error
