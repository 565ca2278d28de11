"""Runs that are killed at random times and then resumed. Not a timing, but too slow for CI."""

import multiprocessing
import os
import random
import time
from collections import Counter

import pandas as pd

import harness
from runners.patches import limit_chunk_size

GRID = {
    "datasets": [{"use": "digits", "limit": 200}],
    "models": ["small-cnn"],
    "train": {"epochs": 4, "batch_size": 64},
    "defenses": ["standard", {"use": "adversarial-training", "attack": "fgsm", "eps": 0.1}],
    "attacks": [{"use": name, "eps": [0.03, 0.1]} for name in ("pgd", "deepfool")],
}
KILLS = 50


def run_grid(directory, started):
    os.environ["HARNESS_CACHE"] = str(directory / "cache")
    with limit_chunk_size(80):
        started.set()
        harness.run(GRID, out=directory, quiet=True, device="cpu")


def test_fifty_kills(benchmark, record_row, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    context = multiprocessing.get_context("forkserver")  # so that no kill lands in imports
    context.set_forkserver_preload(
        [
            "harness.execution.runner",
            "harness.execution.dask_executor",
            "sklearn.datasets",
            "torch._dynamo",
            "torchvision",
        ]
    )

    def start_run(directory, kill_after=None):
        process = context.Process(target=run_grid, args=(directory, started := context.Event()))
        process.start()
        started.wait()
        start = time.perf_counter()
        process.join(kill_after)
        process.kill()
        process.join()
        return process.exitcode, time.perf_counter() - start

    def kill_and_resume():
        _, seconds = start_run(tmp_path / "uninterrupted")
        expected = pd.read_csv(tmp_path / "uninterrupted/results.csv")
        rng, phase_counts = random.Random(0), Counter()
        while phase_counts.total() < KILLS:
            directory = tmp_path / str(rng.random())
            if start_run(directory, rng.uniform(0, seconds))[0] == 0:
                continue  # it had finished
            is_training = any(directory.glob("cache/trained/*/checkpoints"))
            is_busy = any(directory.glob("store/running/*"))
            phase_counts["training" if is_training else "cells" if is_busy else "between"] += 1
            assert start_run(directory)[0] == 0
            pd.testing.assert_frame_equal(
                pd.read_csv(directory / "results.csv"), expected, check_exact=True
            )
        return phase_counts

    phase_counts = benchmark.pedantic(kill_and_resume)
    record_row(**phase_counts)
    assert min(phase_counts["training"], phase_counts["cells"]) >= 5
