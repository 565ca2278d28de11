"""Images and labels in Parquet files, as the Hugging Face hub lays them out."""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import PositiveInt

from harness import BadInput, Dataset, Split, did_you_mean
from harness_classification.datasets.class_names import Classes, read_class_names
from harness_classification.datasets.labels import create_split, list_class_numbers, validate_labels
from harness_classification.datasets.parquet_layout import ParquetLayout
from harness_classification.datasets.preprocessing import ImageDecoder, Interpolation
from harness_classification.task import TASK

_READ_BATCH_ROWS = 64


def parquet(
    *,
    path: Path,
    split: str | None = None,
    train_split: str | None = None,
    image_column: str | None = None,
    label_column: str = "label",
    classes: Classes = (),
    resize: PositiveInt | None = None,
    crop: PositiveInt | None = None,
    interpolation: Interpolation = "bicubic",
    channels: Literal[1, 3] = 3,
) -> Dataset:
    """A Parquet file of encoded images and labels, or a directory of test-* and train-* files.

    `split` names the files to test on; by default `test`, or else `validation`. `train_split` names
    those to train on; by default `train`. Only names below `path` count. If it has several configs,
    set it to the directory of one.
    """
    decoder = ImageDecoder(resize, crop, interpolation, channels)
    if not path.exists():
        raise BadInput(f"no such file or directory: {path}")
    test_files, list_train_files = _find_files(path, split, train_split)
    test = ParquetImages(test_files, image_column, label_column, decoder)
    declared_names = read_class_names(classes) or test.read_class_names()
    class_names = declared_names or list_class_numbers(test.read_labels(()))

    def load_train() -> Split:
        assert list_train_files
        images = ParquetImages(list_train_files(), image_column, label_column, decoder)
        return images.to_split(class_names)

    train = load_train if list_train_files else None
    return Dataset(TASK, test.to_split(class_names), train, class_names, not declared_names)


def _find_files(
    path: Path, split: str | None, train_split: str | None
) -> tuple[list[Path], Callable[[], list[Path]] | None]:
    """The train files are selected lazily: their ambiguity matters only to a grid that trains."""
    if path.is_file():
        if train_split:
            raise BadInput(f"'train_split' requires a directory as 'path', but {path} is a file")
        return [path], None
    layout = ParquetLayout(path, "path", tuple(filter(None, (split, train_split))))
    if not (test := layout.find_test(split)):
        expected = f"'{split}'" if split else "'test' or 'validation'"
        advice = "; select one with 'split'" if layout.shard_sets else ""
        raise BadInput(f"{path} has no split {expected}; {layout.format_splits()}{advice}")
    if not (train_split or layout.list_train(test)):
        return test.files, None
    return test.files, lambda: layout.find_train(test, train_split).files


class ParquetImages:
    """Streams images in batches of rows. Reading is fastest in ascending index order."""

    def __init__(
        self,
        paths: Sequence[Path],
        image_column: str | None,
        label_column: str,
        decoder: ImageDecoder,
    ) -> None:
        self.paths, self.label_column, self.decoder = paths, label_column, decoder
        self.files = [_open_file(path) for path in paths]
        columns = self.files[0].schema_arrow.names
        self.image_column = image_column or ("img" if "img" in columns else "image")
        for name in (self.image_column, label_column):
            if name not in columns:
                raise BadInput(f"{paths[0]} has no column '{name}'; {did_you_mean(name, columns)}")
        self.groups = [(n, g) for n, f in enumerate(self.files) for g in range(f.num_row_groups)]
        sizes = [self.files[n].metadata.row_group(group).num_rows for n, group in self.groups]
        self.starts = [0, *accumulate(sizes)]
        self._group, self._first_row = -1, 0
        self._rows: list[Any] = []
        self._batches: Iterator[Any] = iter(())

    def _read_label_column(self) -> Any:
        tables = (file.read([self.label_column], use_threads=False) for file in self.files)
        return np.concatenate([table.column(0).to_numpy() for table in tables])

    def read_class_names(self) -> list[str]:
        schema = self.files[0].schema_arrow
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        names = metadata.get("info", {}).get("features", {}).get(self.label_column, {}).get("names")
        if not names and (raw := self._read_label_column()).dtype == object:
            return sorted(set(map(str, raw)))
        return names or []

    def read_labels(self, classes: Sequence[str]) -> Any:
        raw = self._read_label_column()
        if raw.dtype == object:
            indices = {name: index for index, name in enumerate(classes)}
            if unknown := set(map(str, raw)) - set(indices):
                raise BadInput(f"{self.paths[0]}: the label '{min(unknown)}' is not in 'classes'")
            raw = [indices[str(name)] for name in raw]
        return validate_labels(raw, self.paths[0], classes)

    def to_split(self, classes: Sequence[str]) -> Split:
        return create_split(self._read_image, self.read_labels(classes), classes, self.paths)

    def _read_image(self, index: int) -> Any:
        group = bisect_right(self.starts, index) - 1
        file_index, row_group = self.groups[group]
        if group != self._group or index < self._first_row:
            self._group, self._first_row, self._rows = group, self.starts[group], []
            self._batches = self.files[file_index].iter_batches(
                _READ_BATCH_ROWS, [row_group], [self.image_column], use_threads=False
            )
        while index >= self._first_row + len(self._rows):
            self._first_row += len(self._rows)
            self._rows = next(self._batches).column(0).to_pylist()
        value = self._rows[index - self._first_row]
        name = f"row {index} of {self.paths[file_index]}"
        encoded = value.get("bytes") if isinstance(value, dict) else value
        if not isinstance(encoded, bytes):
            raise BadInput(f"{name} does not hold an encoded image, such as PNG or JPEG bytes")
        return self.decoder.decode(encoded, name)


def _open_file(path: Path) -> Any:
    try:
        return pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except pa.ArrowException as error:
        raise BadInput(f"{path} is truncated, damaged or not a Parquet file") from error
