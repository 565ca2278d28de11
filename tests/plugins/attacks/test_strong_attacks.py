"""auto, APGD, Square, FMN and momentum, against closed forms and peers."""

import pytest
import torch
from torch import nn

from harness import magnitude
from harness_attacks.apgd import apgd
from harness_attacks.auto import auto
from harness_attacks.fmn import fmn
from harness_attacks.pgd import bim
from harness_attacks.square import square
from support.helpers import create_eps, create_small_net, create_target, get_value

NORMS = ["linf", "l2"]


@pytest.mark.parametrize(
    "attack", [{"use": "auto"}, {"use": "apgd", "loss": "targeted"}, {"use": "fmn"}]
)
def test_attack_finds_the_exact_robust_accuracy_of_a_linear_model(project, attack):
    eps = {"linf": [0.01, 0.02, 0.04], "l2": [0.05, 0.1, 0.2]}
    rows = project.run(attacks=[attack | {"eps": eps}])
    for norm, sizes in eps.items():
        for size in sizes:
            actual = get_value(rows, attack=attack["use"], norm=norm, eps=size)
            assert actual == pytest.approx(project.compute_exact_accuracy(norm, size))


@pytest.mark.parametrize("norm", NORMS)
def test_fmn_finds_the_distance_to_the_nearest_linear_boundary(norm):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 6)).requires_grad_(False)
    images = torch.rand(30, 3, 8, 8) / 5 + 0.4
    logits, weight = model(images), model[1].weight
    labels = logits.argmax(1)
    dual_norms = (weight[None] - weight[labels][:, None]).norm(1 if norm == "linf" else 2, dim=2)
    radii = ((logits.amax(1, True) - logits) / dual_norms).nan_to_num(torch.inf).amin(1)
    actual = fmn(create_target(model, labels, stops_early=True), images, norm=norm)
    assert (model(actual).argmax(1) != labels).all()
    sizes = magnitude(actual - images, norm).flatten()
    torch.testing.assert_close(sizes, radii, rtol=0.01, atol=3e-4)


@pytest.fixture
def problem():
    model, images = create_small_net(), torch.rand(40, 3, 8, 8)
    model[0].weight *= 6
    model[3].bias -= model(images).mean(0)
    return model, images, model(images).argmax(1)


def compute_margins(model, images, labels):
    return create_target(model, labels).on_margin().evaluate(images, gradient=False).loss


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 0.5)])
@pytest.mark.parametrize("loss", ["ce", "dlr"])
def test_apgd_matches_the_margin_gain_of_autoattack(problem, norm, eps, loss):
    peer = pytest.importorskip("pyautoattack.autopgd_base")
    model, images, labels = problem
    peer_attack = peer.APGDAttack(
        model, n_iter=100, norm=norm.capitalize(), eps=eps, loss=loss, seed=0
    )
    expected = peer_attack.perturb(images, labels, best_loss=True)
    actual = apgd(
        create_target(model, labels), images, create_eps(eps, images), norm=norm, loss=loss
    )
    clean_margins = compute_margins(model, images, labels)
    actual_gain, expected_gain = (
        compute_margins(model, x, labels).clamp_max(0.5) - clean_margins for x in (actual, expected)
    )
    assert float(actual_gain.mean()) == pytest.approx(float(expected_gain.mean()), rel=0.03)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.12)])
def test_square_matches_the_success_rate_of_autoattack_without_gradients(problem, norm, eps):
    peer = pytest.importorskip("pyautoattack.square")
    model, images = problem[0], torch.rand(200, 3, 8, 8)
    labels = model(images).argmax(1)
    options = {"norm": norm.capitalize(), "eps": eps, "n_queries": 300, "seed": 0}
    expected = peer.SquareAttack(model, **options).perturb(images, labels)
    target = create_target(model, labels, stops_early=True)
    actual = square(target, images, create_eps(eps, images), norm=norm, queries=300)
    actual_rate, expected_rate = (
        (model(x).argmax(1) != labels).float().mean() for x in (actual, expected)
    )
    assert 0.2 < expected_rate < 0.9
    assert actual_rate >= expected_rate - 0.03
    assert magnitude(actual - images, norm).max() <= eps * 1.0001
    assert target.passes[:, :2].amax(0).tolist() == [300, 0]


def test_momentum_matches_torchattacks(problem):
    torchattacks = pytest.importorskip("torchattacks")
    model, images, labels = problem
    expected = torchattacks.MIFGSM(model, 0.02, 0.004, 10, decay=1)(images, labels)
    actual = bim(
        create_target(model, labels), images, create_eps(0.02, images), norm="linf", momentum=1
    )
    assert ((actual - expected).abs() < 1e-6).float().mean() > 0.999


@pytest.mark.parametrize("attack", [auto, apgd, square])
def test_row_is_independent_of_other_rows(problem, attack):
    model, images, labels = problem[0].double(), problem[1].double(), problem[2]
    options = {"norm": "linf"} | ({"queries": 50} if attack is square else {})
    eps, rows = create_eps(0.01, images).double(), torch.tensor([7, 3, 20])
    target = create_target(model, labels, stops_early=True)
    expected = attack(target, images, eps, **options)
    torch.testing.assert_close(
        attack(target.take(rows), images[rows], eps[rows], **options), expected[rows]
    )


def test_auto_falls_back_on_queries_for_a_model_outside_torch(project):
    class NumpyModel(nn.Module):
        def forward(self, images):
            weight, bias = (p.numpy() for p in project.model.parameters())
            return torch.from_numpy(images.detach().flatten(1).numpy() @ weight.T + bias)

    rows = project.run(models=[NumpyModel()], attacks=[{"use": "auto", "eps": 0.02}])
    assert get_value(rows, attack="auto") == pytest.approx(
        project.compute_exact_accuracy("linf", 0.02)
    )
