"""RAFT beside torchvision's, and listing stereo datasets beside a plain directory scan."""

import time

import pytest
import torch
from torchvision.models.optical_flow import raft_small

from harness_stereo.data.scene_flow import scene_flow
from harness_stereo.data.stereo_folder import stereo_folder
from harness_stereo.nets.raft import Raft


def measure_seconds(*functions, repetitions=2):
    """Return each function's least CPU time, from interleaved calls."""
    seconds = [[] for _ in functions]
    for _ in range(repetitions):
        for function, samples in zip(functions, seconds, strict=True):
            start = time.process_time()
            function()
            samples.append(time.process_time() - start)
    return list(map(min, seconds))


@pytest.mark.parametrize(("size", "min_ratio"), [((128, 256), 0.8), ((376, 1248), 1.1)])
def test_raft_gradient(benchmark, compare_times, size, min_ratio):
    views = torch.rand(2, 3, *size, requires_grad=True)
    ours, reference = (n.eval().requires_grad_(False) for n in (Raft("small", 12), raft_small()))
    functions = (
        lambda: ours(*views.chunk(2)).sum().backward(),
        lambda: reference(*views.chunk(2))[-1][:, 0].sum().backward(),
    )
    seconds = benchmark.pedantic(measure_seconds, functions)
    label = "A gradient of `raft`, {} x {}".format(*size)
    compare_times(label, seconds[0], "torchvision", seconds[1], min_ratio)


@pytest.mark.parametrize("drive_count", [2, 200])
@pytest.mark.parametrize("load", [stereo_folder, scene_flow])
def test_listing(benchmark, compare_times, tmp_path, load, drive_count):
    patterns = ["{}/left/{}.png", "{}/right/{}.png", "{}/disparity/{}.pfm"]
    if load is scene_flow:
        patterns = [f"frames_finalpass/{p}" for p in patterns[:2]] + ["disparity/{}/left/{}.pfm"]
    for drive in range(drive_count):
        for pattern in patterns:
            (tmp_path / pattern.format(drive, 0)).parent.mkdir(parents=True)
            for frame in range(50):
                (tmp_path / pattern.format(drive, frame)).touch()
    (tmp_path / "calib.txt").write_text("focal_length: 700\nbaseline: 0.5")
    (tmp_path / "tags.csv").write_text("id,tag\n" + "".join(f"{n},a\n" for n in range(drive_count)))
    functions = (
        lambda: load(root=tmp_path),
        lambda: [path.is_file() for path in sorted(tmp_path.rglob("*"))],
    )
    ours, baseline = benchmark.pedantic(measure_seconds, functions)
    label = f"Listing {50 * drive_count:,} pairs with {load.__name__}"
    compare_times(label, ours, "sorted rglob", baseline, 0.3)
