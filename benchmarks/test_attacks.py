"""Every attack and input defense on ImageNet models at 224 px, against a script with a peer."""

import json
import sys
from pathlib import Path
from statistics import fmean

import pytest

MODELS = {
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnet18": "resnet18.a1_in1k",
}
# Where both sides make the same passes of the same model, the harness's checks make it slower.
# These workloads assert only that the checks stay a small part.
SAME_PASSES, MIN_SAME_PASSES_RATIO = (
    {"uniform-noise", "square", "gaussian-noise", "resize-pad"},
    0.7,
)
EPS_VALUES = [0.25 / 255, 1 / 255, 4 / 255]
# The entry and its image count on the ViT. ResNet-50 gets half, unless the count is 100.
ATTACKS = {
    "uniform-noise": ({"eps": EPS_VALUES}, 100),
    "fgsm": ({"eps": EPS_VALUES}, 100),
    "bim": ({"eps": EPS_VALUES}, 16),
    "pgd": ({"eps": EPS_VALUES}, 8),
    "apgd": ({"eps": EPS_VALUES[:1]}, 8),
    "square": ({"eps": EPS_VALUES[2:], "queries": 200}, 8),
    "deepfool": ({"eps": EPS_VALUES}, 8),
    "fmn": ({"eps": EPS_VALUES}, 8),
}


@pytest.fixture
def create_grid(data_directory, tmp_path):
    def create_imagenet_grid(model, images, attack, defense="none"):
        (root := tmp_path / "images").mkdir()
        for directory in sorted((data_directory / "imagenet").iterdir())[:images]:
            (root / directory.name).symlink_to(directory.resolve())
        return {
            "datasets": [{"use": "imagenet", "root": str(root)}],
            "models": [{"use": "timm", "name": MODELS[model]}],
            "defenses": [defense],
            "attacks": [attack],
        }

    return create_imagenet_grid


@pytest.fixture
def compare_with_script(benchmark, run_job, compare_times, record_row):
    def run_both(label, grid, peer_attack=None):
        ours = benchmark.pedantic(run_job, ("harness_runs.time_grid", grid))
        peer = run_job("baseline_script", grid | {"attacks": [peer_attack or grid["attacks"][0]]})
        accuracy = fmean(ours["accuracy"].values())
        record_row("robust accuracy", what=label, ours=accuracy, peer=peer["accuracy"])
        has_same_passes = SAME_PASSES & {grid["attacks"][0]["use"], *grid["defenses"]}
        min_ratio = MIN_SAME_PASSES_RATIO if has_same_passes else 1
        compare_times(label, ours["seconds"], peer["library"], peer["seconds"], min_ratio)

    return run_both


@pytest.mark.parametrize("model", ["vit", "resnet50"])
@pytest.mark.parametrize("attack", ATTACKS)
def test_attack(compare_with_script, create_grid, attack, model):
    entry, images = ATTACKS[attack]
    images //= 2 if model == "resnet50" and images < 100 else 1
    compare_with_script(
        f"`{attack}`, {model}, {images} images", create_grid(model, images, {"use": attack} | entry)
    )


@pytest.mark.parametrize(("model", "images"), [("vit", 3), ("vit", 8), ("resnet50", 2)])
def test_auto(compare_with_script, create_grid, model, images):
    """On ResNet-50, AutoAttack takes about 40 minutes of one core for each robust image."""
    grid = create_grid(model, images, {"use": "auto", "eps": EPS_VALUES[:1]})
    compare_with_script(f"`auto`, {model}, {images} images", grid)


@pytest.mark.parametrize(
    ("adapter", "options"),
    [("foolbox", {"name": "LinfBasicIterativeAttack"}), ("torchattacks", {"name": "BIM"})],
    ids=["foolbox", "torchattacks"],
)
def test_adapter(compare_with_script, create_grid, adapter, options):
    grid = create_grid("resnet18", 16, {"use": adapter, "eps": EPS_VALUES} | options)
    compare_with_script(
        f"BIM by the `{adapter}` adapter, resnet18, 16 images",
        grid,
        {"use": "bim", "eps": EPS_VALUES},
    )


@pytest.mark.parametrize(
    ("defense", "images"),
    [
        *((name, 32) for name in ("jpeg", "bit-depth", "smooth-activations")),
        *((name, 4) for name in ("gaussian-noise", "resize-pad")),
    ],
)
def test_defense(compare_with_script, create_grid, defense, images):
    grid = create_grid(
        "resnet18", images, {"use": "pgd", "eps": EPS_VALUES[1:2], "steps": 10}, defense
    )
    compare_with_script(f"`pgd` through `{defense}`, resnet18, {images} images", grid)


@pytest.mark.parametrize(
    ("attack", "images", "min_ratio"), [("fgsm", 4, 0.5), ("pgd", 4, 1), ("fgsm", 100, 0.9)]
)
def test_command(
    benchmark, create_grid, time_command, compare_times, tmp_path, attack, images, min_ratio
):
    """Time both as full processes. FGSM on four images costs less than the run's checks."""
    grid = json.dumps(create_grid("vit", images, {"use": attack, "eps": EPS_VALUES}))
    (tmp_path / "grid.yaml").write_text(grid)
    ours = benchmark.pedantic(time_command, ("harness", "run", "grid.yaml"))
    peer = time_command(sys.executable, Path(__file__).parent / "runners/baseline_script.py", grid)
    label = f"`harness run` of `{attack}`, vit, {images} images"
    compare_times(label, ours, "torchattacks", peer, min_ratio)
