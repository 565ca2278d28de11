"""`auto` on stochastic linear classifiers, whose highest success rate is known in closed form."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import magnitude
from harness_attacks.auto import audit_auto, auto
from support.helpers import create_eps, create_target, get_value, select_rows

SIGMA = 0.03


class NoisyLinear(nn.Module):
    """Each weight row has L2 norm 1. Multiplicative noise makes the gradient stochastic too."""

    def __init__(self, biases, sigma=SIGMA, weight_sigma=0.0):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weights = torch.randn(len(biases), 64, generator=generator).sign() / 8
        self.biases, self.sigma, self.weight_sigma = torch.tensor(biases), sigma, weight_sigma

    def forward(self, images):
        offsets = images.flatten(1) - 0.5
        offsets = offsets * (1 + self.weight_sigma * torch.randn_like(offsets))
        logits = (offsets + self.sigma * torch.randn_like(offsets)) @ self.weights.T + self.biases
        return F.pad(logits, (1, 0))


def create_problem(model, row_count=8, **options):
    torch.manual_seed(0)
    labels = torch.zeros(row_count, dtype=torch.long)
    target = create_target(model, labels, eot_samples=10, **{"get_surrogates": list} | options)
    return target, torch.full((row_count, 1, 8, 8), 0.5)


def compute_success_rate(model, inputs):
    return float((model(inputs.repeat(500, 1, 1, 1)).argmax(1) != 0).float().mean())


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 0.4)])
def test_success_rate_is_near_the_optimum_when_the_gradient_is_noisy(norm, eps):
    """The highest mean margin is zero, so the highest success rate is 0.5."""
    model = NoisyLinear([-0.4], sigma=0.1, weight_sigma=1)
    target, images = create_problem(model, 32)
    result = auto(target, images, create_eps(eps, images), norm=norm)
    assert magnitude(result - images, norm).max() <= eps * (1 + 1e-5)
    assert compute_success_rate(model, result) > 0.45


def test_rows_stop_early_only_when_the_margin_exceeds_the_noise():
    target, images = create_problem(NoisyLinear([-0.4]), 3)
    margins = SIGMA * torch.tensor([10.0, 1, -10])
    auto(target, images, ((0.4 + margins) / 8).view(-1, 1, 1, 1), norm="linf")
    misclassified, uncertain, robust = target.passes[:, 0].tolist()
    assert misclassified <= 40
    assert misclassified < robust < uncertain < 600


def test_a_class_other_than_the_nearest_is_reached():
    model = NoisyLinear([-0.15, -0.6], sigma=0.01)
    model.weights *= torch.tensor([[0.1], [2]])
    target, images = create_problem(model)
    result = auto(target, images, create_eps(0.05, images), norm="linf")
    assert compute_success_rate(model, result) > 0.99


def test_a_label_only_model_is_attacked_through_its_surrogate():
    class LabelOnly(NoisyLinear):
        def forward(self, images):
            return F.one_hot(super().forward(images).argmax(1), 2).float()

    model = LabelOnly([-0.3])
    target, images = create_problem(model, get_surrogates=lambda: [NoisyLinear([-0.3])])
    result = auto(target, images, create_eps(0.05, images), norm="linf")
    assert compute_success_rate(model, result) > 0.99


def test_a_model_without_a_gradient_is_queried():
    model = NoisyLinear([-0.15], sigma=0.003)
    model.register_forward_hook(lambda module, inputs, logits: logits.detach())
    target, images = create_problem(model, 2)
    result = auto(target, images, create_eps(0.05, images), norm="linf")
    assert compute_success_rate(model, result) > 0.99


def test_queries_escape_a_local_maximum_if_the_noise_is_negligible():
    class InactiveRelu(nn.Module):
        def forward(self, images):
            """The gradient lowers each pixel, but raising it past 0.59 gains ten times as much."""
            logit = (0.5 - images + 110 * (images - 0.59).relu()).mean((1, 2, 3)) - 0.7
            return F.pad((logit + 1e-5 * torch.randn_like(logit))[:, None], (1, 0))

    target, images = create_problem(model := InactiveRelu(), 2)
    result = auto(target, images, create_eps(0.1, images), norm="linf")
    assert compute_success_rate(model, result) > 0.99


def test_the_audit_improves_a_weak_start():
    model = NoisyLinear([-0.3])
    target, images = create_problem(model, 2)
    result = audit_auto(
        target, images, create_eps(0.05, images), images, norm="linf", round_index=0
    )
    assert compute_success_rate(model, result) > 0.99


def test_a_robust_binary_classifier_is_not_flagged_for_too_few_gradients(project):
    images, labels = torch.full((4, 1, 8, 8), 0.5), torch.zeros(4, dtype=torch.long)
    rows = project.run(
        datasets=[{"use": (images, labels), "task": "classification"}],
        models=[NoisyLinear([-1.0])],
        attacks=[{"use": "auto", "eps": 0.01}],
    )
    assert select_rows(rows, attack="auto")["flags"].item() == "undeclared-randomness"


def test_a_goal_has_the_success_rate_of_the_deterministic_model(project):
    """The noise is far too small to change the optimum."""
    attack = {"use": "auto", "eps": 0.1, "goal": "next"}
    rates = [
        get_value(
            project.run(defenses=[defense], attacks=[attack], metrics=["success-rate"]),
            "success-rate",
            attack="auto",
        )
        for defense in ("none", {"use": "gaussian-noise", "sigma": 1e-3})
    ]
    assert rates[0] > 0
    assert rates[1] == pytest.approx(rates[0], abs=0.02)
