"""Overrides torch's global numeric settings, which user code may have changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_backends: Any = torch.backends
# Parents come first, since a setting of "none" inherits from its parent.
_FP32_SETTINGS = (
    *(_backends, _backends.cudnn, _backends.mkldnn),
    *(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    *(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
)
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps")


@contextmanager
def use_float32() -> Iterator[None]:
    """IEEE float32 in the block: no TF32, no bfloat16 products and no enclosing autocast."""
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if any(setting.fp32_precision != "ieee" for setting in _FP32_SETTINGS):
            stack.enter_context(_restore_fp32_settings())
            _set_ieee_precision()
        yield


@contextmanager
def use_tf32() -> Iterator[None]:
    """Allow TF32 in the block, for the convolutions and matrix products of CUDA devices only."""
    with _restore_fp32_settings():
        _backends.cudnn.allow_tf32 = _backends.cuda.matmul.allow_tf32 = True
        for setting in (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn):
            setting.fp32_precision = "tf32"
        yield


@contextmanager
def use_default_numerics() -> Iterator[None]:
    """`use_float32` with autograd on and float32 as the default dtype.

    Settings that the block changes, as a model file may at import, are restored after it.
    """
    with ExitStack() as stack:
        stack.enter_context(_restore_fp32_settings())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for device_type in _AUTOCAST_DEVICES:
            is_enabled = torch.is_autocast_enabled(device_type)
            stack.callback(torch.set_autocast_enabled, device_type, is_enabled)
        with use_float32(), torch.inference_mode(False), torch.enable_grad():
            yield


def _set_ieee_precision() -> None:
    # torch raises an error where its older flags disagree with `fp32_precision`, and both its
    # compiler and `cudnn.flags` still read them.
    torch.set_float32_matmul_precision("highest")
    _backends.cudnn.allow_tf32 = False
    for setting in _FP32_SETTINGS:
        setting.fp32_precision = "ieee"


@contextmanager
def _restore_fp32_settings() -> Iterator[None]:
    precisions = [setting.fp32_precision for setting in _FP32_SETTINGS]
    matmul_precision, allows_cudnn_tf32 = "highest", True
    with suppress(RuntimeError):  # unreadable once the caller has used `fp32_precision`
        matmul_precision = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        allows_cudnn_tf32 = _backends.cudnn.allow_tf32
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        _backends.cudnn.allow_tf32 = allows_cudnn_tf32
        for setting in _FP32_SETTINGS:
            setting.fp32_precision = "none"
        for setting, precision in zip(_FP32_SETTINGS, precisions, strict=True):
            if setting.fp32_precision != precision:  # otherwise it keeps inheriting
                setting.fp32_precision = precision
