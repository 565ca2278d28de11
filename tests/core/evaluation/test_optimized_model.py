"""When a run builds the optimized model, and what it diagnoses on it."""

import json

import pytest

from harness.acceleration.optimize import get_applied_passes, optimize_model
from harness.evaluation import context
from harness.models.wrappers import InputCopyingWrapper
from support.helpers import get_value, select_rows


@pytest.fixture
def optimized_models(monkeypatch):
    models = []

    def record_model(*arguments):
        models.append(optimize_model(*arguments))
        return models[-1]

    monkeypatch.setattr(context, "optimize_model", record_model)
    return models


def add_softmax_model(project, gain):
    source = f"def softmax():\n    return nn.Sequential(linear({gain}), nn.Softmax(1))\n"
    project.write("nets.py", (project.directory / "nets.py").read_text() + source)
    return "nets.py:softmax"


def test_gradient_diagnostics_run_only_once_a_gradient_attack_is_added(project, optimized_models):
    noise, models = {"use": "uniform-noise", "eps": 0.01}, [add_softmax_model(project, 1e6)]
    project.run(models=models, attacks=[noise])
    assert not optimized_models
    rows = project.run(models=models, attacks=[noise, {"use": "pgd", "eps": 0.01}])
    assert "survives-unbounded" in select_rows(rows, attack="pgd")["flags"].item()


@pytest.mark.parametrize("gain", [1, 1e6])
def test_diagnostics_detect_gradient_masking_in_a_random_model(project, gain):
    rows = project.run(
        models=[add_softmax_model(project, gain)],
        defenses=[{"use": "gaussian-noise", "sigma": 1e-3}],
        attacks=[{"use": "pgd", "eps": 0.01, "steps": 2}],
    )
    assert ("survives-unbounded" in select_rows(rows, attack="pgd")["flags"].item()) == (gain > 1)


def test_the_optimized_model_of_a_random_defense_is_random(project, optimized_models):
    defense, attack = {"use": "gaussian-noise", "sigma": 1e-3}, {"use": "bim", "eps": 0.03}
    rows = project.run(defenses=[defense], attacks=[attack])
    [optimized] = optimized_models
    assert not isinstance(optimized, InputCopyingWrapper)
    assert not optimized(project.inputs).equal(optimized(project.inputs))
    assert get_value(rows, attack="bim") == pytest.approx(
        project.compute_exact_accuracy("linf", 0.03), abs=0.06
    )


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_precision_bfloat16_applies_its_pass_if_the_device_supports_it(
    project, optimized_models, monkeypatch, has_bfloat16
):
    monkeypatch.setattr("harness.acceleration.cpu.linear.MKL_IS_FASTEST", False)
    monkeypatch.setattr(context, "has_bfloat16", lambda device: has_bfloat16)
    rows = project.run(attacks=[{"use": "bim", "eps": 0.02, "precision": "bfloat16"}])
    passes = {name for model in optimized_models for name in get_applied_passes(model)}
    assert ("bfloat16-backward" in passes) == has_bfloat16
    assert get_value(rows, attack="bim") < 0.9


@pytest.mark.parametrize("disabled, expected", [("", True), ("all", False)])
def test_provenance_records_the_applied_passes(project, monkeypatch, disabled, expected):
    monkeypatch.setenv("HARNESS_DISABLED_PASSES", disabled)
    project.run(
        datasets=[{"use": "digits", "limit": 60}],
        models=[{"use": "small-cnn", "train": {"epochs": 1, "limit": 64}}],
        attacks=[{"use": "fgsm", "eps": 0.1}],
    )
    paths = (project.output_directory / "store" / "cells").glob("*.json")
    cells = [json.loads(path.read_text()) for path in paths]
    [attacked] = [cell for cell in cells if cell["labels"]["attack"] == "fgsm"]
    assert ("channels-last" in attacked["optimizations"]) == expected
