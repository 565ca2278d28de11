"""`auto` in L1 and L0 on CIFAR-10. It was tuned on the test images from 5,000."""

from importlib.util import find_spec

import pytest

FIRST_INDEX, IMAGE_COUNT, L0_IMAGE_COUNT = 1000, 200, 50


@pytest.mark.parametrize(
    ("model", "eps", "image_count"),
    [("robust-cnn", 8, IMAGE_COUNT), ("resnet2b", 3, IMAGE_COUNT), ("resnet20", 1.5, 48)],
)
def test_l1(
    benchmark, load_held_out_grid, run_job, record_row, compare_times, model, eps, image_count
):
    attacks = [{"use": "auto", "eps": {"l1": eps}}]
    grid = load_held_out_grid(model, FIRST_INDEX, image_count, attacks=attacks)
    ours = benchmark.pedantic(run_job, ("harness_runs.time_grid", grid))
    peer = run_job("peer_libraries.time_autoattack", grid)
    [(cell, accuracy)] = ours["accuracy"].items()
    record_row(model=model, auto=accuracy, autoattack=peer["accuracy"][cell], flags=ours["flags"])
    compare_times(f"`auto` in L1, {model}", ours["seconds"], "AutoAttack", peer["seconds"], 10)
    assert accuracy <= peer["accuracy"][cell] + 0.005 + 1e-9


@pytest.mark.parametrize("model", ["robust-cnn", "resnet2b"])
def test_l0(benchmark, load_grid, run_job, record_row, model):
    """Each of Foolbox's results is projected onto the budget in pixels. The worst case over its
    attacks is at least as strong as the best of them."""
    names = ["L0FMNAttack"]
    names += ["L0BrendelBethgeAttack"] * bool(find_spec("numba"))
    budgets = {"eps": {"l0": [1, 3, 10]}}
    entries = [{"use": "foolbox", "label": name, "name": name} | budgets for name in names]
    entries.append(entries[0] | {"label": "long-fmn", "steps": 1000})
    grid = load_grid("robust", model, L0_IMAGE_COUNT, attacks=[{"use": "auto"} | budgets])
    ours = benchmark.pedantic(run_job, ("harness_runs.time_grid", grid))["accuracy"]
    peer = run_job("harness_runs.time_grid", grid | {"attacks": entries})
    for eps in (1, 3, 10):
        values = {e["label"]: peer["accuracy"][f"{e['label']} l0 {eps}"] for e in entries}
        actual, expected = ours[f"auto l0 {eps}"], peer["worst"][f"worst-case l0 {eps}"]
        record_row(model=model, eps=eps, auto=actual, foolbox=expected, **values)
        assert actual <= expected
