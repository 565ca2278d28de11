"""Components that replace each sample with its copy in a released benchmark, matched by id."""

import hashlib
import os
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness import BadInput, Batch, corruption, read_image
from harness_corruptions.benchmark import ALEXNET_ERRORS, SEVERITY_COUNT, TEST_NAMES, Name

_NORMS = ("released-corruption",)
_IMAGENET_CLASS_COUNT = 1000


def _hash_arrays(root: Path, name: str, **_: Any) -> str:
    return hashlib.sha256(b"".join(map(_hash_array, _open_arrays(root, name)))).hexdigest()


def _hash_array(array: Any) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array)).digest()


@corruption(
    norms=_NORMS,
    names=TEST_NAMES,
    check=_hash_arrays,
    hashes_paths=False,
    caveat="images from files in the released layout of CIFAR-10-C",
)
def cifar10_c(batch: Batch, severity: int, *, root: Path, name: Name) -> Tensor:
    """CIFAR-10-C, for the dataset `cifar10`: its 15 corruptions, or those in `name`.

    `root` has labels.npy, and a file such as fog.npy for each. CIFAR-100-C has the same layout.
    """
    images, labels = _open_arrays(root, name)
    sample_count = len(labels) // SEVERITY_COUNT
    rows = []
    for sample_id, label in zip(batch.ids, _get_labels(batch), strict=True):
        if not sample_id.isdecimal() or int(sample_id) >= sample_count:
            raise BadInput(
                f"the sample id '{sample_id}' is not an index below {sample_count}, the number of "
                f"images per severity in {root}; use the test set that the files were made from"
            )
        rows.append(row := (severity - 1) * sample_count + int(sample_id))
        if labels[row] != label:
            raise BadInput(
                f"sample {sample_id} has the label {label}, but {labels[row]} in "
                f"{root / 'labels.npy'}; use the test set that the files were made from"
            )
    _check_shape(images[0], batch, root / f"{name}.npy")
    return _to_inputs(images[rows], batch)


def _open_arrays(root: Path, name: str) -> tuple[Any, Any]:
    path = root / f"{name}.npy"
    images, labels = _map_array(path), _map_array(root / "labels.npy")
    if labels.ndim != 1 or not len(labels) or len(labels) % SEVERITY_COUNT:
        raise BadInput(f"{root / 'labels.npy'} has the shape {labels.shape}; expected (5 * N,)")
    if images.dtype != np.uint8 or images.ndim != 4 or len(images) != len(labels):
        actual = f"{images.dtype} of shape {images.shape}"
        raise BadInput(f"{path} has {actual}; expected uint8 of shape ({len(labels)}, H, W, C)")
    return images, labels


def _map_array(path: Path) -> Any:
    if not path.is_file():
        raise BadInput(f"{path} is missing; 'root' is the directory that has labels.npy")
    try:
        return np.lib.format.open_memmap(path, "r")  # it rejects pickled objects
    except (ValueError, EOFError) as error:
        raise BadInput(f"{path} is truncated, or not a .npy file of numbers") from error


def _hash_listing(root: Path, name: str, **_: Any) -> str:
    """Hash the files' names, sizes and modification times: their content is tens of gigabytes."""
    directory, hasher = _find_directory(root, name), hashlib.sha256()
    for class_directory in sorted(directory.glob("*/*/")):
        with os.scandir(class_directory) as entries:
            files = sorted((e.name, e.stat().st_size, e.stat().st_mtime_ns) for e in entries)
        hasher.update(ascii((class_directory.parts[-2:], files)).encode())
    return hasher.hexdigest()


@corruption(
    norms=_NORMS,
    names=TEST_NAMES,
    check=_hash_listing,
    hashes_paths=False,
    caveat="images from files in the released layout of ImageNet-C",
    reference_errors=lambda dataset, **_: ALEXNET_ERRORS,
)
def imagenet_c(batch: Batch, severity: int, *, root: Path, name: Name) -> Tensor:
    """ImageNet-C, for the dataset `imagenet`: its 15 corruptions, or those in `name`.

    `root` has files such as fog/3/n01440764/ILSVRC2012_val_00000293.JPEG, or has them one level
    down, as in weather/fog. They were made with `resize: 256, interpolation: bilinear`.
    """
    directory, images = _find_directory(root, name) / str(severity), []
    classes = _list_classes(directory)
    for sample_id, label in zip(batch.ids, _get_labels(batch), strict=True):
        path = _find_image(directory, classes, sample_id, label)
        images.append(np.asarray(read_image(path, "RGB")))
        _check_shape(images[-1], batch, path)
    return _to_inputs(np.stack(images), batch)


def _find_directory(root: Path, name: str) -> Path:
    directories = [root / name] if (root / name).is_dir() else sorted(root.glob(f"*/{name}/"))
    if len(directories) != 1:
        raise BadInput(
            f"{root} has {len(directories)} directories named {name}; expected one, with files "
            f"such as {name}/3/n01440764/ILSVRC2012_val_00000293.JPEG"
        )
    return directories[0]


def _list_classes(directory: Path) -> list[str]:
    """A label is the index of its WordNet id in sorted order, so every class must be present."""
    names = sorted(path.name for path in directory.glob("n*/"))
    if len(names) != _IMAGENET_CLASS_COUNT:
        expected = f"expected {_IMAGENET_CLASS_COUNT}, such as n01440764"
        raise BadInput(f"{directory} has {len(names)} class directories; {expected}")
    return names


def _find_image(directory: Path, classes: list[str], sample_id: str, label: int) -> Path:
    file_name = f"{PurePosixPath(sample_id).stem}.JPEG"
    if label < len(classes) and (path := directory / classes[label] / file_name).is_file():
        return path
    for index, name in enumerate(classes):
        if (directory / name / file_name).is_file():
            raise BadInput(
                f"sample {sample_id} has the label {label}, but {index} ({name}) in {directory}; "
                "use the dataset 'imagenet'"
            )
    raise BadInput(f"{directory} has no {file_name}; the dataset must be ImageNet's validation set")


def _get_labels(batch: Batch) -> list[int]:
    if not isinstance(batch.truth, Tensor) or batch.truth.dim() != 1:
        raise BadInput("the released files are for classification; use 'common-corruptions'")
    return batch.truth.tolist()


def _check_shape(image: Any, batch: Batch, path: Path) -> None:
    actual, expected = (image.shape[2], *image.shape[:2]), tuple(batch.inputs.shape[1:])
    if actual != expected:
        raise BadInput(
            f"{path} has images of shape {actual}, but the dataset's are {expected}; "
            "change the dataset's 'resize' and 'crop'"
        )


def _to_inputs(images: Any, batch: Batch) -> Tensor:
    return torch.from_numpy(np.asarray(images)).permute(0, 3, 1, 2).to(batch.inputs) / 255
