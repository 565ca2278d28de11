"""The allowlist of globals in a pre-1.6 checkpoint, and bounds-checked tensor constructors."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from harness.checkpoints import pickle_parser
from harness.checkpoints.pickle_parser import FormatError, Global, require_items, require_type

MAX_DIMENSIONS = 64
MAX_EXPANDED_ELEMENTS = 2**20  # of a tensor that has more elements than its storage
# Objects that training scripts save beside the weights. Their values are never constructed.
IGNORED_GLOBALS = ["argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray"]
_NUMPY_NAMES = "multiarray.scalar", "multiarray._reconstruct", "numeric._frombuffer"
IGNORED_GLOBALS += map(".".join, product(["numpy.core", "numpy._core"], _NUMPY_NAMES))
_PATH_NAMES = "PosixPath", "WindowsPath"
IGNORED_GLOBALS += map(".".join, product(["pathlib", "pathlib._local"], _PATH_NAMES))
# torch's reader of the zip format accepts most of these by default.
_IGNORED_BASIC_GLOBALS = ["_codecs.encode", "collections.Counter", "torch.device", "torch.Tensor"]
_BUILTIN_NAMES = "set", "frozenset", "bytes", "bytearray", "complex", "list", "dict", "int"
_IGNORED_BASIC_GLOBALS += map(".".join, product(["builtins", "__builtin__"], _BUILTIN_NAMES))
STORAGE_DTYPES = {
    f"{module}.{name}Storage": getattr(torch, dtype)
    for module in ("torch", "torch.cuda")
    for name, dtype in [
        *[("Double", "float64"), ("Float", "float32"), ("Half", "float16"), ("Bool", "bool")],
        *[("Long", "int64"), ("Int", "int32"), ("Short", "int16"), ("Char", "int8")],
        *[("Byte", "uint8"), ("BFloat16", "bfloat16")],
        *[("ComplexFloat", "complex64"), ("ComplexDouble", "complex128")],
    ]
} | {"torch.storage.UntypedStorage": torch.uint8}
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}


def validate_element_count(shape: Sequence[int], storage_length: int) -> None:
    """Reject a shape far larger than its data: model functions size their layers from shapes."""
    element_count = math.prod(max(1, size) for size in shape)
    if element_count > max(storage_length, MAX_EXPANDED_ELEMENTS):
        raise FormatError(
            f"shape {tuple(shape)} expands a storage of {storage_length} elements "
            f"beyond the limit of {MAX_EXPANDED_ELEMENTS:,}"
        )


def require_index(value: Any, description: str) -> int:
    if type(value) is not int or not 0 <= value < 2**48:
        raise FormatError(f"{description} is not an integer in [0, 2**48)")
    return value


def get_dtype(reference: Any, dtypes: dict[str, torch.dtype]) -> torch.dtype:
    if (name := require_type(reference, Global, "a storage type").name) not in dtypes:
        raise FormatError(f"{name} is not a storage type")
    return dtypes[name]


def _require_storage(storage: Any) -> Tensor:
    if not isinstance(storage, Tensor) or storage.stride() != (1,):
        raise FormatError("a tensor's data is not a storage")
    return storage


def build_tensor(storage: Any, offset: Any, shape: Any, strides: Any) -> Tensor:
    storage, offset = _require_storage(storage), require_index(offset, "a tensor's offset")
    if len(require_type(shape, tuple, "a tensor's shape")) > MAX_DIMENSIONS:
        raise FormatError(f"a tensor has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    for value in (*shape, *require_items(strides, len(shape), "a tensor's strides")):
        require_index(value, "a tensor's size or stride")
    validate_element_count(shape, len(storage))
    if 0 in shape:
        return storage.new_empty(shape)
    last_index = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if last_index >= len(storage):
        raise FormatError(
            f"a tensor with shape {shape}, strides {tuple(strides)} and offset {offset} "
            f"exceeds its storage of {len(storage)} elements"
        )
    return storage.as_strided(shape, strides, storage.storage_offset() + offset)


def _build_tensor_v2(
    storage: Any, offset: Any, shape: Any, strides: Any, _: Any, __: Any, flags: Any = None
) -> Tensor:
    if flags is not None and require_type(flags, dict, "a tensor's metadata"):
        raise FormatError("lazily conjugated or negated tensors are unsupported")
    return build_tensor(storage, offset, shape, strides)


def _build_tensor_v3(
    storage: Any, offset: Any, shape: Any, strides: Any, _: Any, __: Any, dtype: Any, *flags: Any
) -> Tensor:
    storage, dtype = _require_storage(storage), get_dtype(dtype, _DTYPES)
    is_aligned = not (len(storage) % dtype.itemsize or storage.storage_offset())
    if storage.dtype != torch.uint8 or not is_aligned or str(dtype).startswith("torch.q"):
        raise FormatError(f"a storage of {storage.nbytes} bytes cannot be viewed as {dtype}")
    return _build_tensor_v2(storage.view(dtype), offset, shape, strides, None, None, *flags)


def _build_parameter(data: Any = None, *_: Any) -> Tensor:
    if data is None:  # before PyTorch 0.4, `set_state` provides the data
        return torch.empty(0, device="cpu")
    return require_type(data, Tensor, "a parameter's data")


def _build_tensor_with_attributes(function: Any, _: Any, arguments: Any, __: Any) -> Tensor:
    if require_type(function, Global, "a constructor").name != "torch._utils._rebuild_tensor_v2":
        raise FormatError(f"{function.name} is unsupported for a tensor with attributes")
    return _build_tensor_v2(*require_items(arguments, 6, "a tensor's argument list"))


def set_state(target: Any, state: Any) -> None:
    """Attributes, such as a state dict's `_metadata`, are discarded."""
    if isinstance(target, Tensor):
        data = require_items(state, 5, "a variable's state")[0]
        target.data = require_type(data, Tensor, "a variable's data")


def _reject_call(*_: Any) -> None:
    raise FormatError("a storage type, tensor type or dtype is called as a constructor")


CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*STORAGE_DTYPES, *_DTYPES], _reject_call),
    **{name.replace("Storage", "Tensor"): _reject_call for name in STORAGE_DTYPES},
    **dict.fromkeys([*IGNORED_GLOBALS, *_IGNORED_BASIC_GLOBALS], pickle_parser.Placeholder),
    "collections.OrderedDict": pickle_parser.build_dict,
    "collections.defaultdict": lambda *_: {},
    "torch.Size": lambda sizes: require_type(sizes, tuple, "a torch.Size"),
    "torch._utils._rebuild_tensor": build_tensor,
    "torch._utils._rebuild_tensor_v2": _build_tensor_v2,
    "torch._utils._rebuild_tensor_v3": _build_tensor_v3,
    "torch._tensor._rebuild_from_type_v2": _build_tensor_with_attributes,
    "torch._utils._rebuild_parameter": _build_parameter,
    "torch._utils._rebuild_parameter_with_state": _build_parameter,
    "torch.nn.parameter.Parameter": _build_parameter,
    "torch.autograd.variable.Variable": _build_parameter,
}
