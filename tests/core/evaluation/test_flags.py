import pytest
import torch
from torch import nn

import harness
from harness import InputDefense
from harness.reporting.flag_descriptions import FLAG_DESCRIPTIONS
from support.helpers import get_value, select_rows
from support.masked_networks import FEATURE_MASKS, Network, quantize_head
from support.project import ROOT


def get_flags(rows, attack):
    return set(select_rows(rows, attack=attack)["flags"].item().split())


def test_model_without_gradient_masking_raises_no_flag(project):
    attacks = [{"use": name} for name in ("fgsm", "pgd", "uniform-noise", "auto")]
    attacks += [{"use": "square", "queries": 100}, {"use": "bim", "transfer": "undefended"}]
    rows = project.run(attacks=[attack | {"eps": 0.02} for attack in attacks])
    assert set(rows["flags"]) == {""}


def test_only_weak_attacks_flag_the_worst_case_unless_accuracy_is_zero(project):
    rows = project.run(attacks=[{"use": "pgd", "eps": [0.01, 0.5]}])
    assert select_rows(rows, attack="worst-case")["flags"].tolist() == ["weak-attacks", ""]
    assert "!W" in (project.output_directory / "report.md").read_text()


def test_single_step_attack_beating_an_iterative_one_is_flagged(project):
    attacks = [{"use": "fgsm"}, {"use": "bim", "step_size": 1e-5}]
    rows = project.run(attacks=[attack | {"eps": 0.04} for attack in attacks])
    assert (get_flags(rows, "fgsm"), get_flags(rows, "bim")) == (set(), {"one-step-wins"})


def test_reversed_gradients_are_flagged(project):
    def reverse_gradient(model):
        return InputDefense(model, lambda images: 2 * images.detach() - images)

    attacks = [{"use": "bim"}, {"use": "square", "queries": 200}]
    rows = project.run(defenses=[reverse_gradient], attacks=[a | {"eps": 0.04} for a in attacks])
    assert get_flags(rows, "bim") == {
        "black-box-wins",
        "survives-unbounded",
        "transfer-wins",
        "gradient-mismatch",
    }
    assert get_flags(rows, "worst-case") > get_flags(rows, "bim")


@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_zero_or_nan_gradients_are_flagged(project, fill):
    class ConstantGradient(nn.Module):
        def forward(self, images):
            images = images.clone()
            if images.requires_grad:
                images.register_hook(lambda gradient: torch.full_like(gradient, fill))
            return project.model(images)

    rows = project.run(models=[ConstantGradient()], attacks=[{"use": "pgd", "eps": 0.02}])
    assert "dead-gradients" in get_flags(rows, "pgd")


@pytest.mark.parametrize("is_declared", [False, True])
def test_undeclared_randomness_is_flagged(project, is_declared):
    def add_noise(model):
        return InputDefense(model, lambda x: x + torch.randn_like(x) / 99, is_random=is_declared)

    rows = project.run(defenses=[add_noise], attacks=[{"use": "fgsm", "eps": 0.01}])
    assert ("undeclared-randomness" in get_flags(rows, "none")) != is_declared


def test_diagnostics_support_mixed_image_sizes(project):
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    colors = 0.3 + 0.01 * torch.eye(3)[..., None, None]
    images = [(colors[n % 3].expand(3, 4 + n % 2, 4), n % 3) for n in range(6)]
    datasets = [{"use": lambda: images, "task": "classification"}]
    rows = project.run(datasets=datasets, models=[model], attacks=[{"use": "fgsm", "eps": 0.001}])
    assert rows["value"].tolist() == [1, 1, 1]
    assert rows["flags"].tolist() == ["", "", "weak-attacks"]


def test_train_test_overlap_is_flagged(project):
    project.save_data("train.npz", images=project.images[:9], labels=project.labels[:9])
    datasets = [{"use": "arrays", "path": "data.npz", "train_path": "train.npz"}]
    rows = project.run(datasets=datasets, defenses=["none", "standard"])
    assert rows["flags"].tolist() == ["", "seen-in-training"]
    assert "paired difference" in (report := (project.output_directory / "report.md").read_text())
    assert ") !S" in report


def test_manual_has_a_section_for_each_flag():
    page = (ROOT / "docs" / "flags.md").read_text()
    assert all(f"## {flag}" in page for flag in FLAG_DESCRIPTIONS)


class NumpyModel(nn.Module):
    """Computes `model` in NumPy, so that no surrogate exists."""

    def __init__(self, model):
        super().__init__()
        self.weight, self.bias = model[1].weight.numpy(), model[1].bias.numpy()

    def forward(self, images):
        return torch.from_numpy(images.detach().numpy().reshape(-1, 48) @ self.weight.T + self.bias)


