"""A search in 16 bits, emulated where the CPU has no bfloat16."""

import json

import pytest
import torch
from torch import nn

import harness
from harness.acceleration import comparison, compilation, mixed_precision, search_passes
from harness.acceleration.comparison import compute_response
from harness_attacks.pgd import pgd
from support.helpers import create_small_net, get_value


@pytest.fixture(autouse=True)
def emulate_bfloat16(monkeypatch):
    monkeypatch.setattr(mixed_precision, "select_dtype", lambda device: torch.bfloat16)


def list_optimizations(project):
    paths = (project.output_directory / "store/cells").glob("*.json")
    return {name for p in paths for name in json.loads(p.read_text()).get("optimizations", [])}


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_auto_still_finds_the_exact_accuracy_of_a_linear_model(project, norm):
    budgets = [step * (0.004 if norm == "linf" else 0.02) for step in range(2, 13, 3)]
    rows = project.run(attacks=[{"use": "auto", "eps": {norm: budgets}, "precision": "mixed"}])
    assert "mixed-precision" in list_optimizations(project)
    for eps in budgets:
        expected = project.compute_exact_accuracy(norm, eps)
        assert get_value(rows, attack="auto", eps=eps) == pytest.approx(expected)


def test_a_tf32_search_is_checked_like_a_16_bit_one(project, monkeypatch):
    tf32_pass = search_passes.SearchPass(uses_tf32=True)
    monkeypatch.setattr(search_passes, "create_tf32_pass", lambda device: tf32_pass)
    rows = project.run(attacks=[{"use": "auto", "eps": 0.02}])
    assert "tf32" in list_optimizations(project)
    assert get_value(rows, attack="auto") == pytest.approx(
        project.compute_exact_accuracy("linf", 0.02)
    )


def test_a_short_attack_stays_in_float32_by_default(project):
    project.run(attacks=[{"use": "pgd", "eps": 0.02}])
    assert "mixed-precision" not in list_optimizations(project)


class Distorted(nn.Module):
    """Under autocast, the first logit is off by `bias` wherever a pixel is off the 8-bit grid, so
    the clean probe does not show it."""

    def __init__(self, network, bias):
        super().__init__()
        self.network, self.bias = network, bias

    def forward(self, inputs):
        logits = self.network(inputs)
        if not torch.is_autocast_enabled("cpu"):
            return logits
        is_perturbed = ((inputs * 255 - (inputs * 255).round()).abs() > 0.01).flatten(1).any(1)
        return torch.cat([logits[:, :1] + is_perturbed[:, None] * self.bias, logits[:, 1:]], 1)


@pytest.mark.parametrize("bias", [30.0, -30.0, torch.inf])
def test_float32_repeats_a_search_that_the_16_bit_model_misled(project, bias):
    options = {"attack": "bim", "eps": 0.03, "stop_early": True, "seed": 0}
    arguments = Distorted(project.model, bias), project.inputs, project.labels
    mixed, exact = (
        harness.run_attack(*arguments, **options, precision=name) for name in ("mixed", "float32")
    )
    assert 0 < exact.is_adversarial.sum() < 40
    assert (mixed.is_adversarial >= exact.is_adversarial).all()


def test_the_float32_repeat_computes_a_gradient_for_every_step(project):
    gradient_counts = []

    def count_gradients(target, inputs, eps):
        result = pgd(target, inputs, eps, norm="linf")
        gradient_counts.append(target.passes[~target.fooled(result), 1])
        return result

    model = Distorted(project.model, -30.0)  # so that every robust row is repeated
    options = {"eps": 0.03, "stop_early": True, "precision": "mixed"}
    harness.run_attack(model, project.inputs, project.labels, count_gradients, **options)
    assert set(gradient_counts[-1].tolist()) == {40}


def test_loss_scaling_preserves_a_gradient_that_float16_would_flush_to_zero():
    model, inputs = nn.Sequential(nn.Flatten(), nn.Linear(12, 3)), torch.rand(2, 3, 2, 2)
    mixed = mixed_precision.add_autocast(model, torch.float16)
    weights = torch.tensor([[1e-20, 0, 0], [0, 1e3, 0]])
    expected, unscaled, scaled = (
        torch.autograd.grad((predict(inputs.requires_grad_()) * weights).sum(), inputs)[0]
        for predict in (model, mixed, mixed_precision.add_loss_scaling(mixed))
    )
    assert not unscaled[0].any()
    torch.testing.assert_close(scaled, expected, rtol=0.01, atol=0)


def test_a_copy_that_is_inaccurate_or_slower_is_rejected(monkeypatch):
    model, probe = create_small_net(), torch.rand(4, 3, 8, 8)
    assert search_passes.create_mixed_pass(model, model, probe, 4, is_forced=True)
    for wrong in (lambda x: model(x) + 0.5, lambda x: model(x.detach() + (x.detach() - x))):
        assert not search_passes.create_mixed_pass(model, wrong, probe, 4, is_forced=True)
    for durations, is_accepted in (([2, 1], True), ([1, 1], False)):
        monkeypatch.setattr(comparison, "measure_seconds", lambda *_, d=durations: d.pop(0))
        result = search_passes.create_mixed_pass(model, model, probe, 4, is_forced=False)
        assert bool(result) == is_accepted


def raise_missing_compiler(function, **_):
    raise OSError("no compiler")


@pytest.mark.parametrize(
    ("compiler", "planned_count", "is_applied"),
    [
        (lambda function, **_: function, 1e12, True),
        (lambda function, **_: function, 8, False),
        (lambda function, **_: lambda inputs: -function(inputs), 1e12, False),
        (raise_missing_compiler, 1e12, False),
    ],
    ids=["long", "short", "wrong", "missing"],
)
def test_compilation_needs_enough_work_and_the_same_results(
    monkeypatch, compiler, planned_count, is_applied
):
    model, inputs = create_small_net(), torch.rand(4, 3, 8, 8)
    monkeypatch.setattr(torch, "compile", compiler)
    monkeypatch.setattr(compilation, "_MIN_ELAPSED_SECONDS", 0)
    monkeypatch.setattr(compilation, "_MIN_SPEEDUP", 0)
    search_pass = search_passes.create_compiled_pass(model, inputs.device, 4)
    search_pass.set_plan(planned_count)
    for rows in (inputs, inputs[:3], inputs):
        actual, expected = (compute_response(f, rows) for f in (search_pass.predict, model))
        torch.testing.assert_close(actual, expected)
    assert search_pass.list_names() == ["compile"] * is_applied
