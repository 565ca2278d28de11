"""The execution path on a CUDA device, against the CPU and against closed forms."""

import copy
import json
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import harness
from harness.acceleration import compilation, cuda_graphs, search_passes
from harness.acceleration.comparison import compute_response
from harness.utils.counter_rng import sample_counters
from support.helpers import create_eps, create_small_net, create_target, get_value, select_rows
from support.step_attacks import STEP_ATTACKS, add_noise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICE = torch.device("cuda")


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def list_optimizations(directory):
    paths = (directory / "store/cells").glob("*.json")
    return {name for p in paths for name in json.loads(p.read_text()).get("optimizations", [])}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", [*STEP_ATTACKS, "eot"])
def test_a_step_never_synchronizes(name, norm):
    model, inputs = create_small_net().cuda(), torch.rand(5, 3, 8, 8).cuda()
    labels, eps = torch.arange(5).cuda(), create_eps(0.1, inputs).cuda()
    options = {"eot_samples": 2} if name == "eot" else {}
    target = create_target(add_noise(model) if options else model, labels, batch_size=4, **options)
    with forbid_synchronization():
        result = STEP_ATTACKS.get(name, STEP_ATTACKS["pgd"])(target, inputs, eps, norm)
    assert not result.equal(inputs)


def test_early_stopping_synchronizes_on_every_fourth_step():
    model, inputs = create_small_net().cuda(), torch.rand(64, 3, 8, 8).cuda()
    target = create_target(model, model(inputs).argmax(1), stops_early=True)

    def move(state):
        torch.cuda.set_sync_debug_mode("error" if state.step in (1, 2, 4, 5, 6) else "default")
        return state.stepped(state.eps / 8)

    eps = create_eps(0.02, inputs).cuda()
    try:
        result = harness.ascend(target, inputs, eps, norm="linf", steps=8, move=move)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < result.finished.sum() < 64
    assert target.passes[:, 0].max() == 9 > target.passes[:, 0].min()


def test_the_generator_is_the_same_on_any_device():
    keys = torch.tensor([3, 2**62])
    assert sample_counters(keys.cuda(), 999, False).cpu().equal(sample_counters(keys, 999, False))


def test_a_graph_follows_its_inputs_and_weights():
    model = create_small_net().cuda()
    graphed = cuda_graphs.GraphedPredictor(model)
    results = []
    for step in range(60):
        inputs = torch.rand(4 << step % 2, 3, 8, 8, device=DEVICE)
        model[0].weight.mul_(1.01)
        results.append([compute_response(predict, inputs) for predict in (graphed, model)])
    assert graphed.is_applied
    for actual, expected in results:
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "transform",
    [lambda x: x * (2 if x.mean() > 0 else 1), lambda x: x + float(torch.rand(())) / 1000],
    ids=["branch", "random"],
)
def test_a_model_that_cannot_be_captured_runs_eagerly(transform):
    model, inputs = create_small_net().cuda(), torch.rand(4, 3, 8, 8).cuda()
    graphed = cuda_graphs.GraphedPredictor(lambda x: model(transform(x)))
    assert all(graphed(inputs).isfinite().all() for _ in range(30))
    assert not graphed.is_applied


def test_a_compiled_pass_is_captured_too(monkeypatch):
    for name in ("_MIN_ELAPSED_SECONDS", "_MIN_SPEEDUP"):
        monkeypatch.setattr(compilation, name, 0)
    model, inputs = create_small_net().cuda(), torch.rand(8, 3, 8, 8).cuda()
    search_pass = search_passes.create_compiled_pass(model, DEVICE, 8)
    search_pass.set_plan(1e12)
    responses = [compute_response(search_pass.predict, inputs) for _ in range(20)]
    assert search_pass.list_names() == ["compile", "cuda-graphs"]
    torch.testing.assert_close(responses[-1], compute_response(model, inputs), atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("precision", ["float32", "auto", "mixed"])
@pytest.mark.parametrize(("norm", "unit"), [("linf", 0.008), ("l2", 0.04)])
def test_auto_finds_the_exact_accuracy_of_a_linear_model(project, norm, unit, precision):
    budgets = [unit * step for step in range(1, 7)]
    rows = project.run(attacks=[{"use": "auto", "eps": {norm: budgets}, "precision": precision}])
    for eps in budgets:
        expected = project.compute_exact_accuracy(norm, eps)
        assert get_value(rows, attack="auto", eps=eps) == pytest.approx(expected)
    optimizations = list_optimizations(project.output_directory)
    assert "cuda-graphs" in optimizations
    assert ("tf32" in optimizations) == (precision == "auto")
    assert ("mixed-precision" in optimizations) == (precision == "mixed")


@pytest.mark.parametrize("defense", ["none", "bit-depth", "gaussian-noise"])
def test_a_grid_agrees_with_the_cpu(tmp_path, defense):
    names = ["fgsm", "pgd", "auto"]
    if defense != "gaussian-noise":  # EOT multiplies their passes by ten
        names += ["bim", "apgd", "deepfool", "fmn"]
    grid = {
        "datasets": [{"use": "digits", "limit": 200}],
        "models": [{"use": "small-cnn", "train": {"epochs": 10, "batch_size": 32, "lr": 3e-3}}],
        "defenses": [defense],
        "attacks": [{"use": name, "eps": 0.08, "precision": "mixed"} for name in names],
    }
    actual, expected = (
        harness.run(grid, out=tmp_path / device, device=device, quiet=True, debug=True)["value"]
        for device in ("cuda", "cpu")
    )
    assert (actual - expected).abs().max() <= 0.03


def test_stereo_runs(tmp_path):
    grid = {
        "datasets": [{"use": "street-scenes", "test": 2, "train": 8}],
        "models": [{"use": "small-stereo", "train": {"epochs": 2, "batch_size": 4}}],
        "attacks": [{"use": name, "eps": "2/255"} for name in ("pgd", "auto")],
    }
    rows = harness.run(grid, out=tmp_path, device="cuda", quiet=True, debug=True)
    errors = [get_value(rows, "epe", attack=name) for name in ("none", "pgd", "auto")]
    assert errors == sorted(errors)
    assert "tf32" in list_optimizations(tmp_path)


def test_adversarial_training_gives_the_same_model_with_graphs(tmp_path, monkeypatch):
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
    model, accuracies, captures = nn.Sequential(*layers), [], []
    capture = cuda_graphs.GraphedPredictor._capture

    def record_capture(self, inputs):
        captures.append(predict := capture(self, inputs))
        return predict

    monkeypatch.setattr(cuda_graphs.GraphedPredictor, "_capture", record_capture)
    for disabled in ("cuda-graphs", ""):
        monkeypatch.setenv("HARNESS_DISABLED_PASSES", disabled)
        grid = {
            "datasets": ["digits"],
            "models": [{"use": copy.deepcopy(model)}],
            "defenses": [{"use": "adversarial-training", "eps": 0.1}],
            "train": {"epochs": 4, "batch_size": 32, "lr": 1e-2},
            "attacks": [{"use": "fgsm", "eps": 0.1}],
        }
        rows = harness.run(grid, out=tmp_path, device="cuda", quiet=True, debug=True)
        accuracies.append(select_rows(rows, attack="fgsm")["value"].item())
        assert bool(captures) == (not disabled)
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.03)
