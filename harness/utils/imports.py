"""Context managers that reduce import time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Importing torch creates a million objects, which each collection would traverse."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # move them to the oldest generation without a traversal
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def hide_pytest() -> Iterator[None]:
    """Make `import pytest` fail, unless it is loaded already.

    scipy.special imports numpy.testing, which imports pytest and pluggy if they are installed.
    """
    if "pytest" in sys.modules:
        yield
        return
    sys.modules["pytest"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["pytest"]
