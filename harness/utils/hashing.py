"""Content digests: the keys under which results and trained weights are stored."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn


def compute_digest(*values: Any) -> str:
    """Hash nested values: a `Path` by its content, and a module by its full state."""
    hasher = hashlib.sha256()
    for chunk in _serialize(values):
        hasher.update(chunk.encode(errors="backslashreplace") if isinstance(chunk, str) else chunk)
    return hasher.hexdigest()[:32]


def compute_checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Return a position-weighted sum of each tensor's bits, computed on its device.

    It detects an accidental change without copying the tensors to the host.
    """
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in filter(Tensor.numel, tensors):
        flat = tensor.detach().contiguous().reshape(-1)
        bits = flat.view(torch.int32 if flat.itemsize >= 4 else torch.uint8)
        weights = torch.arange(1, 2 * len(bits) + 1, 2, device=bits.device)
        sums.setdefault(bits.device, []).append(weights.mul_(bits).sum())
    return [value for values in sums.values() for value in torch.stack(values).tolist()]


def _serialize(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}"
        flat = value.detach().cpu().contiguous().reshape(-1)
        yield flat.view(torch.uint8).numpy() if flat.numel() else b""
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield from (f"{value.dtype}{value.shape}", value.tobytes())
    elif isinstance(value, np.ndarray):
        yield from _serialize(value.tolist())
    elif isinstance(value, nn.Module):
        yield from _serialize([(name, _get_state(item)) for name, item in value.named_modules()])
    elif isinstance(value, Path) and value.is_dir():
        files = [file for file in value.rglob("*") if file.is_file()]
        yield from _serialize({file.relative_to(value).as_posix(): file for file in files})
    elif isinstance(value, Path) and value.exists():
        with value.open("rb") as file:
            yield hashlib.file_digest(file, "sha256").digest()
    elif isinstance(value, Path):
        yield f"missing {value.name},"
    elif isinstance(value, BaseModel):
        yield from _serialize(dict(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _serialize({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    elif isinstance(value, Mapping):
        yield from _serialize(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, set | frozenset):
        yield from _serialize(sorted(value, key=repr))
    elif isinstance(value, list | tuple):
        yield "["
        for item in value:
            yield from _serialize(item)
        yield "]"
    else:
        yield f"{getattr(value, '__qualname__', value)!r},"


def _get_state(module: nn.Module) -> list[Any]:
    # Attributes are included: a temperature read from a file affects results as weights do.
    attributes = {name: value for name, value in vars(module).items() if _is_data(value)}
    return [type(module).__name__, module._parameters, module._buffers, attributes]


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, Tensor | np.ndarray | int | float | str)
