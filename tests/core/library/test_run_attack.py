"""`run_attack` gives the results of a cell, for any attack and task."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import harness
from harness import BadInput, Violation, run_attack
from support.helpers import create_small_net, get_value


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def attack_project(project, *arguments, model=None, **options):
    return run_attack(model or project.model, project.inputs, project.labels, *arguments, **options)


def get_accuracy(result):
    return 1 - float(result.success_rate.double().mean())


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.1)])
def test_auto_reaches_the_exact_robust_accuracy(project, norm, eps):
    result = attack_project(project, eps=eps, norm=norm)
    assert get_accuracy(result) == pytest.approx(project.compute_exact_accuracy(norm, eps))
    predictions = project.model(result.inputs).argmax(1).numpy()
    assert np.array_equal(result.is_adversarial, predictions != project.labels)
    norms = (result.inputs - project.inputs).flatten(1).norm(float(norm[1:]), dim=1)
    assert result.norms.allclose(norms) and norms.max() <= eps + 1e-6 and not result.flags


@pytest.mark.parametrize(
    "entry",
    [
        *({"use": name} for name in ("fgsm", "bim", "deepfool", "fmn", "uniform-noise")),
        {"use": "apgd", "steps": 5},
        {"use": "square", "queries": 20},
        {"use": "pgd", "steps": 3, "eight_bit": True},
        {"use": "torchattacks", "name": "PGD", "steps": 2},
    ],
    ids=lambda entry: entry["use"],
)
def test_the_inputs_equal_those_of_a_cell(project, entry):
    rows = project.run(attacks=[entry | {"eps": "5/255", "save_inputs": True}])
    [path] = project.output_directory.rglob("*.npz")
    options = {key: value for key, value in entry.items() if key != "use"}
    result = attack_project(project, entry["use"], "5/255", seed=0, stop_early=True, **options)
    np.testing.assert_allclose(result.inputs, np.load(path)["images"], atol=1e-5)
    assert get_accuracy(result) == pytest.approx(get_value(rows, attack=entry["use"]))


def test_by_default_misclassified_samples_get_every_step():
    model, inputs, labels = create_small_net(), torch.rand(32, 3, 8, 8), torch.randint(5, (32,))
    expected = inputs
    for _ in range(4):
        leaf = expected.clone().requires_grad_()
        [gradient] = torch.autograd.grad(F.cross_entropy(model(leaf), labels), leaf)
        expected = (
            (expected + 0.01 * gradient.sign()).clamp(inputs - 0.03, inputs + 0.03).clamp(0, 1)
        )
    result = run_attack(model, inputs, labels, "bim", 0.03, steps=4, step_size=0.01)
    assert ((result.inputs - expected).abs() > 1e-6).float().mean() < 0.001
    assert result.flags == {"weak-attacks"}


def test_a_perturbation_never_corrects_a_misclassified_sample(project):
    def descend(target, inputs, eps):
        return (inputs - eps * target.evaluate(inputs).gradient.sign()).clamp(0, 1)

    result = attack_project(project, descend, 0.2)
    assert result.is_adversarial[::10].all() and not result.norms[::10].any()
    assert result.inputs[::10].equal(project.inputs[::10])


@pytest.mark.parametrize("stop_early", [False, True])
def test_a_goal_counts_only_its_target(project, stop_early):
    result = attack_project(project, "pgd", 0.04, goal=1, steps=5, stop_early=stop_early)
    assert result.is_adversarial.equal(project.model(result.inputs).argmax(1) == 1)
    assert (project.model(project.inputs).argmax(1) == 1).sum() < result.is_adversarial.sum() < 40
    assert attack_project(project, "pgd", 0.5, goal=1, stop_early=stop_early).is_adversarial.all()


def test_each_call_has_a_new_random_start_unless_it_has_a_seed(project):
    first, second = (attack_project(project, "pgd", steps=1, step_size=1e-4) for _ in range(2))
    assert (first.inputs != second.inputs).float().mean() > 0.8
    repeated = attack_project(project, "pgd", steps=1, step_size=1e-4, seed=first.seed)
    assert repeated.inputs.equal(first.inputs)


def test_a_masked_gradient_is_bypassed_by_auto_and_flagged_for_pgd(project):
    model = nn.Sequential(Lambda(lambda x: (255 * x).round() / 255), project.model)
    expected = project.compute_exact_accuracy("linf", 5 / 255)
    assert get_accuracy(attack_project(project, model=model, eps=5 / 255)) == pytest.approx(
        expected
    )
    with pytest.warns(UserWarning, match="dead-gradients"):
        assert "dead-gradients" in attack_project(project, "bim", model=model).flags


@pytest.mark.parametrize("source", ["global", "private"])
def test_a_model_that_becomes_stochastic_gets_eot(project, source):
    """Only the attribute reveals the private generator, and only its use the global one."""
    generator, is_enabled, draws = torch.Generator(), torch.tensor(False), []

    def add_noise(inputs):
        if source == "global" and is_enabled:
            return inputs + 0.1 * torch.randn_like(inputs)
        return inputs + noise.scale * torch.randn(inputs.shape, generator=generator)

    def record_draws(target, inputs, eps):
        draws.append(target.draws)
        return inputs

    noise = Lambda(add_noise)
    noise.scale, model = 0.0, nn.Sequential(noise, project.model)
    attack_project(project, record_draws, model=model)
    is_enabled.fill_(True)
    noise.scale = 0.1 * (source == "private")
    result = attack_project(project, record_draws, model=model, seed=0)
    assert draws == [1, 10]
    expected = np.mean(
        [model(project.inputs).argmax(1).numpy() == project.labels for _ in range(200)]
    )
    assert get_accuracy(result) == pytest.approx(expected, abs=0.06)
    assert result.is_adversarial.equal(result.success_rate > 0)


def test_stereo_views_are_attacked_against_their_disparity():
    model = Lambda(lambda left, right: {"map": 10 + 20 * (left - right).mean(1), "extra": left})
    views, truth = 0.25 + torch.rand(2, 2, 3, 6, 8) / 2, 20 * torch.rand(2, 6, 8)
    errors = (model(*views.unbind(1))["map"] - truth).abs()
    for name, labels, gain in ("both", truth, 0.4), ("left", {"disparity": truth}, 0.2):
        result = run_attack(model, views, labels, "bim", 0.01, output="map", views=name)
        actual = (model(*result.inputs.unbind(1))["map"] - truth).abs()
        assert actual.allclose(errors + gain, atol=1e-4) and result.is_adversarial is None


def test_models_get_the_adapters_of_a_cell(project):
    expected, inner = attack_project(project, "fgsm").inputs, project.model
    models = [
        harness.Model(nn.Sequential(Lambda(lambda x: x / 4 + 0.5), inner), [0.5], [0.25]),
        Lambda(lambda x: checkpoint(inner, x, use_reentrant=x.requires_grad)),
        Lambda(lambda x: inner(x).squeeze()),
    ]
    for model, _ in itertools.product(models, range(2)):  # the second call uses the cache
        assert attack_project(project, "fgsm", model=model).inputs.equal(expected)
    with pytest.warns(UserWarning, match="batch-dependent"):
        model = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), inner)
        attack_project(project, "fgsm", 1e-3, model=model)


@given(st.integers(1, 9), st.none() | st.integers(1, 9), st.floats(0, 0.5), st.booleans())
def test_a_row_is_independent_of_the_batch(row_count, batch_size, eps, is_l2):
    options = {"eps": eps, "norm": "l2" if is_l2 else "linf", "steps": 1, "seed": 0}
    expected = run_attack(MODEL, IMAGES / 255, LABELS, "pgd", **options).inputs[:row_count]
    arguments = IMAGES.numpy()[:row_count], LABELS.tolist()[:row_count]
    actual = run_attack(MODEL, *arguments, "pgd", batch_size=batch_size, **options).inputs
    assert actual.allclose(expected, atol=1e-5)


with torch.random.fork_rng([]):
    torch.manual_seed(0)
    MODEL, LABELS = create_small_net(), torch.randint(5, (9,))
    IMAGES = torch.randint(256, (9, 3, 8, 8), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack": "pdg"}, "did you mean 'pgd'"),
        ({"step": 3}, "did you mean 'steps'"),
        ({"steps": 0}, "greater than 0"),
        ({"eps": 8}, "did you mean 8/255"),
        ({"eps": float("nan")}, "finite"),
        ({"eps": [0.1, 0.2]}, "one value"),
        ({"goal": 5}, "'goal' is 5, but the model has 5 outputs"),
        ({"stop_early": "maybe"}, "'stop_early'"),
        ({"norm": "l3"}, "unknown norm"),
        ({"norm": "l1", "eps": None}, "needs 'eps' for l1"),
        ({"save_inputs": True}, "only to a grid"),
        ({"stop_erly": True}, "did you mean 'stop_early'"),
        ({"zzz": 1}, "choose from: (?!.*(label|only|transfer|save_inputs))"),
        ({"views": "left"}, "no views"),
        ({"task": "stereo"}, "unknown task"),
        ({"model": lambda x: x}, "must be an nn.Module"),
        ({"inputs": IMAGES.float()}, "before normalization"),
        ({"inputs": IMAGES / 255 * torch.nan}, "span"),
        ({"inputs": IMAGES[0]}, r"\(N, C, H, W\)"),
        ({"inputs": IMAGES[:0]}, "not empty"),
        ({"inputs": (IMAGES, IMAGES)}, "torch.stack"),
        ({"labels": LABELS[1:]}, "must have 9 rows"),
        ({"labels": None}, "must have 9 rows"),
        ({"labels": LABELS + 5}, "out of range"),
        ({"labels": F.one_hot(LABELS)}, "one integer"),
    ],
)
def test_invalid_arguments_are_rejected(changes, message):
    arguments = {"model": MODEL, "inputs": IMAGES, "labels": LABELS, "attack": "pgd"}
    with pytest.raises(BadInput, match=message):
        run_attack(**arguments | changes)


def test_an_attack_that_exceeds_its_budget_is_rejected(project):
    with pytest.raises(Violation, match="exceeds eps"):
        attack_project(project, lambda target, inputs, eps: inputs + 2 * eps)
