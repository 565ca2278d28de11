"""End-to-end runs: which attack outputs the evaluator accepts, and how it scores them."""

import numpy as np
import pytest
import torch
from torch import nn

from harness import Metric, random_like
from support.helpers import get_value, select_rows

EPS = {"linf": [0.005, 0.02], "l2": [0.03, 0.1]}
ALL_ATTACKS = ["fgsm", "bim", "pgd", "uniform-noise", "deepfool"]


def test_the_worst_case_is_the_true_robust_accuracy_of_a_linear_model(project):
    rows = project.run(attacks=[{"use": name, "eps": EPS} for name in ALL_ATTACKS])
    assert get_value(rows, attack="none") == 0.9
    for norm, sizes in EPS.items():
        for eps in sizes:
            expected = project.compute_exact_accuracy(norm, eps)
            assert 0.2 < expected < 0.9
            assert get_value(rows, attack="worst-case", norm=norm, eps=eps) == expected
            assert select_rows(rows, norm=norm, eps=eps)["value"].min() == expected


def test_budget_zero_equals_clean(project):
    rows = project.run(attacks=[{"use": a, "norm": ["linf", "l2"], "eps": 0} for a in ALL_ATTACKS])
    assert len(rows) == 13
    assert set(rows["value"]) == {0.9}


def test_a_cell_does_not_depend_on_batch_size_or_other_budgets(project):
    def run_grid(out, eps, batch_size):
        attacks = [{"use": name, "eps": eps} for name in ALL_ATTACKS]
        metrics = ["accuracy", "perturbation-size", "passes"]
        rows = project.run(out=out, batch_size=batch_size, attacks=attacks, metrics=metrics)
        return rows[(rows["eps"] == 0.02) & (rows["attack"] != "worst-case")]["value"]

    expected = run_grid("a", 0.02, 256)
    for batch_size in (1, 7):
        actual = run_grid(f"b{batch_size}", [0.01, 0.02], batch_size)
        np.testing.assert_allclose(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (
            lambda target, x, eps: x + 2 * eps,
            "exceeds eps: linf norm of the perturbation is 0.02, eps=0.01",
        ),
        (lambda target, x, eps: x.add_(2 * eps), "exceeds eps"),
        (lambda target, x, eps: x + eps.mul_(2), "exceeds eps"),
        (lambda target, x, eps: x + 1, "is outside [0, 1]"),
        (lambda target, x, eps: x * torch.nan, "NaN"),
        (lambda target, x, eps: x[:1], "returned the shape"),
        (lambda target, x, eps: None, "returned NoneType"),
        (
            lambda target, x, eps: 1 / 0,
            "ZeroDivisionError: division by zero (test_evaluator.py, line",
        ),
    ],
)
def test_a_violation_fails_its_cell_and_the_worst_case_only(project, attack, message):
    attacks = [{"use": attack, "label": "bad", "eps": 0.01}, {"use": "fgsm", "eps": [0.005, 0.02]}]
    rows = project.run(attacks=attacks)
    [row] = select_rows(rows, attack="bad").itertuples()
    assert row.status == "failed"
    assert np.isnan(row.value)
    assert message in row.error
    assert set(select_rows(rows, attack="fgsm")["status"]) == {"ok"}
    assert select_rows(rows, attack="worst-case")["status"].tolist() == ["ok", "failed", "failed"]


def test_violation_at_one_eps_fails_only_that_cell(project):
    attack = {"use": lambda target, x, eps: x + 0.01, "label": "fixed", "eps": [0.005, 0.02]}
    assert select_rows(project.run(attacks=[attack]), attack="fixed")["status"].tolist() == [
        "failed",
        "ok",
    ]


class CustomForward(nn.Module):
    def __init__(self, model, body):
        super().__init__()
        self.model, self.body = model, body
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        return self.body(self, inputs)


def run_with_forward(project, body, **sections):
    sections.setdefault("attacks", [{"use": "pgd", "eps": 0.02}])
    return project.run(models=[CustomForward(project.model, body)], **sections)


def test_nan_on_a_clean_input_fails_with_the_sample(project):
    rows = run_with_forward(project, lambda net, x: net.model(x) * torch.nan)
    assert set(rows["status"]) == {"failed"}
    assert "NaN or infinite on the clean sample 0" in rows["error"][0]


def test_nan_on_a_perturbed_input_is_the_worst_outcome(project):
    def return_nan_unless_8_bit(net, x):
        is_unquantized = ((x * 255).round() - x * 255).flatten(1).abs().amax(1, keepdim=True) > 1e-3
        return net.model(x) * torch.where(is_unquantized, torch.nan, 1)

    def confidence():
        return Metric(measure=lambda o: o.output.softmax(1).amax(1), better="higher")

    attacks = [{"use": "pgd", "eps": 0.001}]
    rows = run_with_forward(
        project, return_nan_unless_8_bit, attacks=attacks, metrics=["accuracy", confidence]
    )
    assert get_value(rows, attack="pgd") == 0
    assert 0 < get_value(rows, "confidence", attack="pgd") <= 0.1  # 4 samples are not attacked


