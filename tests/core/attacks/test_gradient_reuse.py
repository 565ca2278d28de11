"""Gradient reuse, against PGD with a gradient for every step."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import project, steepest, step_inputs
from harness.attacks import gradient_reuse
from harness.attacks.gradient_reuse import merge_steps
from harness_attacks.pgd import pgd
from support.helpers import create_eps, create_small_net, create_target

NORMS = ["linf", "l2"]


@given(st.integers(0, 1000), st.sampled_from(NORMS), st.floats(0.01, 2), st.floats(0, 1))
def test_merged_steps_equal_single_steps(seed, norm, relative_size, radius):
    torch.manual_seed(seed)
    clean, gradient, noise = torch.rand(3, 8, 2, 3, 4, 4).double()
    eps = torch.full((8, 1, 1, 1, 1), 0.3 if norm == "linf" else 0.01).double()
    clean = clean if norm == "linf" else 0.4 + clean / 5
    start = project(clean + radius * eps * steepest(noise - 0.5, norm), clean, eps, norm)
    gradient, size, iterates = gradient - 0.5, relative_size * eps, [start]
    for _ in range(8):
        iterates.append(
            project(step_inputs(iterates[-1], gradient, size, eps, norm), clean, eps, norm)
        )
    counts = torch.arange(1, 9)
    merged = merge_steps(start, clean, steepest(gradient, norm), size, counts, eps, norm)
    expected = torch.stack(iterates)[counts, counts - 1]
    torch.testing.assert_close(project(merged, clean, eps, norm), expected)


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.002), ("l2", 0.05)])
def test_without_a_margin_no_loss_is_forfeited(norm, eps, is_binary):
    torch.manual_seed(0)
    model, inputs = create_small_net().double(), torch.rand(16, 3, 8, 8).double()
    inputs = inputs.round() if is_binary else inputs
    labels, results = model(inputs).argmax(1), []
    for reuse in (True, False):
        target = create_target(model, labels, stops_early=True)
        target = target.with_task(replace(target.task, margin=None))
        result = pgd(target, inputs, create_eps(eps, inputs), norm=norm, reuse_gradients=reuse)
        results.append((target.passes[:, 1].sum(), target.loss(result) - target.loss(inputs)))
    (passes, gain), (exact_passes, exact_gain) = results
    assert passes < exact_passes / 2
    assert gain.sum() >= 0.999 * exact_gain.sum()


@pytest.mark.parametrize("output", ["logits", "probabilities", "saturated"])
@pytest.mark.parametrize("norm", NORMS)
def test_a_sample_is_broken_at_the_smallest_eps_that_breaks_it_without_reuse(
    monkeypatch, norm, output
):
    torch.manual_seed(0)
    model, inputs = create_small_net().double(), torch.rand(32, 3, 8, 8).double()
    if output == "saturated":
        model[-1].weight *= 1000
    model = model if output == "logits" else torch.nn.Sequential(model, torch.nn.Softmax(1))
    labels = model(inputs).argmax(1)

    def find_broken(eps, reuse):
        target = create_target(model, labels, stops_early=True)
        result = pgd(target, inputs, eps.view(-1, 1, 1, 1), norm=norm, reuse_gradients=reuse)
        return model(result).argmax(1) != labels

    low, high = torch.zeros(32).double(), torch.full((32,), 0.5 if norm == "linf" else 4).double()
    for _ in range(13):
        is_broken = find_broken(middle := (low + high) / 2, reuse=False)
        low, high = low.where(is_broken, middle), middle.where(is_broken, high)
    expected = find_broken(high, reuse=False)
    assert expected.sum() > 16
    assert find_broken(high, reuse=True)[expected].all()
    if output == "logits":  # some of them depend on the repeated ascent
        monkeypatch.setattr(gradient_reuse, "_MAX_LOST_GAIN", 0)
        assert not find_broken(high, reuse=True)[expected].all()


def count_gradients(model, norm, **options):
    inputs = torch.rand(8, 3, 8, 8)
    target = create_target(model, torch.zeros(8, dtype=torch.long), stops_early=True)
    pgd(target, inputs, create_eps(0.1 if norm == "linf" else 1, inputs), norm=norm, **options)
    return float(target.passes[:, 1].mean())


def compute_linear_logits(inputs):
    """Class 0 wins by a wide margin, and the gradient has a constant direction."""
    return torch.nn.functional.pad(inputs.flatten(1).mean(1, keepdim=True) - 3, (1, 0))


@pytest.mark.parametrize("norm", NORMS)
def test_a_stable_gradient_is_rarely_reused_if_the_loss_jumps(norm):
    def compute_quantized_logits(inputs):
        return compute_linear_logits(inputs + ((3 * inputs).round() / 3 - inputs).detach())

    assert count_gradients(compute_linear_logits, norm, steps=40) < 12
    assert count_gradients(compute_quantized_logits, norm, steps=40) > 33


@pytest.mark.parametrize("norm", NORMS)
def test_long_steps_each_get_a_gradient(norm):
    assert count_gradients(compute_linear_logits, norm, steps=20, relative_step_size=0.25) == 20


def test_an_objective_receives_all_rows_in_every_step():
    inputs, row_counts = torch.rand(2, 3, 8, 8), []
    frequencies = torch.tensor([0.1, 500]).view(-1, 1, 1, 1)  # only the first gradient is stable

    def compute_objective(perturbed):
        row_counts.append(len(perturbed))
        return (frequencies * perturbed).sin().flatten(1).mean(1)

    target = create_target(compute_linear_logits, torch.zeros(2).long(), stops_early=True)
    pgd(target.with_objective(compute_objective), inputs, create_eps(0.1, inputs), norm="linf")
    assert row_counts == [2] * 41
