"""The L1 and L0 threat models, against solvers, enumeration and closed forms."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import harness
from harness import attack, magnitude, project
from harness.testing import check_attack, check_threat_model
from harness.threat_models.lp import round_to_8_bits
from support.helpers import create_eps, get_value, select_rows


def sample_problem(seed, shape):
    generator = torch.Generator().manual_seed(seed)
    clean = (1.4 * torch.rand(shape, generator=generator) - 0.2).clamp(0, 1)
    return clean + torch.randn(shape, generator=generator), clean


@given(st.integers(0, 10**6), st.floats(0.01, 6))
def test_the_l1_projection_equals_a_quadratic_program(seed, eps):
    inputs, clean = sample_problem(seed, (1, 2, 2, 2))
    delta, origin = (inputs - clean).flatten().double().numpy(), clean.flatten().double().numpy()
    result = minimize(
        lambda parts: ((parts[:8] - parts[8:] - delta) ** 2).sum(),
        np.zeros(16),
        method="SLSQP",
        bounds=[(0, limit) for limit in (*(1 - origin), *origin)],
        constraints={"type": "ineq", "fun": lambda parts: eps - parts.sum()},
        tol=1e-12,
    ).x
    actual = project(inputs, clean, create_eps(eps, clean), "l1") - clean
    np.testing.assert_allclose(actual.flatten(), result[:8] - result[8:], atol=1e-4)


@given(st.integers(0, 10**6), st.integers(0, 7))
def test_the_l0_projection_is_the_nearest_of_all_supports(seed, eps):
    inputs, clean = sample_problem(seed, (1, 3, 2, 3))
    masks = torch.tensor([m for m in itertools.product((0, 1), repeat=6) if sum(m) <= eps]) > 0
    candidates = inputs.clamp(0, 1).where(masks.view(-1, 1, 2, 3), clean)
    actual = project(inputs, clean, create_eps(eps, clean), "l0")
    assert magnitude(actual - clean, "l0") <= eps
    assert (actual - inputs).norm() <= magnitude(candidates - inputs, "l2").min() + 1e-6


@given(st.integers(0, 10**6), st.sampled_from(["l1", "l0"]))
def test_rounding_to_8_bits_stays_within_eps(seed, norm):
    inputs, clean = sample_problem(seed, (2, 3, 4, 4))
    clean, eps = (clean * 255).round() / 255, create_eps(3, clean)
    projected = project(inputs, clean, eps, norm)
    rounded = round_to_8_bits(projected, clean, eps, norm)
    assert (rounded * 255 - (rounded * 255).round()).abs().max() < 1e-4
    assert (rounded - projected).abs().max() <= 1 / 255
    assert (magnitude(rounded - clean, norm) <= 3 + 1e-5).all()


def compute_exact_accuracy(project, norm, eps):
    """A linear margin is maximized greedily: by the best pixels in L0, and by values in L1."""
    weight, labels = project.model[1].weight, torch.from_numpy(project.labels)
    slopes, logits = weight[None] - weight[labels][:, None], project.model(project.inputs)
    ranges = ((slopes > 0).float() - project.inputs.flatten(1)[:, None]).abs()
    if norm == "l0":
        gains = (slopes.abs() * ranges).unflatten(2, (3, 16)).sum(2).topk(eps).values.sum(2)
    else:
        sizes, order = slopes.abs().sort(descending=True)
        spent = ranges.gather(2, order).cumsum(2).clamp_max(eps)
        gains = (sizes * spent.diff(prepend=torch.zeros(40, 3, 1))).sum(2)
    margins = logits - logits.gather(1, labels[:, None]) + gains
    return float((margins.scatter(1, labels[:, None], -1).amax(1) < 0).double().mean())


@pytest.mark.parametrize(("norm", "budgets"), [("l1", [0.1, 0.3, 0.7]), ("l0", [1, 2])])
def test_attacks_find_the_exact_accuracy_of_a_linear_model(project, norm, budgets):
    project.model[1].bias[0] += 3 * (norm == "l0")  # or one pixel would break every sample
    project.labels = project.model(project.inputs).argmax(1).numpy()
    project.save_data()
    attacks = [{"use": name, "norm": norm, "eps": budgets} for name in ("auto", "fmn", "pgd")]
    rows = project.run(models=[{"use": project.model}], attacks=attacks)
    expected = [compute_exact_accuracy(project, norm, eps) for eps in budgets]
    assert 0 < expected[0] < 1
    for eps, accuracy in zip(budgets, expected, strict=True):
        assert get_value(rows, attack="auto", eps=eps) == pytest.approx(accuracy)
        assert accuracy - 1e-9 <= get_value(rows, attack="fmn", eps=eps) <= accuracy + 0.051
        assert accuracy - 1e-9 <= get_value(rows, attack="pgd", eps=eps) <= accuracy + 0.2


@pytest.mark.parametrize(("norm", "eps"), [("l1", 2), ("l0", 2)])
def test_the_built_in_threat_models_and_their_attacks_conform(norm, eps):
    check_threat_model(norm, eps=eps)
    check_attack({"use": "uniform-noise", "norm": norm})


@pytest.mark.parametrize(("norm", "eps"), [("l1", 0.04), ("l0", 15)])
def test_the_evaluator_rejects_a_small_change_to_every_pixel(project, norm, eps):
    shift = attack(norms=[norm])(lambda target, inputs, eps: inputs + 0.001)
    rows = project.run(attacks=[{"use": shift, "label": "shift", "norm": norm, "eps": eps}])
    assert f"{norm} norm of the perturbation" in select_rows(rows, attack="shift")["error"].item()


def test_each_norm_has_its_own_worst_case_and_skips_other_attacks(project):
    budgets = {"linf": 0.001, "L_1": 5}
    rows = project.run(attacks=[{"use": name, "eps": budgets} for name in ("pgd", "fgsm")])
    assert set(select_rows(rows, norm="l1")["attack"]) == {"pgd", "worst-case"}
    assert get_value(rows, attack="worst-case", norm="l1") == 0
    assert get_value(rows, attack="worst-case", norm="linf") > 0.8


@pytest.mark.parametrize(
    ("section", "entry", "message"),
    [
        ("attacks", {"use": "pgd", "norm": "l0", "eps": 1.5}, "must be an integer"),
        ("attacks", {"use": "pgd", "norm": "l3", "eps": 1}, "choose from: linf, l2, l1, l0"),
        ("attacks", {"use": "square", "norm": "l1", "eps": 1}, "does not support the norm l1"),
        ("attacks", {"use": "foolbox", "name": "L1FMNAttack", "eps": 0.1}, "give it 'norm: l1'"),
        ("attacks", {"use": "torchattacks", "name": "OnePixel", "eps": 0.1}, "give it 'norm: l0'"),
        ("certifiers", {"use": "ibp", "norm": "l1", "eps": 1}, "does not support the norm l1"),
        ("defenses", {"use": "trades", "norm": "l1", "eps": 1}, "is in linf or l2"),
    ],
)
def test_an_unsupported_combination_is_rejected(project, section, entry, message):
    with pytest.raises(harness.BadInput, match=message):
        project.run(**{section: [entry]})


@pytest.mark.parametrize("norm", ["l1", "l0"])
@pytest.mark.parametrize("defense", ["gaussian-noise", "bit-depth"])
def test_auto_and_a_bridge_work_through_a_defense(project, norm, defense):
    bridge = {"use": "foolbox", "name": f"{norm.upper()}FMNAttack", "steps": 3}
    attacks = [entry | {"norm": norm, "eps": 6} for entry in ({"use": "auto"}, bridge)]
    rows = project.run(defenses=[defense], attacks=attacks)
    assert set(rows["status"]) == {"ok"}
    assert get_value(rows, attack="auto") < 0.02
