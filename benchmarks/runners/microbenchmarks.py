"""Times a dataset reader or some metrics in isolation, against typical code for the same job.

Usage: python microbenchmarks.py FUNCTION GRID_AS_JSON
"""

import io
import json
import sys
import timeit
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import scipy.stats
import torch
from core_access import iterate_batches, open_variant, read_test_batches, resolve_dataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from harness import IMAGE_SUFFIXES, Outcome
from harness.stats import intervals
from harness.utils.device import configure_runtime

TO_TENSOR = transforms.ToTensor()


def time_best_of_three(function):
    return min(timeit.repeat(function, number=1, repeat=3))


def time_reader(grid):
    """Time opening a dataset and one pass over it, against a DataLoader with or without workers."""
    [entry], batch_size = grid["datasets"], grid.pop("batch_size")
    open_dataset = resolve_dataset(grid)

    def run_ours():
        batches = iterate_batches(open_dataset().test, batch_size)
        return sum(len(batch.ids) for batch in batches)

    def run_baseline(workers):
        loader = DataLoader(create_baseline_dataset(entry, files), batch_size, num_workers=workers)
        assert sum(len(batch[0]) for batch in loader) == count

    files, count = open_dataset().test.files, run_ours()
    baseline = min(
        time_best_of_three(lambda n=n: run_baseline(n)) for n in (0, torch.get_num_threads())
    )
    with configure_runtime():  # as in a run; it changes the allocator, so the baseline comes first
        return {"ours": time_best_of_three(run_ours), "baseline": baseline, "samples": count}


class MappedDataset(torch.utils.data.Dataset):
    def __init__(self, read, *columns):
        self.read, self.columns = read, columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        return self.read(*(column[index] for column in self.columns))


def create_baseline_dataset(entry, files):
    if entry["use"] in ("imagenet", "image-folder"):
        bicubic = transforms.Resize(235, transforms.InterpolationMode.BICUBIC)
        cropping = [bicubic, transforms.CenterCrop(224)] * (entry["use"] == "imagenet")
        return ImageFolder(entry["root"], transforms.Compose([*cropping, TO_TENSOR]))
    if entry["use"] == "arrays":
        arrays = np.load(entry["path"])
        return MappedDataset(_convert_row, arrays["images"], arrays["labels"])
    if files[0].suffix == ".parquet":
        return MappedDataset(
            _decode_row, *pq.read_table(files[0], columns=["img", "label"]).to_pydict().values()
        )
    images = [file for file in files if file.suffix in {*IMAGE_SUFFIXES, ".pfm"}]
    stride = 2 if entry["use"] == "kitti-object" else 3
    return MappedDataset(_read_stereo_frame, *(images[n::stride] for n in range(stride)))


def _convert_row(pixels, label):
    return TO_TENSOR(pixels), label


def _decode_row(cell, label):
    return TO_TENSOR(Image.open(io.BytesIO(cell["bytes"]))), label


def _read_stereo_frame(left, right, *disparity_paths):
    views = [TO_TENSOR(Image.open(path).convert("RGB")) for path in (left, right)]
    return [*views, *(np.array(Image.open(path), np.float32) for path in disparity_paths)]


def time_disparity_metrics(grid):
    """Time all disparity metrics frame by frame, against NumPy on the valid pixels."""
    with open_variant(grid) as variant:
        frames = [
            Outcome(
                b.truth["disparity"] + 3 * torch.randn(b.inputs.shape[-2:]), b.truth, None, None
            )
            for b in read_test_batches(variant, 1)
        ]

        def run_ours():
            copies = map(replace, frames)  # copies miss the metrics' per-outcome cache
            return [[m.metric.measure(frame) for m in variant.metric_specs] for frame in copies]

        def run_baseline():
            return [_compute_numpy_metrics(frame) for frame in frames]

        first = [float(statistic.flatten()[0]) for statistic in run_ours()[0]]
        np.testing.assert_allclose(first, run_baseline()[0], rtol=1e-3, atol=1e-4)
        return {"ours": time_best_of_three(run_ours), "baseline": time_best_of_three(run_baseline)}


def _compute_numpy_metrics(frame):
    predicted, expected = frame.output[0].numpy(), frame.truth["disparity"][0].numpy()
    predicted, expected = predicted[expected > 0], expected[expected > 0]
    error, focal_baseline = np.abs(predicted - expected), float(frame.truth["camera"][0, 0])
    depth = np.minimum(focal_baseline / expected, 200)
    depth_error = np.abs(focal_baseline / np.maximum(predicted, focal_baseline / 200) - depth)
    ranges = (0, 80), (0, 10), (10, 20), (20, 40), (40, 80)
    return [
        error.mean(),
        (predicted - expected).mean(),
        *((error > limit).mean() for limit in (1, 2, 3)),
        ((error > 3) & (error > 0.05 * expected)).mean(),
        *(depth_error[(depth > near) & (depth <= far)].mean() for near, far in ranges),
    ]


def time_bootstrap(grid):
    values, count = np.random.default_rng(0).exponential(size=grid["samples"]), intervals.REPLICATES
    return {
        "ours": time_best_of_three(lambda: intervals.compute_interval(values, intervals.mean, 0)),
        "baseline": time_best_of_three(
            lambda: scipy.stats.bootstrap([values], np.mean, n_resamples=count, method="percentile")
        ),
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](json.loads(sys.argv[2]))))
