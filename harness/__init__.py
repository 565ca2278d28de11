"""A benchmark harness for adversarial robustness.

`__init__.pyi` lists the public names, for type checkers and for this module. Each is imported on
first use, so that importing `harness` to register a plugin does not import torch.
"""

import re
from importlib import import_module
from pathlib import Path

_STUB = Path(__file__).with_suffix(".pyi").read_text("utf-8")
_MODULE_NAMES = {name: module for module, name in re.findall(r"from (\S+) import (\w+) as", _STUB)}
__all__ = sorted(_MODULE_NAMES)


def __getattr__(name: str) -> object:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_MODULE_NAMES[name]), name)


def __dir__() -> list[str]:
    return __all__
