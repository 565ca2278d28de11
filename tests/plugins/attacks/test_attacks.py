"""The attacks against independent references: closed forms and peer libraries."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import ascend, magnitude, project, steepest
from harness_attacks.deepfool import deepfool
from harness_attacks.noise import uniform_noise
from harness_attacks.pgd import bim, fgsm, pgd
from support.helpers import create_eps, create_small_net, create_target

NORMS = ["linf", "l2"]


def create_binary_problem():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)).requires_grad_(False)
    inputs = 0.3 + 0.4 * torch.rand(16, 3, 4, 4)
    labels = model(inputs).argmax(1)
    normal = model[1].weight[1 - labels] - model[1].weight[labels]
    return model, inputs, labels, normal.view_as(inputs)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "attack", [fgsm, bim, lambda *a, **k: pgd(*a, **k, relative_step_size=0.5)]
)
def test_linear_model_reaches_the_closed_form_optimum(attack, norm):
    model, inputs, labels, normal = create_binary_problem()
    actual = attack(create_target(model, labels), inputs, create_eps(0.1, inputs), norm=norm)
    direction = normal.sign() if norm == "linf" else normal / magnitude(normal, "l2")
    torch.testing.assert_close(actual, inputs + 0.1 * direction, atol=1e-5, rtol=0)


@pytest.mark.parametrize("norm", NORMS)
def test_deepfool_finds_the_distance_to_a_linear_boundary(norm):
    model, inputs, labels, normal = create_binary_problem()
    actual = deepfool(create_target(model, labels), inputs, norm=norm, overshoot=0)
    margin = model(inputs).diff(dim=1).abs().flatten()
    distance = margin / magnitude(normal, "l1" if norm == "linf" else "l2").flatten()
    is_unclipped = ((actual > 0) & (actual < 1)).flatten(1).all(1)
    assert is_unclipped.sum() > 8
    sizes = magnitude(actual - inputs, norm).flatten()
    torch.testing.assert_close(sizes[is_unclipped], distance[is_unclipped], atol=2e-4, rtol=0)
    assert (model(actual).argmax(1) != labels).all()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("steps", [1, 5])
def test_few_default_steps_still_reach_eps(norm, steps):
    model, inputs, labels, normal = create_binary_problem()
    target, eps = create_target(model, labels), create_eps(0.1, inputs)
    actual = pgd(target, inputs, eps, norm=norm, steps=steps, random_start=False)
    torch.testing.assert_close(actual, inputs + eps * steepest(normal, norm))


@pytest.fixture
def problem():
    model, inputs = create_small_net(), torch.rand(12, 3, 8, 8)
    return model, inputs, model(inputs).argmax(1)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.2)])
@pytest.mark.parametrize(
    ("attack", "options", "peer_name", "peer_options"),
    [
        (fgsm, {}, "FastGradientAttack", {}),
        (bim, {}, "BasicIterativeAttack", {}),
        (pgd, {"random_start": False}, "ProjectedGradientDescentAttack", {"random_start": False}),
    ],
)
def test_matches_foolbox(problem, norm, eps, attack, options, peer_name, peer_options):
    foolbox = pytest.importorskip("foolbox")
    model, inputs, labels = problem
    peer = getattr(foolbox.attacks, norm.capitalize() + peer_name)(**peer_options)
    expected = peer.run(foolbox.PyTorchModel(model, (0, 1), "cpu"), inputs, labels, epsilon=eps)
    actual = attack(
        create_target(model, labels), inputs, create_eps(eps, inputs), norm=norm, **options
    )
    assert_same_or_stronger(actual, expected, model, labels)


def assert_same_or_stronger(actual, expected, model, labels):
    """Peers return their last iterate and the harness its best. They are nearly always equal."""
    is_equal = (actual - expected).flatten(1).abs().amax(1) < 1e-5
    loss = create_target(model, labels).loss
    assert is_equal.float().mean() >= 0.5
    assert (is_equal | (loss(actual) >= loss(expected) - 1e-6)).all()


@pytest.mark.parametrize("norm", NORMS)
def test_deepfool_matches_foolbox(problem, norm):
    foolbox = pytest.importorskip("foolbox")
    model, inputs, labels = problem
    peer = getattr(foolbox.attacks, f"{norm.capitalize()}DeepFoolAttack")()
    expected = peer.run(foolbox.PyTorchModel(model, (0, 1), "cpu"), inputs, labels)
    actual = deepfool(create_target(model, labels, batch_size=5), inputs, norm=norm)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_matches_torchattacks(problem):
    torchattacks = pytest.importorskip("torchattacks")
    model, inputs, labels = problem
    target, eps = create_target(model, labels), create_eps(0.02, inputs)
    pairs = [
        (fgsm(target, inputs, eps, norm="linf"), torchattacks.FGSM(model, 0.02)),
        (bim(target, inputs, eps, norm="linf"), torchattacks.BIM(model, 0.02, 0.004, 10)),
        (bim(target, inputs, eps, norm="l2"), torchattacks.PGDL2(model, 0.02, 0.004, 10, False)),
    ]
    for actual, peer in pairs:
        assert_same_or_stronger(actual, peer(inputs, labels), model, labels)


@pytest.mark.parametrize("norm", NORMS)
def test_uniform_noise_has_norm_eps_and_needs_no_pass(problem, norm):
    model, inputs, labels = problem
    inputs, target = 0.25 + inputs / 2, create_target(model, labels)
    delta = uniform_noise(target, inputs, create_eps(0.1, inputs), norm=norm) - inputs
    torch.testing.assert_close(magnitude(delta, norm), create_eps(0.1, inputs))
    assert abs(delta.mean()) < 0.1 * delta.std()
    assert not target.passes.any()


def test_random_starts_are_uniform_in_the_ball():
    clean = torch.full((4000, 1, 1, 2), 0.5)
    target = create_target(None, torch.zeros(4000))
    radii = magnitude(target.random_start(clean, create_eps(0.2, clean), "l2") - clean, "l2")
    assert (radii < 0.1).float().mean() == pytest.approx(0.25, abs=0.02)
    offsets = target.random_start(clean, create_eps(0.2, clean), "linf") - clean
    assert offsets.std() == pytest.approx(0.2 / 3**0.5, rel=0.03)


class PeakedLoss(nn.Module):
    """Always predicts class 0, with the highest loss at a mean pixel value of 0.53."""

    def forward(self, inputs):
        logit = 1 + 10 * (inputs.flatten(1).mean(1) - 0.53).abs()
        return torch.stack([logit, torch.zeros_like(logit)], 1)


def test_ascend_returns_the_best_iterate():
    inputs = torch.full((1, 1, 2, 2), 0.5)
    target = create_target(PeakedLoss(), torch.tensor([0]))
    actual = ascend(target, inputs, create_eps(0.2, inputs), norm="linf", steps=2, step_size=0.04)
    torch.testing.assert_close(actual.inputs, inputs + 0.04)


def test_only_misclassified_rows_stop_early(problem):
    model, inputs, labels = problem
    eps = torch.tensor([1e-5, 0.3] * 6).view(-1, 1, 1, 1)
    early, full = create_target(model, labels, stops_early=True), create_target(model, labels)
    exact = {"norm": "linf", "reuse_gradients": False}
    is_adversarial = [
        model(pgd(target, inputs, eps, **exact)).argmax(1) != labels for target in (early, full)
    ]
    assert is_adversarial[0].tolist() == is_adversarial[1].tolist() == [False, True] * 6
    assert (full.passes[:, 1] == 40).all()
    assert (early.passes[::2, 1] == 40).all()
    assert (early.passes[1::2, 1] < 20).all()


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.002), ("l2", 0.02)])
def test_reused_gradients_gain_as_much_loss_in_fewer_passes(problem, norm, eps):
    model, inputs, labels = problem

    def run_pgd(reuse, stops_early=True):
        target = create_target(model, labels, stops_early=stops_early)
        actual = pgd(target, inputs, create_eps(eps, inputs), norm=norm, reuse_gradients=reuse)
        return target.passes[:, 1], target.loss(actual) - target.loss(inputs), target.fooled(actual)

    (reuse_passes, gain, fooled), (exact_passes, exact_gain, exact_fooled) = map(
        run_pgd, (True, False)
    )
    assert fooled.equal(exact_fooled)
    assert not fooled.all()
    assert (gain >= 0.999 * exact_gain)[~fooled].all()
    assert (reuse_passes < exact_passes / 3)[~fooled].all()
    assert (run_pgd(True, stops_early=False)[0] == exact_passes.max()).all()


@pytest.mark.parametrize("activation", [lambda x: (500 * x).sin(), lambda x: x.round()])
def test_oscillating_or_zero_gradient_is_never_reused(activation):
    def model(inputs):
        return nn.functional.pad(activation(inputs).flatten(1).mean(1, keepdim=True) - 5, (1, 0))

    inputs, target = torch.rand(4, 3, 8, 8), create_target(model, torch.zeros(4), stops_early=True)
    pgd(target, inputs, create_eps(0.1, inputs), norm="linf")
    assert (target.passes[:, 1] == 40).all()


@given(st.integers(0, 1000), st.sampled_from(NORMS), st.integers(1, 9), st.booleans())
def test_row_is_independent_of_other_rows(seed, norm, batch_size, stops_early):
    torch.manual_seed(seed)
    model, inputs = create_small_net().double(), torch.rand(8, 3, 8, 8).double()
    eps = torch.rand(8, 1, 1, 1).double() * (0.05 if norm == "linf" else 0.5)
    target = create_target(
        model, model(inputs).argmax(1), batch_size=batch_size, stops_early=stops_early
    )
    expected = pgd(target, inputs, eps, norm=norm, steps=6, restarts=2)
    rows = torch.randperm(8)[:3]
    actual = pgd(target.take(rows), inputs[rows], eps[rows], norm=norm, steps=6, restarts=2)
    torch.testing.assert_close(actual, expected[rows])


@given(st.integers(0, 1000), st.sampled_from(NORMS), st.floats(0, 1), st.sampled_from([(), (2,)]))
def test_projection_bounds_each_view_and_changes_nothing_inside(seed, norm, size, views):
    torch.manual_seed(seed)
    clean = torch.rand(3, *views, 3, 4, 4)
    eps = create_eps(size, clean)
    projected = project(clean + torch.randn_like(clean), clean, eps, norm)
    assert (magnitude(projected - clean, norm) <= size + 1e-6).all()
    assert 0 <= projected.min() <= projected.max() <= 1
    torch.testing.assert_close(project(projected, clean, eps, norm), projected)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_l2_direction_is_scale_invariant(scale):
    gradient = torch.randn(2, 1, 4, 4)
    expected = gradient / magnitude(gradient, "l2")
    torch.testing.assert_close(steepest(gradient * scale, "l2"), expected)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("fill", [0, torch.nan])
def test_zero_or_nan_gradient_gives_no_step(norm, fill):
    assert not steepest(torch.full((1, 1, 2, 2), fill, dtype=torch.float32), norm).any()
