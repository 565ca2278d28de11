"""Attacks on full KITTI frames of 375 x 1242 pixels."""

import pytest


@pytest.mark.parametrize(
    ("model", "steps", "min_ratio"), [("anynet", 10, 2), ("aanet", 2, 3), ("psmnet", 2, 1)]
)
def test_step(benchmark, load_grid, run_job, record_row, compare_times, model, steps, min_ratio):
    grid = load_grid("stereo", model, 1, attacks=[{"use": "pgd", "eps": "2/255", "steps": steps}])
    ours = benchmark.pedantic(run_job, ("harness_runs.time_ascent_step", grid))
    baseline = run_job("stereo_baselines.time_attack_loop", grid)
    record_row(model=model, peak_mb=ours["peak_mb"])
    compare_times(
        f"A step on {model}", ours["seconds"], "plain loop", baseline["seconds"], min_ratio
    )
    assert ours["peak_mb"] < (12_000 if model == "psmnet" else 8000)


def test_one_frame(benchmark, load_grid, run_job, compare_times):
    """Time a full small run, where the checks before the attack are the largest fraction."""
    grid = load_grid("stereo", "psmnet", 1, attacks=[{"use": "bim", "eps": "2/255", "steps": 10}])
    grid["datasets"] = [{"use": "street-scenes", "scale": 0.4, "test": 1}]
    ours, baseline = (
        benchmark.pedantic(run_job, ("harness_runs.time_grid", grid)),
        run_job("stereo_baselines.time_attack_loop", grid),
    )
    compare_times("`bim`, psmnet, 1 frame", ours["seconds"], "plain loop", baseline["total_s"], 0.8)


@pytest.mark.parametrize("name", ["attack", "smoothstereo", "smoothstereo-v2"])
def test_smoothstereo(benchmark, load_grid, run_job, compare_times, name):
    grid = load_grid("stereo", "anynet", 2, attacks=[{"use": "smoothstereo", "eps": "2/255"}])
    grid["datasets"] = [{"use": "street-scenes", "scale": 0.5, "test": 2, "train": 4}]
    if name != "attack":
        grid |= {"attacks": [], "defenses": [name], "train": {"epochs": 1, "batch_size": 2}}
    ours = benchmark.pedantic(run_job, ("harness_runs.time_uncached_grid", grid))
    baseline = run_job("stereo_baselines.time_smoothstereo", grid)
    compare_times(f"{name}, anynet", ours["seconds"], "forward mode", baseline["seconds"])


def test_auto_reaches_a_higher_error_than_pgd(benchmark, load_grid, run_job, record_row):
    eps = {"linf": "2/255", "l2": 5}
    attacks = [{"use": "pgd", "eps": eps, "steps": 40}, {"use": "auto", "eps": eps}]
    result = benchmark.pedantic(
        run_job, ("harness_runs.measure_cells", load_grid("stereo", "anynet", 1, attacks=attacks))
    )
    for norm in eps:
        values = {
            f"{attack}_{metric}": result[f"{attack} {norm} {metric}"]
            for metric in ("epe", "seconds")
            for attack in ("auto", "pgd")
        }
        record_row(norm=norm, **values)
        assert values["auto_epe"] >= values["pgd_epe"]


@pytest.mark.parametrize(("model", "steps"), [("anynet", 10), ("aanet", 5)])
def test_a_smoothstereo_step_against_a_pgd_step(
    benchmark, load_grid, run_job, record_row, model, steps
):
    shared = {"eps": "2/255", "steps": steps}
    attacks = [{"use": "pgd", "reuse_gradients": False} | shared, {"use": "smoothstereo"} | shared]
    grid = load_grid("stereo", model, 1, attacks=attacks)
    if model == "aanet":  # the attack keeps several of its graphs, each 5 GB for a full frame
        grid["datasets"] = [{"use": "street-scenes", "scale": 0.25, "test": 1}]
    result = benchmark.pedantic(run_job, ("harness_runs.time_attack_steps", grid))
    record_row(model=model, ratio=result["smoothstereo"] / result["pgd"], **result)
    assert result["smoothstereo"] <= 2.5 * result["pgd"]
