"""Encode a metric's per-sample values in a result row, and decode them."""

import base64
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.storage.schemas import Estimate


class SampleValues(NamedTuple):
    """The samples for which a metric is defined. Each array has the shape (N,)."""

    indices: NDArray[Any]  # in the test set
    values: NDArray[Any]
    groups: NDArray[Any] | None = None  # the index of each sample's group


def encode_sample_values(samples: SampleValues) -> Estimate:
    row = Estimate(sample_values=_compress(samples.values, "<f8"))
    if not np.array_equal(samples.indices, np.arange(len(samples.indices))):
        row["sample_indices"] = _compress(samples.indices, "<i4")
    if samples.groups is not None:
        row["sample_groups"] = _compress(samples.groups, "<i4")
    return row


def decode_sample_values(row: Estimate) -> SampleValues | None:
    """Return None if the row has no per-sample values."""
    if "by_sample" in row:
        values = np.array(list(row["by_sample"].values()), float)
        return SampleValues(np.flatnonzero(~np.isnan(values)), values[~np.isnan(values)])
    if "sample_values" not in row:
        return None
    values, indices = _decompress(row["sample_values"], "<f8"), row.get("sample_indices")
    groups = _decompress(row["sample_groups"], "<i4") if "sample_groups" in row else None
    return SampleValues(
        _decompress(indices, "<i4") if indices else np.arange(len(values)), values, groups
    )


def _compress(values: NDArray[Any], dtype: str) -> str:
    return base64.b64encode(zlib.compress(values.astype(dtype).tobytes(), 1)).decode()


def _decompress(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)
