import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML
from tabulate import tabulate

from harness_classification.datasets.cifar import cifar10
from support.threads import use_threads

HERE = Path(__file__).parent
DATA_DIRECTORY = Path(
    os.environ.setdefault("HARNESS_DATA", str(HERE.parent.parent / "shared" / "data"))
)
_tables = {}


@pytest.fixture
def data_directory():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("set HARNESS_DATA; see docs/performance.md")
    return DATA_DIRECTORY


@pytest.fixture
def use_one_thread():
    with use_threads(1):
        yield


@pytest.fixture
def load_grid(data_directory):
    """Load a grid from `grids/`, filtered to one model and limited to `image_count` images."""

    def load_filtered_grid(name, model, image_count, **changes):
        grid = YAML(typ="safe").load(HERE / "grids" / f"{name}.yaml")
        grid["models"] = [m for m in grid["models"] if m.get("label", m["use"]) == model]
        for section in grid.keys() & {"defenses", "attacks"}:
            grid[section] = [e for e in grid[section] if model in _pop_model_filter(e, model)]
        grid["datasets"][0]["limit"] = image_count
        if "weights" not in grid["models"][0] and name != "stereo":
            _run_job("harness_runs.fill_cache", grid)
        return grid | changes

    return load_filtered_grid


@pytest.fixture
def load_held_out_grid(load_grid, data_directory, tmp_path):
    """As `load_grid("robust", ...)`, on CIFAR-10's test images from `first_index`."""

    def load_shifted_grid(model, first_index, image_count, **changes):
        split, path = cifar10(root=data_directory / "cifar10").test, tmp_path / "images.npz"
        samples = [split.read(first_index + index) for index in range(image_count)]
        images = np.stack([sample.inputs for sample in samples]).transpose(0, 2, 3, 1)
        np.savez(path, images=images, labels=[sample.truth for sample in samples])
        dataset = {"use": "arrays", "path": str(path), "classes": 10}
        return load_grid("robust", model, image_count, datasets=[dataset], **changes)

    return load_shifted_grid


def _pop_model_filter(entry, default):
    return entry.pop("only", {"model": [default]})["model"]


@pytest.fixture
def load_table1(load_grid):
    return partial(load_grid, "table1")


def _run_job(name, grid):
    """Run `name`, as `RUNNER.FUNCTION` or `RUNNER`, in a subprocess, and return its result."""
    runner, *function = name.split(".")
    command = [sys.executable, HERE / "runners" / f"{runner}.py", *function, json.dumps(grid)]
    output = subprocess.check_output(command, text=True, cwd=HERE / "grids")
    return json.loads(output.splitlines()[-1])


@pytest.fixture
def run_job():
    return _run_job


@pytest.fixture
def time_command(tmp_path):
    """Return the seconds that a program of this environment takes in the test's directory."""

    def measure_seconds(program, *arguments):
        command, start = [Path(sys.executable).parent / program, *arguments], time.perf_counter()
        subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    return measure_seconds


@pytest.fixture
def compare_times(record_row, request):
    """Add a row to the table in docs/performance.md, and assert a speedup of `min_ratio`.

    The assertion follows the test, so that a miss hides none of its other rows.
    """
    misses = []

    def add_row(label, ours, baseline_name, baseline, min_ratio=1):
        ratio, file = baseline / ours, request.path.stem.removeprefix("test_")
        times = {"ours": ours, "against": baseline_name, "theirs": baseline}
        record_row("ratios", what=label, **times, ratio=ratio, benchmark=file)
        misses.extend([f"{label}: {ratio:.3g} < {min_ratio}"] * (not ratio >= min_ratio))

    yield add_row
    assert not misses


@pytest.fixture
def record_row(benchmark, request):
    """Record values in the benchmark's JSON and in the tables printed at the end of the run."""

    def add_row(table=None, **values):
        benchmark.extra_info.setdefault("rows", []).append(values)
        _tables.setdefault(table or request.node.originalname, []).append(values)

    return add_row


def pytest_terminal_summary(terminalreporter):
    for name, rows in _tables.items():
        terminalreporter.write_line(f"\n{name}\n{tabulate(rows, 'keys', 'pipe', floatfmt='.4g')}")
