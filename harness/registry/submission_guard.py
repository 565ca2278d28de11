"""Limits what a submission's entries may name, and what its functions are given."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.data.dataset import Dataset, Sample, Split
from harness.errors import BadInput, is_installed


def check_submitted_file(path: Path | None, use: str, directory: Path) -> None:
    """Raise `BadInput` unless `path`, which `use` names, is a source file of the submission."""
    if not (path and path.resolve().is_relative_to(directory.resolve())) or is_installed(path):
        raise BadInput(
            f"a submission may use registered names and functions defined in its own directory, "
            f"but '{use}' is neither; call it from a function in a file beside the submission"
        )


def check_submitted_function(function: Callable[..., Any], use: str, directory: Path) -> None:
    """A file's attributes include all that it imports, as in `nets.py:os.makedirs`."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    is_definition = inspect.isroutine(function) or inspect.isclass(function)
    try:
        path = Path(inspect.getfile(function if is_definition else type(function)))
    except (TypeError, OSError):  # a built-in function has no file
        path = None
    check_submitted_file(path, use, directory)


def check_submitted_path(path: Path, directory: Path) -> None:
    """Raise `BadInput` unless `path`, and each symbolic link under it, stays in `directory`."""
    root, pending, visited = directory.resolve(), [path], set[Path]()
    while pending:
        if not (target := (candidate := pending.pop()).resolve()).is_relative_to(root):
            raise BadInput(
                f"a submission's paths must be inside its own directory, but {candidate} is not; "
                "copy it beside the submission"
            )
        if target not in visited and target.is_dir():
            visited.add(target)
            pending += filter(Path.is_symlink, target.rglob("*"))


def hide_test_split(dataset: Dataset) -> Dataset:
    """Replace the test split by one all-zero sample of the real shape and dtype, with no label."""
    inputs = dataset.test.read(0).inputs
    zeros_like = torch.zeros_like if isinstance(inputs, torch.Tensor) else np.zeros_like
    blank: Any = zeros_like(inputs)
    return replace(dataset, test=Split(["hidden"], lambda _: Sample(blank, None)))
