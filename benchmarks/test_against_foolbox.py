"""Speed relative to the peer libraries, measured in one run. Run it on an idle machine."""

from statistics import fmean

import pytest


def get_mean_accuracy(result):
    return fmean(result["accuracy"].values())


@pytest.mark.parametrize(
    ("model", "images"), [("resnet20", 32), ("resnet18", 64), ("robust-cnn", 256)]
)
def test_table1(benchmark, load_table1, run_job, record_row, compare_times, model, images):
    grid = load_table1(model, images)
    ours = benchmark.pedantic(run_job, ("harness_runs.time_grid", grid))
    peer = run_job("peer_libraries.time_foolbox", grid)
    record_row(
        model=model,
        harness_accuracy=get_mean_accuracy(ours),
        foolbox_accuracy=get_mean_accuracy(peer),
        harness_peak_mb=ours["peak_mb"],
    )
    if model == "resnet20":
        check_fmn(grid, peer, run_job, record_row, compare_times)
    compare_times(
        f"Table 1, {model}, {images} images", ours["seconds"], "foolbox", peer["seconds"], 2.5
    )
    assert ours["accuracy"].keys() == peer["accuracy"].keys()
    assert get_mean_accuracy(ours) <= get_mean_accuracy(peer)
    assert ours["peak_mb"] < 2000


def check_fmn(grid, table, run_job, record_row, compare_times):
    """Compare FMN's two curves with the worst case of Foolbox's table, which runs only once."""
    fmn = run_job(
        "harness_runs.time_grid", grid | {"attacks": [grid["attacks"][0] | {"use": "fmn"}]}
    )
    changes = [fmn["worst"][name] - value for name, value in table["worst"].items()]
    record_row("fmn", max_difference=max(changes), mean_difference=fmean(changes))
    compare_times("`fmn` for Table 1's curves", fmn["seconds"], "foolbox", table["seconds"], 6)
    assert max(changes) <= 0.01


@pytest.mark.parametrize(
    ("model", "images"), [("resnet20", 256), ("resnet18", 256), ("robust-cnn", 2048)]
)
def test_one_pgd_cell(benchmark, load_table1, run_job, compare_times, model, images):
    grid = load_table1(model, images, attacks=[{"use": "pgd", "eps": 8 / 255}])
    ours = benchmark.pedantic(run_job, ("harness_runs.time_grid", grid))
    peers = {
        name: run_job(f"peer_libraries.time_{name}", grid)["seconds"]
        for name in ("foolbox", "torchattacks")
    }
    faster = min(peers, key=peers.get)
    compare_times(f"`pgd`, {model}, {images:,} images", ours["seconds"], faster, peers[faster], 2)


@pytest.mark.parametrize(
    ("model", "images", "fast", "exact"),
    [
        ("resnet20", 48, {}, {"reuse_gradients": False}),
        ("robust-cnn", 1000, {}, {"reuse_gradients": False}),
        ("resnet18", 64, {"precision": "bfloat16"}, {}),
    ],
    ids=["reuse-resnet20", "reuse-robust-cnn", "bfloat16-resnet18"],
)
def test_approximation_is_no_weaker(
    benchmark, load_table1, run_job, record_row, model, images, fast, exact
):
    """Both runs have the same random starts, so any difference is due to the approximation."""
    grid = load_table1(model, images)
    [pgd] = [attack for attack in grid["attacks"] if attack["use"] == "pgd"]
    fast_result = benchmark.pedantic(
        run_job, ("harness_runs.time_grid", grid | {"attacks": [pgd | fast]})
    )
    exact_result = run_job("harness_runs.time_grid", grid | {"attacks": [pgd | exact]})
    changes = [
        round(images * (v - exact_result["accuracy"][k]))
        for k, v in fast_result["accuracy"].items()
    ]
    record_row(
        approximation=next(iter(fast | exact)),
        model=model,
        outcomes=images * len(changes),
        lost=sum(change for change in changes if change > 0),
        gained=-sum(change for change in changes if change < 0),
        ratio=exact_result["seconds"] / fast_result["seconds"],
    )
    assert sum(changes) <= images * len(changes) / 10_000