def test_constant_model_has_zero_accuracy(project):
    assert get_value(run_with_forward(project, lambda net, x: 0 * net.model(x)), attack="none") == 0


def test_a_model_without_gradient_is_flagged(project):
    rows = run_with_forward(project, lambda net, x: net.model(x).detach())
    assert get_value(rows, attack="none") == 0.9
    assert "dead-gradients" in select_rows(rows, attack="pgd")["flags"].item()


def test_model_that_mutates_its_state_fails(project):
    rows = run_with_forward(project, lambda net, x: net.model(x) + 0 * net.calls.add_(1))
    assert "changed during the cell" in rows["error"][0]


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: net.model(x).softmax(1),
        lambda net, x: net.model(x.sub_(0.5).add_(0.5)),
        lambda net, x: net.model(x) * 1e-6,
    ],
    ids=["probabilities", "in place", "tiny logits"],
)
def test_attack_succeeds_on_probabilities_in_place_ops_and_small_logits(project, body):
    rows = run_with_forward(project, body, attacks=[{"use": "bim", "eps": 0.1}])
    assert get_value(rows, attack="bim") == project.compute_exact_accuracy("linf", 0.1) == 0


def test_model_that_mixes_samples_is_independent_of_batch_size(project):
    def center_batch(net, x):
        return net.model(x - x.mean(0) + 0.5) + net.model(x)

    values = [
        run_with_forward(project, center_batch, batch_size=n)["value"].tolist() for n in (1, 40)
    ]
    assert values[0] == values[1]


def test_a_random_model_is_scored_by_its_mean_and_attacked_with_eot(project):
    def add_noise(net, x):
        return net.model(x + 0.05 * random_like(x, "normal"))

    attacks = [{"use": "bim", "eps": 0.02}]
    runs = [
        run_with_forward(
            project, add_noise, attacks=attacks, metrics=["accuracy", "passes"], batch_size=n
        )
        for n in (7, 40)
    ]
    assert runs[0]["value"].tolist() == runs[1]["value"].tolist()
    logit_samples = [
        project.model(project.inputs + 0.05 * torch.randn(40, 3, 4, 4)) for _ in range(500)
    ]
    expected = (torch.stack(logit_samples).argmax(2).numpy() == project.labels).mean()
    assert get_value(runs[0], attack="none") == pytest.approx(expected, abs=0.03)
    assert get_value(runs[0], attack="bim") < expected - 0.15
    assert get_value(runs[0], "passes-backward", attack="bim") == 40 * 10 * 10


def test_module_instance_is_not_modified(project):
    model = nn.Sequential(project.model, nn.BatchNorm1d(3), nn.Dropout()).requires_grad_(True)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state = torch.get_rng_state()
    rows = project.run(models=[model], attacks=[{"use": "pgd", "eps": 0.02}])
    assert get_value(rows, attack="none") == 0.9
    torch.testing.assert_close(model.state_dict(), before)
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)


def test_attack_metrics_have_the_expected_values(project):
    attacks = [{"use": name, "eps": 0.02} for name in ("fgsm", "deepfool")]
    metrics = ["accuracy", "success-rate", "perturbation-size", "passes", "seconds", "latency"]
    rows = project.run(attacks=attacks, metrics=metrics)
    fgsm = select_rows(rows, attack="fgsm")
    assert get_value(fgsm, "success-rate") == pytest.approx(1 - get_value(fgsm) / 0.9)
    assert select_rows(fgsm, metric="success-rate")["n"].item() == 36
    assert get_value(fgsm, "perturbation-size") == pytest.approx(0.02, rel=1e-4)
    assert get_value(fgsm, "passes") == get_value(fgsm, "passes-backward") == 36
    assert get_value(fgsm, "seconds") > 0
    assert 0 < get_value(rows, "latency") <= get_value(rows, "latency-p95")
    median = get_value(rows, "perturbation-size-minimal") / 1.02
    assert project.compute_exact_accuracy("linf", median) == pytest.approx(0.45, abs=0.026)


def test_precision_is_part_of_a_cells_key(project):
    project.run(attacks=[{"use": "bim", "eps": 0.02}])
    attacks = [{"use": "bim", "eps": 0.02, "precision": "bfloat16"}]
    assert project.run(attacks=attacks, dry_run=True)["status"].tolist() == ["done", "to run"]
    project.run(attacks=attacks)
    assert project.run(attacks=attacks, dry_run=True)["status"].tolist() == ["done", "done"]
