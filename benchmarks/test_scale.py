"""How time and memory scale, and the speedup from workers."""

import pytest

DIGITS = {"datasets": [{"use": "digits", "limit": 100, "pictures": False}]}


def create_grid(cell_count):
    """Use a linear model, so that the harness's overhead dominates the time."""
    eps_values = [n / 500 for n in range(1, 34)]
    return DIGITS | {
        "models": [
            {"use": "nets.py:blurred_templates", "blur": [n / 20 for n in range(cell_count // 500)]}
        ],
        "defenses": [{"use": "bit-depth", "bits": [2, 3, 4, 5, 6]}],
        "attacks": [{"use": name, "eps": eps_values} for name in ("fgsm", "uniform-noise")]
        + [{"use": "bim", "steps": 2, "eps": eps_values}],
    }


def check_growth(record_row, quantity, small, large):
    time, memory = (large[name] / small[name] for name in ("seconds", "peak_mb"))
    record_row(
        "growth",
        of=quantity,
        small_s=small["seconds"],
        large_s=large["seconds"],
        time=time,
        memory=memory,
    )
    assert time <= 11 and memory <= 1.5


def test_ten_times_the_samples(benchmark, load_table1, run_job, record_row):
    attacks = [{"use": name, "eps": [2 / 255, 8 / 255]} for name in ("pgd", "deepfool")]
    small = run_job("harness_runs.time_grid", load_table1("robust-cnn", 1000, attacks=attacks))
    large = benchmark.pedantic(
        run_job, ("harness_runs.time_grid", load_table1("robust-cnn", 10_000, attacks=attacks))
    )
    check_growth(record_row, "samples", small, large)


def test_ten_times_the_cells(benchmark, run_job, record_row):
    small = run_job("harness_runs.time_stages", create_grid(1000))
    large = benchmark.pedantic(run_job, ("harness_runs.time_stages", create_grid(10_000)))
    record_row("10,000 cells", **large)
    check_growth(record_row, "cells", small, large)
    assert large["cells"] == 10_000 and large["planning_s"] < 2 and large["report_s"] < 10


@pytest.mark.usefixtures("data")
def test_two_workers(benchmark, load_table1, run_job, compare_times, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    grid = load_table1("robust-cnn", 4096)
    serial = run_job("harness_runs.time_grid", grid | {"options": {"workers": 1}})
    parallel = benchmark.pedantic(
        run_job, ("harness_runs.time_grid", grid | {"options": {"workers": 2}})
    )
    compare_times("Two one-thread workers", parallel["seconds"], "one", serial["seconds"], 1.7)
    assert parallel["accuracy"] == serial["accuracy"]
