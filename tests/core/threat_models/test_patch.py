"""The patch threat model and its attacks, against enumeration of every location."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import harness
from harness import attack, magnitude, project
from harness.testing import check_threat_model
from support.helpers import create_eps, select_rows


@given(st.integers(1, 7), st.integers(1, 9), st.integers(0, 9), st.integers(0, 2**31))
def test_the_projection_is_the_nearest_of_all_squares(height, width, side, seed):
    generator = torch.Generator().manual_seed(seed)
    clean = torch.rand(1, 3, height, width, generator=generator)
    inputs = clean + torch.randn(clean.shape, generator=generator)
    distances = []
    for top, left in product(range(height), range(width)):
        candidate, window = clean.clone(), (..., slice(top, top + side), slice(left, left + side))
        candidate[window] = inputs[window].clamp(0, 1)
        distances.append(float((candidate - inputs).norm()))
    eps = create_eps(side**2 / (height * width), clean)
    result = project(inputs, clean, eps, "patch")
    assert float((result - inputs).norm()) == pytest.approx(min(distances), abs=1e-4)
    assert magnitude(result - clean, "patch") <= eps + 1e-6


def test_it_conforms():
    check_threat_model("patch", eps=0.1)


@pytest.mark.parametrize("pixels", [[(0, 0), (3, 3)], [(1, 0), (1, 1), (1, 2)]])
def test_the_evaluator_rejects_changes_that_no_square_holds(project, pixels):
    @attack(norms=["patch"])
    def scatter(target, inputs, eps):
        for row, column in pixels:
            inputs[..., row, column] = 1
        return inputs

    rows = project.run(attacks=[{"use": scatter, "label": "scatter", "eps": 0.25}])
    assert "exceeds eps" in select_rows(rows, attack="scatter")["error"].item()


def test_a_percentage_is_rejected(project):
    with pytest.raises(harness.BadInput, match=r"did you mean 0\.05"):
        project.run(attacks=[{"use": "patch", "eps": 5}])


def test_a_patch_below_one_pixel_is_rejected(project):
    with pytest.raises(harness.BadInput, match="the minimum is 1/16"):
        project.run(attacks=[{"use": "auto", "norm": "patch", "eps": [0.05, 0.5]}])
    with pytest.raises(harness.BadInput, match="the minimum is 1/16"):
        harness.run_attack(project.model, project.inputs, project.labels, "patch", 0.05)


def test_a_patch_below_one_pixel_of_a_later_sample_fails_its_cell(project):
    images = [torch.rand(3, side, side) for side in (8, 8, 4)]
    split = harness.Split(list("abc"), lambda index: harness.Sample(images[index], 0))
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model[2].bias.data = torch.tensor([100.0, 0])
    rows = project.run(
        datasets=[{"use": harness.Dataset("classification", split)}],
        models=[{"use": model}],
        attacks=[{"use": "patch", "eps": 1 / 64}],
    )
    for attack_name in ("patch", "worst-case"):
        assert select_rows(rows, attack=attack_name)["status"].item() != "ok"
    assert (
        "of 4 x 4 images; the minimum is 1/16" in select_rows(rows, attack="patch")["error"].item()
    )


def create_linear_problem():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 16, 6)).requires_grad_(False)
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    inputs = torch.rand(48, 3, 12, 16).round().lerp(torch.tensor(0.5), 0.1)
    return model, inputs, model(inputs).argmax(1)


def find_exact_errors(model, inputs, labels, side):
    weight, logits = model[1].weight, model(inputs)
    slopes = (weight[None] - weight[labels][:, None]).view(len(inputs), -1, *inputs.shape[1:])
    gains = (slopes * ((slopes > 0).float() - inputs[:, None])).sum(2)
    best = F.avg_pool2d(gains, side, 1, divisor_override=1).amax((2, 3))
    return (logits - logits.gather(1, labels[:, None]) + best > 0).any(1)


@pytest.mark.parametrize("name", ["patch", "auto"])
def test_the_search_finds_every_error_of_a_linear_model(name):
    model, inputs, labels = create_linear_problem()
    expected = find_exact_errors(model, inputs, labels, 2)
    result = harness.run_attack(model, inputs, labels, name, 4 / (12 * 16), "patch", seed=0)
    assert 0 < expected.sum() < len(expected)
    assert result.is_adversarial.equal(expected)


def test_auto_finds_patches_without_a_gradient():
    class Detached(nn.Sequential):
        def forward(self, inputs):
            return torch.tensor(super().forward(inputs).tolist())

    model, inputs, labels = create_linear_problem()
    expected = find_exact_errors(model, inputs, labels, 2)
    rows = expected.nonzero()[:8, 0]
    arguments = inputs[rows], labels[rows], "auto", 4 / (12 * 16), "patch"
    assert harness.run_attack(Detached(model), *arguments, seed=0).is_adversarial.all()
