"""Certified accuracy against published values, and its cost at ten times the samples."""

from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML
from scipy import stats

import harness

pytestmark = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
MAX_MEMORY_MB = 4096
SIGMA, BUDGETS, FIXED_SAMPLES, ALPHA = 0.25, [0.125, 0.25, 0.5, 0.75], 100_000, 0.001


@pytest.mark.parametrize(
    ("index", "certifier", "image_count", "min_accuracy"),
    [(0, "alpha-crown", 200, 0.45), (1, "crown", 10_000, 0.2688)],
    ids=["cnn-a-adv", "resnet2b"],
)
def test_bounds(data_directory, run_job, record_row, index, certifier, image_count, min_accuracy):
    grid = YAML(typ="safe").load(Path(__file__).parent / "grids/certified.yaml")
    dataset, model, attack = (grid[name][index] for name in ("datasets", "models", "attacks"))
    del model["only"], attack["only"]
    results = []
    for count in (image_count // 10, image_count):
        sections = {
            "datasets": [dataset | {"limit": count}],
            "models": [model],
            "attacks": [attack],
        }
        sections["certifiers"] = [{"use": certifier, "eps": attack["eps"]}]
        results.append(result := run_job("harness_runs.measure_bounds", sections))
        record_row(model=model["label"], certifier=certifier, images=count, **result)
    assert min_accuracy <= result["certified"] <= result["worst-case"]
    assert result["peak_mb"] < min(MAX_MEMORY_MB, 1.5 * results[0]["peak_mb"])


def test_sequential_smoothing_against_fixed_sampling(tmp_path, record_row):
    """The baseline is Cohen et al.'s Clopper-Pearson bound on the label's votes."""
    grid = {
        "datasets": [{"use": "digits", "pictures": False}],
        "models": ["small-cnn"],
        "train": {"epochs": 30, "batch_size": 32, "lr": 3e-3, "schedule": "cosine"},
        "defenses": [{"use": "smoothing-training", "sigma": SIGMA}],
        "certifiers": [{"use": "smoothing", "norm": "l2", "eps": BUDGETS}],
        "metrics": ["accuracy", "passes"],
    }
    grid["certifiers"].append(
        {"use": certify_fixed, "label": "fixed", "norm": "l2", "eps": BUDGETS}
    )
    rows = harness.run(grid, out=tmp_path, quiet=True, debug=True)
    values = rows.set_index(["metric", "attack", "eps"])["value"].sort_index()
    for eps in BUDGETS:
        ours, fixed = (values["accuracy", name, eps] for name in ("smoothing", "fixed"))
        ratio = values["passes", "fixed", eps] / values["passes", "smoothing", eps]
        record_row(eps=eps, sequential=ours, fixed=fixed, pass_ratio=ratio)
        # Farther out, the threshold is so near 1 that any test needs thousands of votes to accept.
        assert eps > 2 * SIGMA or (ratio >= 30 and fixed - ours <= 0.005)


def certify_fixed(target, inputs, eps):
    images, sample_indices = inputs.unique(dim=0, return_inverse=True)
    generators = [torch.Generator().manual_seed(int(torch.randint(2**62, ()))) for _ in images]
    votes = target.real_model.count_votes(images, generators, FIXED_SAMPLES)[sample_indices]
    successes = votes.gather(1, target.truth[:, None])[:, 0].numpy()
    target.add_passes(torch.full((len(inputs),), FIXED_SAMPLES))
    lower = stats.beta.ppf(ALPHA, successes, FIXED_SAMPLES - successes + 1)
    return torch.from_numpy(SIGMA * stats.norm.ppf(lower)) > eps.flatten()
