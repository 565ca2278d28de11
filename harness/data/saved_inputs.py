"""The files of `save_inputs`: a directory per cell, with a NumPy archive per chunk of samples.

An archive has the arrays `ids`, `images` and `labels` (or `labels.KEY` for each key of a mapping),
with a row per sample. An array whose shape varies is stored per sample, as `NAME#ROW`. `metadata`
is JSON, and has the structure of each sample. Nothing is pickled.
"""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.data.dataset import Dataset, Sample, Split, mixed_order
from harness.data.subset import Subset
from harness.errors import BadInput, add_error_context

_FORMAT = 1
_FILE_NAME = re.compile(r"(\d+)\.npz")
Arrays = dict[str, Any]


def get_archive_name(chunk: range) -> str:
    return f"{chunk.start:06}.npz"


def list_archives(directory: Path) -> list[Path]:
    paths = (path for path in directory.glob("*.npz") if _FILE_NAME.fullmatch(path.name))
    return sorted(paths, key=lambda path: int(path.stem))


def encode_archive(
    dataset: Dataset, test: Subset, chunk: range, samples: Sequence[Sample], cell: str, **extra: Any
) -> bytes:
    """`samples` are those of `chunk` in `test`, `cell` describes them, and `extra` are arrays."""
    rows: list[Arrays] = [{} for _ in samples]
    structures = [
        [_encode_value(inputs, "images", row), _encode_value(truth, "labels", row)]
        for (inputs, truth), row in zip(samples, rows, strict=True)
    ]
    arrays = {"ids": np.array(test.ids[chunk.start : chunk.stop]), **extra}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = {f"{name}#{index}": row[name] for index, row in enumerate(rows) if name in row}
        layouts = {(value.shape, value.dtype) for value in values.values()}
        is_uniform = len(values) == len(rows) and len(layouts) == 1
        arrays |= {name: np.stack(list(values.values()))} if is_uniform else values

    def select_values(per_sample: Sequence[Any]) -> list[str]:
        return [str(per_sample[index]) for index in test.indices[chunk.start : chunk.stop]]

    shared = {"format": _FORMAT, "cell": cell, "sample_count": len(test), "task": dataset.task}
    shared |= {"classes": list(map(str, dataset.classes)), "is_partial": dataset.partial_classes}
    metadata = {
        "shared": shared,
        "tags": {tag: select_values(values) for tag, values in test.split.tags.items()},
        "groups": [] if test.split.groups is None else select_values(test.split.groups),
        "structures": structures,
    }
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, metadata=json.dumps(metadata).encode(), **arrays)
    return file.getvalue()


def check_savable(truth: Any) -> None:
    """Raise `BadInput` if an archive cannot hold the ground truth `truth`."""
    json.dumps(_encode_value(truth, "labels", {}))


def _encode_value(value: Any, name: str, arrays: Arrays) -> Any:
    """Move the arrays in `value` to `arrays`, and return the remaining structure for JSON."""
    is_label = name == "labels" and type(value) in (int, float)
    if is_label or isinstance(value, Tensor | np.ndarray | np.generic):
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
        if not array.dtype.hasobject:
            while name in arrays:
                name += "_"
            arrays[name] = array
            kind = "tensor" if isinstance(value, Tensor) else "scalar" if is_label else "array"
            return [kind, name]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        names = {key: name + "." + re.sub(r"\W", "_", str(key)) for key in value}
        return ["dict", [[key, _encode_value(value[key], names[key], arrays)] for key in value]]
    if type(value) in (list, tuple):
        items = [_encode_value(item, f"{name}.{index}", arrays) for index, item in enumerate(value)]
        return [type(value).__name__, items]
    raise BadInput(
        f"'save_inputs' cannot store the {type(value).__name__} in '{name}'; the ground truth "
        "may contain tensors, arrays, numbers, strings, lists, tuples and mappings"
    )


def _decode_value(structure: Any, arrays: Arrays, row: int) -> Any:
    match structure:
        case ["dict", items]:
            return {key: _decode_value(item, arrays, row) for key, item in items}
        case ["list" | "tuple" as kind, items]:
            values = [_decode_value(item, arrays, row) for item in items]
            return values if kind == "list" else tuple(values)
        case [kind, name]:
            array = np.array(arrays[name][row] if name in arrays else arrays[f"{name}#{row}"])
            if kind == "tensor":
                return torch.from_numpy(array)
            return array.item() if kind == "scalar" else array[()]
    return structure


def load_saved_inputs(path: Path) -> Dataset:
    """The adversarial inputs that `save_inputs: true` wrote to the directory `path` of one cell.

    The samples have their original ids, ground truth, tags and groups.
    """
    if not (files := list_archives(directory := Path(path))):
        inner = next((file.parent for file in sorted(directory.rglob("000000.npz"))), None)
        hint = f"; name the directory of one cell, such as {inner}" if inner else ""
        raise BadInput(f"{directory} is not a directory of saved inputs{hint}")
    ids, metadata = zip(*map(_read_index, files), strict=True)
    shared, starts = metadata[0]["shared"], [0, *accumulate(map(len, ids))]
    if any(item["shared"] != shared for item in metadata):
        raise BadInput(f"{directory} has the files of several cells")
    if starts != [*(int(file.stem) for file in files), shared["sample_count"]]:
        counts = f"{starts[-1]} of {shared['sample_count']} samples"
        raise BadInput(f"{directory} is incomplete, with {counts}; run its grid again")
    locations = [(index, row) for index, names in enumerate(ids) for row in range(len(names))]

    @lru_cache(maxsize=1)
    def read_arrays(file: Path) -> Arrays:
        with _open_archive(file) as archive:
            return dict(archive)

    def read_sample(sample_index: int) -> Sample:
        index, row = locations[sample_index]
        structures, arrays = metadata[index]["structures"][row], read_arrays(files[index])
        return Sample(*(_decode_value(structure, arrays, row) for structure in structures))

    labels = [label for item in metadata for label in item["class_indices"]]
    split = Split(
        [name for names in ids for name in names],
        read_sample,
        files,
        mixed_order(np.array(labels)) if len(labels) == len(locations) else None,
        {tag: [v for item in metadata for v in item["tags"][tag]] for tag in metadata[0]["tags"]},
        [group for item in metadata for group in item["groups"]] or None,
    )
    remark = f"perturbed by {shared['cell']}"
    return Dataset(shared["task"], split, None, shared["classes"], shared["is_partial"], remark)


def _read_index(file: Path) -> tuple[list[str], dict[str, Any]]:
    """Return the ids and the metadata, without reading an image."""
    with _open_archive(file) as archive:
        metadata = json.loads(archive["metadata"].item())
        if (version := metadata["shared"]["format"]) > _FORMAT:
            raise BadInput(f"its format is {version}, above {_FORMAT}; upgrade robustness-harness")
        labels = archive.get("labels", np.empty(0))
        has_classes = labels.ndim == 1 and labels.dtype.kind in "iu"
        metadata["class_indices"] = labels.tolist() if has_classes else []
        return archive["ids"].tolist(), metadata


@contextmanager
def _open_archive(file: Path) -> Iterator[Any]:
    with add_error_context(f"cannot read {file}"), file.open("rb") as stream:
        yield np.lib.npyio.NpzFile(stream)