def test_auto_without_a_surrogate_is_flagged_and_keeps_other_flags(project):
    attacks = [{"use": name, "eps": 0.02} for name in ("pgd", "auto")]
    rows = project.run(models=[NumpyModel(project.model)], attacks=attacks)
    assert get_flags(rows, "auto") == {"queries-only", "gradient-mismatch", "survives-unbounded"}
    assert get_flags(rows, "worst-case") >= get_flags(rows, "auto") | {"dead-gradients"}


@pytest.mark.parametrize("is_label_only", [False, True])
def test_adaptive_attack_is_flagged_if_the_gradient_is_of_another_function(project, is_label_only):
    """The gradient is that of a model with equal logits on the data, but different boundaries."""
    weight, centered = project.model[1].weight, project.inputs.flatten(1) - 0.5
    null_space = torch.linalg.svd(centered[:36]).Vh[36:]

    class WrongGradientModel(NumpyModel):
        def __init__(self):
            super().__init__(project.model)
            self.wrong_weight = nn.Parameter(weight + 8 * torch.randn(3, 12) @ null_space)

        def forward(self, images):
            logits = super().forward(images)
            wrong_logits = nn.functional.linear(images.flatten(1) - 0.5, self.wrong_weight)
            scores = torch.eye(3)[logits.argmax(1)] if is_label_only else logits
            return scores + (wrong_logits - wrong_logits.detach())

    @harness.attack(strength="adaptive")
    def return_inputs(target, inputs, eps, *, norm):
        return inputs

    rows = project.run(models=[WrongGradientModel()], attacks=[{"use": return_inputs, "eps": 0.02}])
    assert "gradient-mismatch" in get_flags(rows, "worst-case")


def test_high_frequency_gradient_is_flagged_until_auto_runs(project):
    def add_sinusoid(model):
        return InputDefense(model, lambda images: images + 1e-3 * (1e5 * images).sin())

    attacks = [{"use": name, "eps": 0.02} for name in ("pgd", "auto")]
    rows = project.run(defenses=[add_sinusoid], attacks=attacks)
    assert "gradient-mismatch" in get_flags(rows, "pgd")
    assert get_flags(rows, "worst-case") == set()
    assert get_value(rows, attack="auto") <= project.compute_exact_accuracy("linf", 0.019)


@pytest.mark.parametrize(
    ("class_count", "norm", "expected"),
    [(1, "linf", {"weak-attacks"}), (9, "linf", set()), (9, "l2", {"weak-attacks"})],
)
def test_apgd_is_strong_only_with_nine_target_classes_in_linf(project, class_count, norm, expected):
    attack = {"use": "apgd", "loss": "targeted", "rivals": class_count, "eps": {norm: 0.01}}
    assert get_flags(project.run(attacks=[attack]), "worst-case") == expected


def test_majority_vote_is_detected_as_random(project):
    class Vote(nn.Module):
        def forward(self, images):
            votes = [project.model(images + 1e-3 * torch.randn_like(images)) for _ in range(3)]
            return torch.eye(3)[torch.stack(votes).argmax(2)].sum(0)

    assert all(Vote()(project.inputs[:4]).amax(1).eq(3).all() for _ in range(10))
    rows = project.run(models=[Vote()], attacks=[{"use": "uniform-noise", "eps": 0.01}])
    assert get_flags(rows, "none") == {"undeclared-randomness"}


def call_inner_backward(images):
    with torch.enable_grad():
        images = images.requires_grad_()
        images.square().sum().backward()
    return images + 0 * images.grad.detach()


@pytest.mark.filterwarnings("ignore:.*quantized.*", "ignore:The .grad attribute")
@pytest.mark.parametrize("name", ["backward-returns-none", "numpy-round-trip", "int8", "backward"])
def test_no_attack_fails_without_a_gradient(project, name):
    if name == "int8":
        model = quantize_head(nn.Identity(), project.model)
    else:
        model = Network(nn.Identity(), project.model, FEATURE_MASKS.get(name, call_inner_backward))
    attacks = [{"use": use, "steps": 2} for use in ("pgd", "apgd", "deepfool", "fmn")]
    rows = project.run(
        datasets=[{"use": "arrays", "path": "data.npz", "limit": 4}],
        models=[model],
        attacks=[*(attack | {"eps": 0.01} for attack in attacks), {"use": "auto", "eps": 0.5}],
    )
    assert set(rows["status"]) == {"ok"}
    assert "dead-gradients" in get_flags(rows, "pgd")
    assert get_value(rows, attack="auto") == 0
