"""The report's per-sample file and figures, as ratios of CPU time to pandas and matplotlib."""

import io
import time

import numpy as np
import pandas as pd
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch import nn

import harness
from harness.reporting.figures.chart import Axis, Series, create_chart
from harness.reporting.figures.pdf import render_pdf
from harness.reporting.figures.png import render_png
from harness.reporting.results import load_results
from harness.reporting.samples import render_samples_file


def measure_cpu_seconds(benchmark, *functions, rounds=3):
    """Return each function's best time, from interleaved rounds."""
    benchmark.pedantic(functions[0])  # as a warm-up
    durations = np.empty((rounds, len(functions)))
    for round_index, index in np.ndindex(durations.shape):
        start_time = time.process_time()
        functions[index]()
        durations[round_index, index] = time.process_time() - start_time
    return durations.min(0)


@pytest.mark.parametrize("sample_count", [100, 10_000])
def test_samples_file(benchmark, sample_count, tmp_path, record_row):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(sample_count, 2, 2, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(sample_count) % 3)
    grid = {
        "datasets": [{"use": "arrays", "path": str(tmp_path / "data.npz")}],
        "models": [nn.Sequential(nn.Flatten(), nn.Linear(12, 3))],
        "attacks": [{"use": "fgsm", "eps": [0.01, 0.02, 0.04, 0.08, 0.16]}],
    }
    harness.run(grid, out=tmp_path / "out", quiet=True)
    runs = load_results([tmp_path / "out"]).runs
    frame = pd.read_csv(tmp_path / "out/samples.csv")
    actual, baseline = measure_cpu_seconds(
        benchmark, lambda: render_samples_file(runs), frame.to_csv
    )
    record_row("samples.csv", rows=len(frame), seconds=actual, pandas_seconds=baseline)
    assert baseline / actual > 1


@pytest.mark.parametrize(("series_count", "point_count"), [(2, 4), (21, 26)])
@pytest.mark.parametrize(("file_format", "render"), [("pdf", render_pdf), ("png", render_png)])
def test_figure(benchmark, series_count, point_count, file_format, render, record_row):
    curves = -np.sort(-np.random.default_rng(0).random((series_count, point_count)))

    def render_with_harness():
        points = [
            [((x, np.nan, np.nan), (y, y - 0.02, y + 0.02)) for x, y in enumerate(c)]
            for c in curves
        ]
        series = [Series(n, f"defense {n}", n, items) for n, items in enumerate(points)]
        render(create_chart(series, Axis("budget"), Axis("accuracy")))

    @rc_context({"pdf.fonttype": 42})
    def render_with_matplotlib():
        axes = (figure := Figure((3.5, 2.3 + series_count / 8))).subplots()
        for index, curve in enumerate(curves):
            axes.errorbar(range(point_count), curve, 0.02, marker="o", label=f"defense {index}")
        axes.set(xlabel="budget", ylabel="accuracy")
        axes.legend()
        figure.savefig(io.BytesIO(), format=file_format, dpi=600)

    actual, baseline = measure_cpu_seconds(benchmark, render_with_harness, render_with_matplotlib)
    labels = {"format": file_format, "points": curves.size}
    record_row("figures", **labels, seconds=actual, matplotlib_seconds=baseline)
    assert baseline / actual > 1
