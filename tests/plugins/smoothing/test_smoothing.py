"""Randomized smoothing against closed forms."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from harness.models.wrappers import get_search_model
from harness_smoothing.certifier import certify_smoothing
from harness_smoothing.sequential_test import plan_looks
from harness_smoothing.smoothed import Smoothed
from support.helpers import create_eps, create_target, get_value

SIGMA = 0.1


def compute_acceptance(looks, probability):
    """The exact probability that the test accepts, by convolving the distribution of successes."""
    distribution, previous_count, accepted = np.ones(1), 0, 0
    for count, min_successes, min_to_continue in looks:
        added = count - previous_count
        step = stats.binom.pmf(np.arange(added + 1), added, probability)
        distribution, previous_count = np.convolve(distribution, step), count
        accepted += distribution[min_successes:].sum()
        distribution[min_successes:] = distribution[: max(min_to_continue, 0)] = 0
    return accepted


@given(st.floats(0.5, 0.999), st.integers(16, 3000), st.sampled_from([0.001, 0.05]))
def test_a_false_claim_is_accepted_with_at_most_alpha(threshold, max_count, alpha):
    assert compute_acceptance(plan_looks(threshold, max_count, alpha), threshold) <= alpha


@pytest.mark.parametrize("threshold", [0.5, 0.84, 0.98])
def test_a_claim_is_accepted_if_a_fixed_sample_would_clearly_accept_it(threshold):
    probability = threshold + 6 * np.sqrt(threshold * (1 - threshold) / 10_000)
    assert compute_acceptance(plan_looks(threshold, 10_000, 0.001), probability) > 0.95


def create_halfspace(**options):
    """Class 1 if the first pixel exceeds 0.5, so the smoothed radius is the distance to 0.5."""
    linear = nn.Linear(2, 1)
    linear.weight.data, linear.bias.data = torch.tensor([[1.0, 0]]), torch.tensor([-0.5])
    options = {"sigma": SIGMA, "max_votes": 256, "alpha": 0.001} | options
    return Smoothed(nn.Sequential(nn.Flatten(), linear), **options).eval()


def create_inputs(distances):
    return (0.5 + torch.as_tensor(distances))[:, None, None, None].repeat(1, 1, 1, 2)


def certify_halfspace(distances, eps, norm="l2", **options):
    inputs = create_inputs(distances)
    target = create_target(create_halfspace(), torch.ones(len(inputs)))
    return certify_smoothing(target, inputs, create_eps(eps, inputs), norm=norm, **options), target


@pytest.mark.parametrize("eps", [0.02, 0.1, 0.2])
def test_the_radius_of_a_linear_classifier_is_its_margin(eps):
    distances = eps + SIGMA * torch.tensor([-1, -0.01, 0, 0.06, 1])
    is_certified, target = certify_halfspace(distances, eps)
    assert is_certified.tolist() == [False, False, False, True, True]
    assert target.passes[[0, 4], 0].max() < 2000 < target.passes[3, 0]


def test_an_linf_ball_needs_the_l2_ball_that_contains_it():
    assert certify_halfspace([0.13, 0.16], 0.1, "linf")[0].tolist() == [False, True]


def test_the_error_rate_holds_in_simulation():
    is_certified, _ = certify_halfspace([0.1] * 1000, 0.1, samples=200, alpha=0.1)
    assert 0 < is_certified.float().mean() <= 0.1


def test_the_vote_abstains_on_the_boundary_and_has_a_gradient():
    inputs = create_inputs([-0.1, 0, 0.1]).requires_grad_()
    logits = create_halfspace()(inputs)
    assert (logits[:, 1] - logits[:, 0]).sign().tolist() == [-1, 0, 1]
    assert (torch.autograd.grad(logits[:, 1].sum(), inputs)[0][..., 0] > 0).all()


def test_tied_and_non_finite_outputs_vote_for_no_class():
    model = Smoothed(nn.Flatten(), 0.0, 16, 0.001)
    inputs = torch.tensor([[0, 1], [1, 1], [torch.inf, 0], [torch.nan, 0]])[:, None, None]
    votes = model.count_votes(inputs, [torch.Generator()] * 4, 5)
    assert votes.tolist() == [[0, 5, 0], [0, 0, 5], [0, 0, 5], [0, 0, 5]]


def test_attacks_search_on_one_noisy_copy():
    model, inputs = create_halfspace(), create_inputs([0.2] * 2000)
    logits = get_search_model(model)(inputs).detach()
    assert (logits.mean(), logits.std()) == pytest.approx((0.2, SIGMA), abs=0.01)


def test_attack_and_certificate_bracket_the_exact_accuracy(project):
    """With two classes, smoothing a linear model does not move its boundary."""
    project.model[1].bias.data[2] = -1000
    project.labels = project.model(project.inputs).argmax(1).numpy()
    project.save_data()
    budget = {"norm": "l2", "eps": [0.05, 0.1]}
    rows = project.run(
        models=[project.model],
        defenses=["none", {"use": "smoothing", "sigma": 0.05}],
        attacks=[{"use": "pgd", "steps": 5, "relative_step_size": 0.5} | budget],
        certifiers=[{"use": "smoothing"} | budget],
    )
    assert set(rows["status"]) == {"ok"}
    assert "last defense is not smoothing" in (project.output_directory / "report.md").read_text()
    for eps in budget["eps"]:
        labels = {"defense": "smoothing", "eps": eps}
        exact, lowest = (project.compute_exact_accuracy("l2", eps + d) for d in (0, 0.003))
        assert lowest <= get_value(rows, attack="certified", **labels) <= exact < 1
        assert get_value(rows, attack="pgd", **labels) <= exact  # abstentions count as errors


def test_a_single_probability_votes_as_its_logit_does(project):
    linear = nn.Sequential(nn.Flatten(), nn.Linear(48, 1))
    linear[1].bias.data -= linear(project.inputs).mean().item()
    project.save_data(labels=(linear(project.inputs)[:, 0] > 0).long().numpy())
    rows = project.run(
        models=[{"use": linear, "label": "logit"}, nn.Sequential(linear, nn.Sigmoid())],
        defenses=[{"use": "smoothing", "sigma": 0.05, "votes": 16}],
        certifiers=[{"use": "smoothing", "norm": "l2", "eps": 0.05, "samples": 200}],
    )
    expected, actual = rows["value"].to_numpy().reshape(2, -1).tolist()
    assert actual == expected and 0 < actual[-1] < actual[0]


def test_training_with_noise_raises_the_certified_accuracy(project):
    rows = project.run(
        datasets=[{"use": "digits", "limit": 40}],
        models=["small-cnn"],
        train={"epochs": 8, "batch_size": 64, "lr": 1e-2},
        defenses=[
            {"use": "chain", "of": ["standard", {"use": "smoothing", "sigma": 0.5, "votes": 16}]},
            {"use": "smoothing-training", "sigma": 0.5, "votes": 16},
        ],
        certifiers=[{"use": "smoothing", "norm": "l2", "eps": 0.25, "samples": 500}],
    )
    without, with_noise = rows.query("attack == 'certified'")["value"]
    assert with_noise > max(without, 0.4)
