"""The same work through `harness.run`, the command line and `run_attack`, against one baseline."""

from statistics import fmean

import pytest

RUNNERS = {"`harness.run`": "grid", "`harness run`": "command", "`run_attack`": "run_attack"}
CASES = {
    "table1": ("table1", "robust-cnn", 256, "foolbox"),
    "auto": ("robust", "resnet2b", 512, "autoattack"),
}


@pytest.mark.parametrize("workload", CASES)
def test_entry_points(benchmark, load_grid, run_job, record_row, compare_times, workload):
    *arguments, peer_name = CASES[workload]
    grid = load_grid(*arguments)
    peer = benchmark.pedantic(run_job, (f"peer_libraries.time_{peer_name}", grid))
    expected = fmean(peer["accuracy"].values())
    for label, runner in RUNNERS.items():
        ours = run_job(f"harness_runs.time_{runner}", grid)
        compare_times(f"{workload} by {label}", ours["seconds"], peer_name, peer["seconds"])
        if "accuracy" in ours:
            record_row(what=label, ours=(actual := fmean(ours["accuracy"].values())), peer=expected)
            assert actual <= expected + 0.005
