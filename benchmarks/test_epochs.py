"""Training from ImageNet weights: ResNet-18 on CIFAR-10, and larger models at 224 px."""

from statistics import median

import pytest


@pytest.fixture
def grid(data_directory):
    return {
        "datasets": [{"use": "cifar10", "root": f"{data_directory}/cifar10"}],
        "models": ["resnet18"],
    }


@pytest.fixture
def compare_with_script(benchmark, run_job, compare_times, record_row):
    def run_both(label, grid, min_ratio=1):
        ours = benchmark.pedantic(run_job, ("harness_runs.time_training", grid))
        peer, [defense] = run_job("peer_libraries.time_training", grid), grid["defenses"]
        [seconds], accuracy = ours["seconds"][defense], ours["accuracy"][defense]
        record_row("accuracy after an epoch", what=label, ours=accuracy, script=peer["accuracy"])
        compare_times(label, seconds, "script", peer["seconds"], min_ratio)
        return accuracy, peer["accuracy"]

    return run_both


def test_epoch(compare_with_script, grid):
    grid |= {"defenses": ["standard"], "train": {"epochs": 1, "schedule": "cosine"}}
    ours, script = compare_with_script("`standard`, resnet18, 50,000 images", grid, 1.5)
    assert ours >= script - 0.015  # about the spread between seeds


@pytest.mark.parametrize(
    ("defense", "images"),
    [
        ("randaugment", 8192),
        ("autoaugment", 8192),
        ("adversarial-training", 1024),
        ("trades", 1024),
    ],
)
def test_short_epoch(compare_with_script, grid, defense, images):
    grid["datasets"][0]["limit"] = 500
    grid |= {"defenses": [defense], "train": {"epochs": 1, "schedule": "cosine", "limit": images}}
    compare_with_script(f"`{defense}`, resnet18, {images:,} images", grid)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224.augreg_in21k_ft_in1k", "resnet50.a1_in1k"])
def test_large_epoch(compare_with_script, data_directory, tmp_path, name):
    for split in ("train", "val"):
        (tmp_path / split).symlink_to((data_directory / "imagenet").resolve())
    grid = {
        "datasets": [{"use": "imagenet", "root": str(tmp_path), "limit": 4}],
        "models": [{"use": "timm", "name": name}],
        "defenses": ["standard"],
        "train": {"epochs": 1, "schedule": "cosine", "batch_size": 20},
    }
    compare_with_script(f"`standard`, {name}, 100 images", grid, 0.8 if "vit" in name else 1)


def test_dda_overhead(benchmark, grid, run_job, record_row):
    """Alternate short epochs, so that drift in the machine's speed affects both equally."""
    images = {"use": "imagenet", "root": "${HARNESS_DATA}/imagenet"}
    dda = {"use": "dda", "upstream": {"model": "resnet18", "dataset": images}, "attack": "fgsm"}
    grid["datasets"][0]["limit"] = 100
    grid["train"] = {"epochs": 3, "limit": 4096}
    grid["defenses"] = [
        entry | {"label": f"{entry['use']} {repeat}", "train": {"lr": 1e-3 / repeat}}
        for repeat in (1, 2, 3)
        for entry in ({"use": "standard"}, dda)
    ]
    seconds = benchmark.pedantic(run_job, ("harness_runs.time_training", grid))["seconds"]
    standard_seconds, dda_seconds = (
        median(s for label, epochs in seconds.items() if label.startswith(name) for s in epochs)
        for name in ("standard", "dda")
    )
    record_row(
        standard_s=standard_seconds, dda_s=dda_seconds, overhead=dda_seconds / standard_seconds - 1
    )
    assert dda_seconds < 1.05 * standard_seconds
