"""Input over a documented limit is rejected quickly, by a process with a memory limit."""

import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

HEAD = "datasets: [digits]\nmodels: [small-cnn]\n"
THOUSAND = list(range(1, 1001))
ALIASES = "".join(f", &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(9))
SWEEP = f"{{use: pgd, eps: 0.1, steps: {THOUSAND}, restarts: {THOUSAND}}}"


def time_rejection(directory, grid, cause, megabytes):
    """Return the shortest time of three runs, in seconds."""
    (directory / "grid.yaml").write_text(grid)
    command = [Path(sys.executable).with_name("harness"), "run", "grid.yaml"]
    limit_memory = partial(resource.setrlimit, resource.RLIMIT_DATA, (megabytes * 2**20,) * 2)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        process = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, preexec_fn=limit_memory
        )
        times.append(time.perf_counter() - start)
        assert process.returncode == 2 and cause in process.stderr, process.stderr
    return min(times)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * 10**7, "at most 200,000 bytes"),
        ("name: " + "[" * 90_000 + "]" * 90_000, "more than 20 levels"),
        (f"name: [&a0 [0]{ALIASES}]", "aliases expanded"),
    ],
    ids=["size", "nesting", "aliases"],
)
def test_a_grid_file(benchmark, record_row, tmp_path, text, cause):
    seconds = benchmark.pedantic(time_rejection, (tmp_path, HEAD + text, cause, 128))
    record_row("rejections", cause=cause, seconds=seconds)
    assert seconds < 1


def test_limits_that_require_the_plugins(benchmark, record_row, tmp_path):
    """These checks import torch, so they are timed relative to a grid with a misspelled option."""
    (tmp_path / "images/cat").mkdir(parents=True)
    Image.new("1", (30_000, 30_000)).save(tmp_path / "images/cat/huge.png")
    header = "datasets: [{use: image-folder, root: images}]\nmodels: [small-cnn]\n"
    misspelled = header + "attacks: [{use: pgd, stepz: 1}]"
    start_up = benchmark.pedantic(time_rejection, (tmp_path, misspelled, "has no key", 1536))
    for grid, cause in [
        (header + f"attacks: [{SWEEP}, {SWEEP}]", "the most allowed is 1,000,000"),
        (header, "pixels allowed"),
    ]:
        seconds = time_rejection(tmp_path, grid, cause, 1536)
        record_row("rejections", cause=cause, seconds=seconds, start_up_s=start_up)
        assert seconds < start_up + 1
