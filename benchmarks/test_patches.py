"""`patch` against a search of every location. It was tuned on CIFAR-10's test images from 5,000."""

import pytest


@pytest.mark.parametrize(("model", "side"), [("robust-cnn", 3), ("resnet2b", 2)])
def test_patch(benchmark, load_grid, run_job, record_row, compare_times, model, side):
    grid = load_grid("robust", model, 100, attacks=[{"use": "patch", "eps": side**2 / 1024}])
    ours = benchmark.pedantic(run_job, ("harness_runs.time_grid", grid))
    peer = run_job("peer_libraries.time_exhaustive_patches", grid)
    [(cell, accuracy)] = ours["accuracy"].items()
    record_row(model=model, side=side, patch=accuracy, exhaustive=peer["accuracy"][cell])
    compare_times(f"`patch`, {model}", ours["seconds"], "every location", peer["seconds"], 2)
    assert accuracy <= peer["accuracy"][cell] + 0.01 + 1e-9
