"""Detects a weights file's format from its content, and reads it without executing any of it."""

import json
import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from harness.checkpoints import legacy_formats
from harness.checkpoints.pickle_constructors import IGNORED_GLOBALS
from harness.checkpoints.pickle_parser import FormatError, Placeholder, UnsupportedGlobalError
from harness.errors import BadInput

_HEADER_SIZE = 512
_UNSUPPORTED_FORMATS = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": (
        "is an HTML or XML page, not a checkpoint; download the file again"
    ),
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "is a compressed archive; decompress it first",
}


def read_checkpoint_file(path: Path) -> tuple[Any, dict[str, str]]:
    """Return the object in a `torch.save` or safetensors file, and the metadata of the latter.

    No code in the file is executed. Raises `BadInput` for a damaged or unsupported file.
    """
    if not path.is_file():
        raise BadInput(f"no such weights file: {path}")
    try:
        return _read_by_signature(path)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except FormatError as error:
        raise BadInput(f"{path} is truncated, damaged or not a checkpoint: {error}") from error
    except UnsupportedGlobalError as error:
        raise BadInput(
            f"{path} holds pickled Python objects ({error.args[0]!r}), which could run code when "
            "loaded; save model.state_dict() instead"
        ) from error


def _read_by_signature(path: Path) -> tuple[Any, dict[str, str]]:
    with path.open("rb") as file:
        header = file.read(_HEADER_SIZE)
    if header.startswith(b"PK\x03\x04"):
        return _read_zip_format(path), {}
    if header.startswith(legacy_formats.STREAM_SIGNATURES):
        return legacy_formats.read_stream_format(path.read_bytes()), {}
    if header[4:9] == b"\0\0\0\0{":  # a 64-bit header length, then JSON
        return _read_safetensors(path.read_bytes())
    if header[257:262] == b"ustar":
        return legacy_formats.read_tar_format(path.read_bytes()), {}
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, header):
            raise BadInput(f"{path} {description}")
    raise FormatError(f"expected a safetensors or torch.save file, got the header {header[:16]!r}")


def _read_safetensors(content: bytes) -> tuple[Any, dict[str, str]]:
    try:
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    except Exception as error:
        raise FormatError(f"invalid safetensors data ({error!s:.200})") from error
    return tensors, header.get("__metadata__") or {}


def _read_zip_format(path: Path) -> Any:
    placeholders: list[Any] = [(Placeholder, name) for name in IGNORED_GLOBALS]
    try:
        # Given a path, torch.load would choose the format by its suffix.
        with path.open("rb") as file, torch.serialization.safe_globals(placeholders):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except Exception as error:
        match = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and match:
            raise UnsupportedGlobalError(match[1]) from error
        if "TorchScript" in str(error):
            raise UnsupportedGlobalError("TorchScript") from error
        raise FormatError("torch cannot read the zip archive with weights_only=True") from error
