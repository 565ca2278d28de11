"""Reads the two formats that `torch.save` wrote before PyTorch 1.6, with every bound checked.

Stream format: five pickles (magic number, version, system information, the saved object, storage
keys), then each storage as an int64 element count and little-endian elements.
Tar format: the members `storages`, `tensors` and `pickle`.
"""

import io
import itertools
import pickle
import struct
import tarfile
from typing import Any

import torch
from torch import Tensor

from harness.checkpoints import pickle_constructors as constructors
from harness.checkpoints import pickle_parser
from harness.checkpoints.pickle_constructors import (
    CONSTRUCTORS,
    build_tensor,
    get_dtype,
    require_index,
)
from harness.checkpoints.pickle_parser import FormatError, PickleParser, require_items, require_type

STREAM_SIGNATURES = tuple(pickle.dumps(torch.serialization.MAGIC_NUMBER, n) for n in range(1, 6))
_MAX_TAR_MEMBERS = 16


def read_stream_format(content: bytes) -> Any:
    """Return the saved object, with CPU tensors and plain dicts."""
    stream, storages = io.BytesIO(content), _StorageTable(len(content))
    parser = PickleParser(CONSTRUCTORS, storages.load_persistent, constructors.set_state)
    parser.parse(stream)  # the magic number
    version = require_index(parser.parse(stream), "the format version")
    if version != torch.serialization.PROTOCOL_VERSION:
        raise FormatError(f"unknown format version {version}")
    parser.parse(stream)  # system information; the data is little-endian on every system
    saved = parser.parse(stream)
    keys = list(map(_require_key, require_type(parser.parse(stream), list, "the storage list")))
    if len(keys) != len(storages.by_key) or set(keys) != storages.by_key.keys():
        raise FormatError("the storage list differs from the storages that the tensors refer to")
    for key in keys:
        storage, [length] = storages.by_key[key], _read_int64s(stream, 1)
        if length != len(storage):
            raise FormatError(f"storage {key!r} has {length} elements, expected {len(storage)}")
        _fill_storage(storage, stream)
    return saved


def read_tar_format(content: bytes) -> Any:
    """Return the saved object, with CPU tensors and plain dicts. Nothing is extracted to disk."""
    members, storages = _read_tar_members(content), _StorageTable(len(content))
    objects: dict[str, Tensor] = {}

    def get_object(key: Any) -> Tensor:
        if (key := _require_key(key)) not in objects:
            raise FormatError(f"no storage or tensor has the key {key!r}")
        return objects[key]

    parser = PickleParser(CONSTRUCTORS, get_object, constructors.set_state)
    stream = members["storages"]
    for _ in range(require_index(parser.parse(stream), "the storage count")):
        key, _, storage_type = require_items(parser.parse(stream), 3, "a storage header")
        [length] = _read_int64s(stream, 1)
        objects[_require_key(key)] = storage = storages.allocate(storage_type, length)
        _fill_storage(storage, stream)
    for view in require_type(parser.parse(stream), list, "the list of storage views"):
        parser.count_operations(20)
        key, root_key, offset, length = require_items(view, 4, "a storage view")
        objects[_require_key(key)] = build_tensor(get_object(root_key), offset, (length,), (1,))
    stream = members["tensors"]
    for _ in range(require_index(parser.parse(stream), "the tensor count")):
        key, storage_key, _ = require_items(parser.parse(stream), 3, "a tensor header")
        rank = _read_int64s(stream, 1)[0] & 0xFFFFFFFF  # an int32 and four bytes of padding
        shape, strides = _read_int64s(stream, rank), _read_int64s(stream, rank)
        [offset] = _read_int64s(stream, 1)
        if rank == 0:  # an empty tensor: this format has no scalars
            shape, strides = (0,), (1,)
        objects[_require_key(key)] = build_tensor(get_object(storage_key), offset, shape, strides)
    return parser.parse(members["pickle"])


def _read_tar_members(content: bytes) -> dict[str, io.BytesIO]:
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            members = {
                member.name: io.BytesIO(content[member.offset_data :][: member.size])
                for member in itertools.islice(archive, _MAX_TAR_MEMBERS)
                if member.name in ("storages", "tensors", "pickle")
            }
    except Exception as error:  # tarfile also raises ValueError, RecursionError and others
        raise FormatError("incomplete or invalid tar archive") from error
    if len(members) != 3:
        raise FormatError(
            "the tar archive lacks the members 'storages', 'tensors' and 'pickle'; "
            "if it contains a checkpoint file, extract that"
        )
    return members


class _StorageTable:
    """Storages as 1-D tensors. Their total size cannot exceed the file's."""

    def __init__(self, file_size: int) -> None:
        self.by_key: dict[str, Tensor] = {}
        self._file_size, self._allocated_bytes = file_size, 0

    def allocate(self, storage_type: Any, length: Any) -> Tensor:
        dtype = get_dtype(storage_type, constructors.STORAGE_DTYPES)
        self._allocated_bytes += require_index(length, "a storage's length") * dtype.itemsize
        if self._allocated_bytes > self._file_size:
            raise FormatError(
                f"its storages need at least {self._allocated_bytes:,} bytes, "
                f"but the file has {self._file_size:,}"
            )
        return torch.empty(length, dtype=dtype, device="cpu")

    def load_persistent(self, identifier: Any) -> Tensor:
        _, storage_type, key, _, length, view = require_items(identifier, 6, "a persistent id")
        if (key := _require_key(key)) not in self.by_key:
            self.by_key[key] = self.allocate(storage_type, length)
        storage = self.by_key[key]
        dtype = get_dtype(storage_type, constructors.STORAGE_DTYPES)
        if (dtype, require_index(length, "a length")) != (storage.dtype, len(storage)):
            raise FormatError(f"storage {key!r} is declared with two dtypes or lengths")
        if view is None:
            return storage[:]  # a view, so that BUILD cannot alter the table's tensor
        _, offset, view_length = require_items(view, 3, "a storage view")
        return build_tensor(storage, offset, (view_length,), (1,))


def _read_int64s(stream: io.BytesIO, count: int) -> tuple[int, ...]:
    if len(data := stream.read(8 * count)) != 8 * count:
        raise FormatError(f"the data ends at byte {stream.tell():,}, inside a header")
    return struct.unpack(f"<{count}q", data)


def _fill_storage(storage: Tensor, stream: io.BytesIO) -> None:
    if len(storage) and stream.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
        raise FormatError(f"the data ends at byte {stream.tell():,}, inside a storage")


def _require_key(key: Any) -> str:
    if not pickle_parser.is_simple_key(key):
        raise FormatError("a storage key is not a short string or a 64-bit integer")
    return str(key)
