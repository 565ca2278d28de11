"""Row operations on nested batches, such as labels and model outputs.

Mappings and tuples are containers whose fields are batches. Leaves are tensors of shape (N, ...),
lists with one item per row, and scalars, which all rows have in common.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.errors import BadInput

_BUCKETS_PER_OCTAVE, _MIN_ACCELERATOR_BUCKET = 4, 8


def _map_leaves(function: Callable[..., Any], *batches: Any) -> Any:
    """Call `function` on the corresponding leaves of `batches`, and keep their structure."""
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: _map_leaves(function, *(batch[key] for batch in batches)) for key in first}
    if isinstance(first, tuple):
        fields = [_map_leaves(function, *items) for items in zip(*batches, strict=True)]
        return getattr(first, "_make", type(first))(fields)
    return function(*batches)


def collate(items: Sequence[Any]) -> Any:
    """Stack numbers and tensors, and collate mappings by key. Other items, such as per-sample
    tuples whose fields may differ in size, become a list."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: collate([item[key] for item in items]) for key in first}
    if type(first) is int:
        return torch.tensor(items)
    if isinstance(first, Tensor | np.ndarray | np.number | int | float):
        tensors = [torch.as_tensor(item) for item in items]
        try:
            return torch.stack(tensors)
        except RuntimeError as error:
            if len(shapes := sorted({tuple(tensor.shape) for tensor in tensors})) == 1:
                raise
            raise BadInput(
                f"cannot stack labels of the shapes {shapes[0]} and {shapes[-1]}; "
                "a task whose labels differ in size must set Task.collate, for example to list"
            ) from error
    return list(items)


def send_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but a copy from the host does not wait for the device's queue."""
    if not tensor.is_cpu or device.type in ("cpu", "mps"):
        return tensor.to(device)
    source = tensor.contiguous().pin_memory() if device.type == "cuda" else tensor
    return source.to(device, non_blocking=True)


def take_rows(batch: Any, rows: Tensor | slice) -> Any:
    if batch is None:
        return None
    if type(rows) is slice and (type(batch) is list or (type(batch) is Tensor and batch.ndim)):
        return batch[rows]  # as below, without the slow instance checks of each attack step
    if isinstance(batch, Tensor) and batch.dim() and isinstance(rows, Tensor):
        return batch.index_select(0, send_tensor(rows, batch.device))  # faster than batch[rows]
    if isinstance(batch, list) and isinstance(rows, Tensor):
        return [batch[row] for row in rows.tolist()]
    if isinstance(batch, tuple | Mapping):
        return _map_leaves(lambda leaf: take_rows(leaf, rows), batch)
    is_scalar = not hasattr(batch, "__getitem__") or getattr(batch, "ndim", None) == 0
    return batch if is_scalar else batch[rows]


def concatenate_rows(*batches: Any) -> Any:
    def concatenate(*leaves: Any) -> Any:
        return torch.cat(leaves) if isinstance(leaves[0], Tensor) else list(chain(*leaves))

    return batches[0] if len(batches) == 1 else _map_leaves(concatenate, *batches)


def move_to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, list):
        return [move_to_device(item, device) for item in batch]
    if isinstance(batch, Tensor):
        return send_tensor(batch, device)
    if hasattr(batch, "to") and not isinstance(batch, Mapping):
        return batch.to(device)
    is_container = isinstance(batch, tuple | Mapping)
    return _map_leaves(lambda leaf: move_to_device(leaf, device), batch) if is_container else batch


def list_tensors(batch: Any) -> list[Tensor]:
    items = list(batch.values()) if isinstance(batch, Mapping) else batch
    if isinstance(items, list | tuple):
        return [tensor for item in items for tensor in list_tensors(item)]
    return [batch] if isinstance(batch, Tensor) else []


def find_finite_rows(batch: Any, inputs: Tensor) -> Tensor:
    """Return an (N,) mask of the rows of `batch` that are finite, where N is `len(inputs)`.

    A leaf that cannot be divided into N rows, such as an auxiliary loss, counts for every row.
    """
    is_finite = torch.ones(len(inputs), dtype=torch.bool, device=inputs.device)
    if isinstance(batch, tuple | Mapping):
        for field in batch.values() if isinstance(batch, Mapping) else batch:
            is_finite &= find_finite_rows(field, inputs)
    elif isinstance(batch, Tensor) and batch.numel() % len(inputs) == 0:
        is_finite &= batch.isfinite().reshape(len(inputs), -1).all(1).to(inputs.device)
    elif isinstance(batch, list) and len(batch) == len(inputs):
        for row, item in enumerate(batch):
            is_finite[row] = all(tensor.isfinite().all() for tensor in list_tensors(item))
    else:
        is_finite &= all(tensor.isfinite().all() for tensor in list_tensors(batch))
    return is_finite


def are_close(first: Any, second: Any, tolerance: float) -> bool:
    return compute_relative_error(first, second) <= tolerance


def compute_relative_error(first: Any, second: Any) -> float:
    """Return the largest max|a - b| / max|a| of corresponding tensors; inf if shapes differ."""
    expected, actual = list_tensors(first), list_tensors(second)
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in actual]:
        return torch.inf
    values = ([t.detach().float().nan_to_num() for t in tensors] for tensors in (expected, actual))
    pairs = [(a, b) for a, b in zip(*values, strict=True) if not a.equal(b)]
    return max((float((a - b).abs().max() / a.abs().max()) for a, b in pairs), default=0.0)


def _get_bucket_size(row_count: int, batch_size: int, is_on_cpu: bool) -> int:
    power = 1 << (row_count - 1).bit_length()
    if not is_on_cpu:  # a small part of a batch takes no longer than one row
        return min(max(power, min(_MIN_ACCELERATOR_BUCKET, batch_size // 16)), batch_size)
    step = max(1, power // (2 * _BUCKETS_PER_OCTAVE))
    return min(math.ceil(row_count / step) * step, batch_size)


def map_batches(
    row_count: int,
    batch_size: int,
    function: Callable[[Tensor | slice], Sequence[Any]],
    is_on_cpu: bool = True,
) -> list[Any]:
    """Call `function(rows)` on at most `batch_size` rows at a time, and concatenate each output.

    The last batch is padded with copies of its last row, to one of a few sizes. As rows stop early,
    each new size costs a kernel selection or a graph capture, and oneDNN caches it without bound.
    """
    outputs = []
    for start in range(0, row_count, batch_size):
        size = min(batch_size, row_count - start)
        padded_size = _get_bucket_size(size, batch_size, is_on_cpu)
        if padded_size == size:
            outputs.append(function(slice(start, start + size)))
        else:
            rows = torch.arange(start, start + padded_size).clamp_max(row_count - 1)
            outputs.append([take_rows(column, slice(size)) for column in function(rows)])
    return [concatenate_rows(*columns) for columns in zip(*outputs, strict=True)]
