"""The generated corruptions against imagecorruptions-imaug, by result and by time.

The peer needs an older NumPy, so HARNESS_CORRUPTIONS_PYTHON names an interpreter that has it.
"""

import os
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen, check_output
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from harness import Batch, run
from harness.evaluation.search import split_corruption_rows
from harness.utils.device import retain_freed_memory, synchronize_device
from harness.utils.rng import use_streams
from harness_corruptions.benchmark import TEST_NAMES, Name
from harness_corruptions.generated import common_corruptions
from support.threads import use_threads

PEER_SCRIPT = Path(__file__).parent / "runners" / "corruption_peer.py"
DETERMINISTIC = {"defocus_blur", "zoom_blur", "gaussian_blur", "brightness", "contrast"}
DETERMINISTIC |= {"saturate", "pixelate", "jpeg_compression"}
MAX_Z_SCORE = 4  # over 165 comparisons per size
MAX_LEVEL_BIAS = 0.5  # a smaller difference between two statistics is rounding
MIN_IMAGE_COUNT = 30  # for a comparison of statistics
# The device and the thread count. The peer can use only one thread.
MODES = {"one thread": ("cpu", 1), "two threads": ("cpu", 2)}
MODES |= {"CUDA": ("cuda", 1)} if torch.cuda.is_available() else {}


def get_peer_python():
    if not (python := os.environ.get("HARNESS_CORRUPTIONS_PYTHON")):
        pytest.skip("set HARNESS_CORRUPTIONS_PYTHON; see docs/corruptions.md")
    return python


@contextmanager
def open_peer(images, directory):
    """Yield a function of a name and a severity, which returns the images and the CPU time."""
    python = get_peer_python()
    input_path, output_path = directory / "images.npy", directory / "peer.npy"
    np.save(input_path, images)
    settings = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    # The peer gets the allocator settings that `retain_freed_memory` gives a run.
    settings |= {"MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
    command, pipes = [python, PEER_SCRIPT, input_path, output_path], {"stdin": PIPE, "stdout": PIPE}
    with Popen(command, text=True, env=os.environ | settings, **pipes) as process:

        def run_peer(name, severity):
            print(name, severity, file=process.stdin, flush=True)
            seconds = float(process.stdout.readline())
            return np.load(output_path), seconds

        yield run_peer


def run_ours(images, device, thread_count, name, severity, **options):
    """Return the corrupted images in the peer's layout, and the seconds of generating them."""
    outputs, seconds = [], 0
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).to(device)
    with use_threads(thread_count):
        chunks = split_corruption_rows(pixels)
    for rows in chunks:
        indices, start = list(range(len(images)))[rows], rows.start
        batch = Batch(indices, list(map(str, indices)), pixels[rows].contiguous() / 255, None)
        options |= {"name": name, "parameters": "imagecorruptions"}
        corrupt = partial(common_corruptions, batch, **options)
        with use_threads(thread_count):
            if severity == 1 and not start:
                corrupt(1).cpu()  # warms up
            start_time = time.perf_counter()
            with use_streams(batch.ids.copy):
                result = corrupt(severity)
            synchronize_device(result.device)
            seconds += time.perf_counter() - start_time
        outputs.append((result * 255).round().byte().permute(0, 2, 3, 1).cpu())
    return torch.cat(outputs).numpy(), seconds


def read_photographs(data_directory, width, height, count):
    paths = sorted((data_directory / "imagenet").rglob("*.JPEG"))[:count]
    photographs = (Image.open(path).convert("RGB") for path in paths)
    return np.stack([ImageOps.fit(photograph, (width, height)) for photograph in photographs])


def find_frost_directory():
    script = "import imagecorruptions; print(imagecorruptions.__path__[0])"
    return Path(check_output([get_peer_python(), "-c", script], text=True).strip(), "frost")


def compute_statistics(corrupted, clean):
    """Return each image's mean, RMS change and mean absolute gradient: (3, severities, N)."""
    statistics = []
    for images in corrupted:
        images, axes = images.astype(np.float32), (1, 2, 3)
        gradient = sum(np.abs(np.diff(images, axis=axis)).mean(axes) for axis in (1, 2)) / 2
        statistics.append(
            [images.mean(axes), np.square(images - clean).mean(axes) ** 0.5, gradient]
        )
    return np.swapaxes(statistics, 0, 1)


