"""The toy model and dataset of the conformance tests, and a sandbox in which to run their grids."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch
from torch import nn

from harness.config.grid import read_grid
from harness.data.batching import Batch
from harness.data.dataset import Dataset, Sample, Split
from harness.errors import BadInput, Violation
from harness.evaluation.model_builder import build_model
from harness.execution.run_context import create_run_context
from harness.execution.runner import run
from harness.reporting.results import load_results
from harness.tasks.task import Task
from harness.training.artifact_cache import BuildContext
from harness.utils.progress import Progress


def create_toy_model() -> nn.Module:
    """A smooth classifier, so that rounding barely affects attacks. Classes are color channels."""
    mixing = nn.Conv2d(3, 3, 3, padding=1)
    mixing.weight.data[:, :, 1, 1] += 4 * torch.eye(3) - 4 / 3
    return nn.Sequential(mixing, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def create_relu_model() -> nn.Module:
    mixing, _, *pooling = create_toy_model().children()
    return nn.Sequential(mixing, nn.ReLU(), *pooling)


def create_toy_dataset() -> Dataset:
    labels = torch.arange(24) % 3
    noise = torch.rand(24, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images = 0.2 + 0.4 * noise + 0.2 * torch.eye(3)[labels][:, :, None, None]

    def create_split(start: int) -> Split:
        ids = [str(index) for index in range(start, start + 12)]
        return Split(ids, lambda index: Sample(images[start + index], int(labels[start + index])))

    classes = ["red", "green", "blue"]
    return Dataset("classification", create_split(0), lambda: create_split(12), classes=classes)


def to_mapping(entry: Any) -> dict[str, Any]:
    return dict(entry) if isinstance(entry, Mapping) else {"use": entry}


def create_grid(dataset: Any, model: Any, **sections: Any) -> dict[str, Any]:
    dataset = to_mapping(create_toy_dataset if dataset is None else dataset)
    model = create_toy_model if model is None else model
    return {"datasets": [{"pictures": False, "limit": 12} | dataset], "models": [model]} | sections


@contextmanager
def open_sandbox() -> Iterator[str]:
    """Yield a temporary directory that is also the cache, so that each run trains from scratch."""
    with tempfile.TemporaryDirectory() as out, mock.patch.dict(os.environ, HARNESS_CACHE=out):
        try:
            yield out
        except (BadInput, Violation) as error:
            raise AssertionError(str(error)) from error


def run_grid(grid: dict[str, Any], plugins: Any, batch_size: int | None = None) -> pd.DataFrame:
    options: dict[str, Any] = {"device": "cpu", "quiet": True, "debug": True}
    with open_sandbox() as out:
        rows = run(grid, out=out, batch_size=batch_size, plugins=plugins, **options)
        [stored] = load_results([Path(out)]).runs
    if skipped := [line for v in stored.variants for line in v.summary.get("skipped", [])]:
        raise AssertionError(skipped[0])
    if (rows["status"] != "ok").any():
        raise AssertionError(next(filter(None, rows["error"])))
    return rows


@contextmanager
def open_model(grid: dict[str, Any], plugins: Any) -> Iterator[tuple[Task, nn.Module, Batch]]:
    """Yield the task, the built model and a batch of 3 samples of the grid's first variant."""
    with open_sandbox() as out, create_run_context(read_grid(grid), out, "cpu", plugins) as context:
        variant, device = context.plan.variants[0], torch.device("cpu")
        model = build_model(variant, BuildContext(device, Progress(quiet=True)))
        data = variant.dataset_spec
        yield data.task, model, next(data.test.read_batches(3, device))
