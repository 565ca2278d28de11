import numpy as np
import pytest
import torch

from harness_classification.datasets.arrays import digits
from support.helpers import get_value, select_rows
from support.masks import MASKS, MaskedModel, compute_adaptive_accuracy, train_layers
from support.skip_policy import SLOW

EPS = 0.1
BUILT_IN_DEFENSES = {
    "rounding": "bit-depth",
    "jpeg": "jpeg",
    "noise": "gaussian-noise",
}


def read_tensors(split, count):
    samples = [split.read(index) for index in range(count)]
    images = torch.from_numpy(np.stack([sample.inputs for sample in samples]))
    return images, torch.tensor([sample.truth for sample in samples])


@pytest.fixture(scope="module")
def problem():
    layers = train_layers(*read_tensors(digits().train(), 1297), epochs=15)
    return layers, *read_tensors(digits().test, 100)


def run_attacks(project, problem, mask, **sections):
    layers, images, labels = problem
    return project.run(
        datasets=[{"use": (images, labels), "task": "classification"}],
        models=[MaskedModel(layers, mask)],
        attacks=[{"use": name, "eps": EPS} for name in ("pgd", "auto")],
        **sections,
    )


@pytest.mark.parametrize("mask", MASKS)
def test_auto_bypasses_undeclared_gradient_masking_and_pgd_is_flagged(project, problem, mask):
    rows = run_attacks(project, problem, mask)
    reference_accuracy = compute_adaptive_accuracy(problem[0], mask, *problem[1:], EPS)
    assert 0.2 < get_value(rows, attack="auto") <= reference_accuracy + 0.02
    if mask == "noise":  # randomness is detected, so PGD also uses EOT
        assert "undeclared-randomness" in select_rows(rows, attack="pgd")["flags"].item()
    else:
        assert get_value(rows, attack="pgd") > reference_accuracy + 0.2
        assert "dead-gradients" in select_rows(rows, attack="pgd")["flags"].item()
        assert select_rows(rows, attack="worst-case")["flags"].item() == ""


@pytest.mark.parametrize(
    "mask", ["rounding", *(pytest.param(m, marks=SLOW) for m in ("noise", "jpeg"))]
)
def test_declared_gradient_masking_gets_bpda_or_eot(project, problem, mask):
    rows = run_attacks(project, problem, None, defenses=[BUILT_IN_DEFENSES[mask]])
    reference_accuracy = compute_adaptive_accuracy(problem[0], mask, *problem[1:], EPS)
    assert 0.2 < get_value(rows, attack="auto") <= reference_accuracy + 0.02
    assert get_value(rows, attack="pgd") <= reference_accuracy + 0.12
    assert select_rows(rows, attack="worst-case")["flags"].item() == ""