def compare_outputs(name, ours, peer, clean):
    """Return the measures of agreement, and whether they are within the limits."""
    if name in DETERMINISTIC:
        errors = np.abs(ours.astype(np.int16) - peer)
        return {"max levels": int(errors.max())}, errors.max() <= 1
    if len(clean) < MIN_IMAGE_COUNT:
        return {}, True
    actual, expected = compute_statistics(ours, clean), compute_statistics(peer, clean)
    differences = actual - expected
    bias = np.abs(differences.mean(-1))
    z_scores = (bias - MAX_LEVEL_BIAS) / (differences.std(-1, ddof=1) / len(clean) ** 0.5)
    relative = float((bias / expected.mean(-1)).max())
    is_close = z_scores.max() < MAX_Z_SCORE
    return {"relative": relative, "z": max(0.0, float(z_scores.max()))}, is_close


@pytest.mark.parametrize(
    ("width", "height", "count"), [(32, 32, 100), (224, 224, 32), (1242, 375, 6)]
)
def test_against_imagecorruptions(
    benchmark, data_directory, tmp_path, record_row, compare_times, width, height, count
):
    images = read_photographs(data_directory, width, height, count)
    size, total_seconds, disagreeing = f"{width} x {height}", np.zeros(1 + len(MODES)), []

    def compare_corruptions(runners):
        for name in get_args(Name):
            # They alternate, so that a change in the machine's load affects all of them.
            results = [[run(name, severity) for run in runners] for severity in range(1, 6)]
            peer, *outputs = np.swapaxes([[output for output, _ in row] for row in results], 0, 1)
            seconds = np.sum([[seconds for _, seconds in row] for row in results], 0)
            checks = [compare_outputs(name, ours, peer, images) for ours in outputs]
            times = dict(zip(["peer", *MODES], seconds * 1000 / (5 * count), strict=True))
            record_row(f"{size}, ms per image", name=name, **times, **checks[-1][0])
            total_seconds[:] += seconds * (name in TEST_NAMES)
            disagreeing.extend([] if all(is_close for _, is_close in checks) else [name])

    retain_freed_memory()
    runners = [partial(run_ours, images, *mode) for mode in MODES.values()]
    with open_peer(images, tmp_path) as run_peer:
        benchmark.pedantic(compare_corruptions, ([run_peer, *runners],))
    peer_seconds, *our_seconds = total_seconds.tolist()
    for mode, seconds in zip(MODES, our_seconds, strict=True):
        label, min_ratio = f"15 corruptions, {size}, {mode}", 5 if mode == "one thread" else 10
        compare_times(label, seconds, "imagecorruptions", peer_seconds, min_ratio)
    assert set(disagreeing) <= {"frost"}  # which is procedural here


def test_frost_from_photographs(data_directory, tmp_path, record_row):
    images = read_photographs(data_directory, 224, 224, 100)
    run_frost = partial(run_ours, images, "cpu", 1, frost_images=find_frost_directory())
    with open_peer(images, tmp_path) as run_peer:
        ours, peer = (
            np.stack([f("frost", s)[0] for s in range(1, 6)]) for f in (run_frost, run_peer)
        )
    measures, is_close = compare_outputs("frost", ours, peer, images)
    record_row(**measures)
    assert is_close


@pytest.mark.parametrize("dataset", ["cifar10", "imagenet"])
def test_procedural_frost(benchmark, data_directory, tmp_path, record_row, dataset):
    """It must not leave a model much more accurate than the peer's photographs do."""
    models = {
        "cifar10": {
            "use": "cifar-resnet",
            "weights": data_directory / "weights/resnet20-12fca82f.th",
        },
        "imagenet": {"use": "timm", "name": "resnet18.a1_in1k"},
    }
    frost = {"use": "common-corruptions", "name": "frost"}
    grid = {
        "datasets": [{"use": dataset, "root": data_directory / dataset, "limit": 1000}],
        "models": [models[dataset]],
        "attacks": [
            frost,
            frost | {"label": "photographs", "frost_images": find_frost_directory()},
        ],
    }
    rows = benchmark.pedantic(run, (grid,), {"out": tmp_path, "quiet": True})
    values = rows.query("metric == 'accuracy' and eps == -1").set_index("attack")["value"]
    record_row(dataset=dataset, procedural=values["frost"], photographs=values["photographs"])
    assert values["frost"] < values["photographs"] + 0.05
