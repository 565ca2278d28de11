"""Patches, universal attacks, sparse norms and corruptions on a CUDA device, against the CPU."""

import pytest
import torch

import harness

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def run_on_both_devices(grid, directory):
    """The cache gives both the same weights and universal patterns."""
    return [
        harness.run(grid, out=directory / device, device=device, quiet=True, debug=True)["value"]
        for device in ("cuda", "cpu")
    ]


@pytest.mark.parametrize(
    "entry",
    [
        {"use": "patch", "eps": 4 / 64, "locations": 4, "steps": 8},
        {"use": "universal", "eps": {"linf": 0.2, "patch": 0.25}, "steps": 20},
        {"use": "pgd", "eps": {"l1": 2, "l0": 2}},
        {"use": "common-corruptions", "eps": 3},
    ],
    ids=lambda entry: entry["use"],
)
def test_a_classifier_agrees_with_the_cpu(tmp_path, entry):
    grid = {
        "datasets": [{"use": "digits", "limit": 200}],
        "models": [{"use": "small-cnn", "train": {"epochs": 4, "batch_size": 32, "lr": 3e-3}}],
        "attacks": [entry],
    }
    actual, expected = run_on_both_devices(grid, tmp_path)
    assert (actual - expected).abs().max() <= 0.1  # the devices draw different noise


def test_stereo_agrees_with_the_cpu(tmp_path):
    grid = {
        "datasets": [{"use": "street-scenes", "test": 2, "train": 4, "scale": 0.2}],
        "models": [{"use": "small-stereo", "train": {"epochs": 2, "batch_size": 4}}],
        "attacks": [
            {"use": "patch", "eps": 0.02, "locations": 2, "steps": 4},
            {"use": "bim", "eps": "1/255", "views": "consistent", "steps": 2},
            {"use": "universal", "norm": "patch", "eps": 0.02, "steps": 2, "batch_size": 2},
            {"use": "weather", "eps": 1},
            {"use": "rig-faults", "eps": 1},
        ],
        "metrics": ["epe"],
    }
    actual, expected = run_on_both_devices(grid, tmp_path)
    assert (actual / expected - 1).abs().max() <= 0.3
