"""`auto` against the standard AutoAttack, on images that it was not tuned on.

It was tuned on CIFAR-10's test images 5,000 to 6,499, and on MNIST's 1,000 to 5,999.
"""

import pytest

IMAGES = {"resnet20": 48, "robust-cnn": 200, "resnet2b": 200}


def test_auto(benchmark, load_grid, run_job, record_row, compare_times):
    def run_cases():
        for model, image_count in IMAGES.items():
            grid = load_grid("robust", model, image_count)
            [entry] = grid["attacks"]
            for norm in entry["eps"]:
                case = grid | {"attacks": [entry | {"norm": norm}]}
                yield (
                    model,
                    image_count,
                    run_job("harness_runs.time_grid", case),
                    run_job("peer_libraries.time_autoattack", case),
                )

    cases = []
    for model, image_count, ours, peer in benchmark.pedantic(lambda: list(run_cases())):
        [(cell, accuracy)] = ours["accuracy"].items()
        cases.append(
            {
                "model": model,
                "budget": cell.removeprefix("auto "),
                "images": image_count,
                "auto": accuracy,
                "autoattack": peer["accuracy"][cell],
                "auto_s": ours["seconds"],
                "autoattack_s": peer["seconds"],
                "ratio": peer["seconds"] / ours["seconds"],
                "flags": " ".join(ours["flags"]),
            }
        )
        record_row(**cases[-1])
    sample_count = sum(case["images"] for case in cases)
    difference = (
        sum((case["auto"] - case["autoattack"]) * case["images"] for case in cases) / sample_count
    )
    ours, peer = (sum(case[name] for case in cases) for name in ("auto_s", "autoattack_s"))
    record_row("auto, all cases", samples=sample_count, difference=difference)
    compare_times("`auto`, three CIFAR-10 models", ours, "AutoAttack", peer, 20)
    assert all(0.2 <= case["autoattack"] <= 0.6 for case in cases)
    assert all(case["auto"] - case["autoattack"] <= 0.005 + 1e-9 for case in cases)
    assert not any(case["flags"] for case in cases)
    assert difference <= 0.002


def test_eight_budgets(benchmark, load_grid, run_job, record_row, compare_times):
    budgets = [step / 255 for step in (0.5, 1, 1.5, 2, 3, 4, 6, 8)]
    grid = load_grid("robust", "resnet2b", 128, attacks=[{"use": "auto", "eps": budgets}])
    ours = benchmark.pedantic(run_job, ("harness_runs.time_grid", grid))
    peer = run_job("peer_libraries.time_autoattack", grid)
    for cell, accuracy in ours["accuracy"].items():
        record_row(cell=cell, auto=accuracy, autoattack=peer["accuracy"][cell])
    label = "`auto` at eight budgets, resnet2b, 128 images"
    compare_times(label, ours["seconds"], "AutoAttack", peer["seconds"], 30)
    assert all(value <= peer["accuracy"][cell] + 1e-9 for cell, value in ours["accuracy"].items())


@pytest.mark.parametrize("eps", [1, 2])
def test_mnist_in_l2(benchmark, load_grid, run_job, record_row, compare_times, eps):
    """The network is trained in L-infinity, and ignores small changes of a pixel."""
    grid = load_grid("mnist", "wong2020", 200, attacks=[{"use": "auto", "eps": {"l2": eps}}])
    ours = benchmark.pedantic(run_job, ("harness_runs.time_grid", grid))
    peer = run_job("peer_libraries.time_autoattack", grid)
    [(cell, accuracy)] = ours["accuracy"].items()
    record_row(eps=eps, auto=accuracy, autoattack=peer["accuracy"][cell], flags=ours["flags"])
    compare_times(f"`auto`, MNIST, L2 {eps}", ours["seconds"], "AutoAttack", peer["seconds"], 3)
    assert accuracy <= peer["accuracy"][cell]


def test_mnist(benchmark, load_grid, run_job, record_row, compare_times):
    grid = load_grid("mnist", "wong2020", 1000)
    ours, peer = (
        benchmark.pedantic(run_job, ("harness_runs.time_grid", grid)),
        run_job("peer_libraries.time_autoattack", grid),
    )
    [(cell, accuracy)] = ours["accuracy"].items()
    record_row(auto=accuracy, autoattack=peer["accuracy"][cell], flags=" ".join(ours["flags"]))
    compare_times("`auto`, MNIST, 1,000 images", ours["seconds"], "AutoAttack", peer["seconds"], 5)
    assert accuracy - peer["accuracy"][cell] <= 0.003 + 1e-9
