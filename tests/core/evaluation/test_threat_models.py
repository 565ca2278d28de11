"""Targeted attacks, transfer attacks, 8-bit inputs and input defenses."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from harness import BadInput, Defense, InputDefense, Metric, magnitude
from harness import project as project_to_ball
from harness.threat_models.lp import round_to_8_bits
from harness_defenses.composition import chain
from harness_defenses.preprocessing import bit_depth, gaussian_noise, jpeg, resize_pad
from support.helpers import create_eps, get_value, select_rows


def predicted_class():
    return Metric(measure=lambda outcome: outcome.output.argmax(1) == 2)


@pytest.mark.parametrize("attack", ["bim", "pgd", "apgd", "auto", "square", "fmn"])
def test_targeted_attack_reaches_the_target_class(project, attack):
    rows = project.run(
        attacks=[{"use": attack, "eps": 0.2, "goal": 2}], metrics=["success-rate", predicted_class]
    )
    rows = select_rows(rows, attack=attack)
    assert get_value(rows, "success-rate") == 1
    assert get_value(rows, "predicted_class") >= 0.9  # 4 misclassified samples are not attacked
    is_correct = project.model(project.inputs).argmax(1).numpy() == project.labels
    assert (
        select_rows(rows, metric="success-rate")["n"].item()
        == (is_correct & (project.labels != 2)).sum()
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"use": "pgd", "goal": "nxt"}, "did you mean 'next'"),
        ({"use": "deepfool", "goal": "next"}, "does not support 'goal'"),
        ({"use": "pgd", "transfer": "liner"}, "did you mean 'linear'"),
    ],
)
def test_invalid_goals_and_transfer_sources_are_rejected(project, entry, message):
    with pytest.raises(BadInput, match=message):
        project.run(attacks=[entry | {"eps": 0.1}])


def test_transfer_takes_gradients_from_the_source_and_runs_every_step(project):
    models = ["nets.py:linear", {"use": "nets.py:linear", "gain": -1, "label": "opposite"}]
    attacks = [
        {"use": "fgsm", "eps": 0.02},
        {"use": "fgsm", "eps": 0.02, "transfer": "linear", "label": "from-linear"},
        {"use": "bim", "eps": 0.02, "transfer": "opposite", "label": "from-opposite"},
    ]
    rows = project.run(models=models, attacks=attacks, metrics=["accuracy", "passes"])
    rows = select_rows(rows, model="linear")
    assert get_value(rows, attack="from-linear") == get_value(rows, attack="fgsm") < 0.7
    assert get_value(rows, attack="from-opposite") > 0.8
    assert get_value(rows, "passes-backward", attack="from-opposite") == 36 * 10


def test_transfer_from_the_undefended_model_bypasses_gradient_masking(project):
    def quantize(model):
        return InputDefense(model, lambda images: (images * 255).round() / 255)

    attacks = [{"use": "bim", "eps": 0.04}]
    attacks += [attacks[0] | {"transfer": "undefended", "label": "transferred"}]
    rows = project.run(defenses=[quantize], attacks=attacks)
    assert get_value(rows, attack="bim") == 0.9
    assert (
        get_value(rows, attack="transferred") <= project.compute_exact_accuracy("linf", 0.04) + 0.05
    )
    assert "transfer-wins" in select_rows(rows, attack="bim")["flags"].item()


@given(st.sampled_from(["linf", "l2"]), st.floats(0.001, 0.9), st.integers(0, 99))
def test_eight_bit_inputs_are_pixels_within_the_budget(norm, size, seed):
    torch.manual_seed(seed)
    clean = torch.randint(256, (4, 3, 5, 5)) / 255
    eps = create_eps(size, clean)
    actual = round_to_8_bits(
        project_to_ball(clean + torch.randn_like(clean), clean, eps, norm), clean, eps, norm
    )
    torch.testing.assert_close(actual * 255, (actual * 255).round())
    assert 0 <= actual.min() <= actual.max() <= 1
    assert magnitude(actual - clean, norm).max() <= size + 1e-6


@pytest.mark.parametrize("attack", ["auto", "fmn"])
def test_eight_bit_is_a_separate_threat_model(project, attack):
    entry = {"use": attack, "eps": ["0.9/255", "4.9/255"]}
    rows = project.run(attacks=[entry | {"eight_bit": [False, True]}])
    rows = select_rows(rows, attack="worst-case")
    quantized, continuous = (
        select_rows(rows, threat=name)["value"].tolist() for name in ("8-bit", "")
    )
    assert quantized == pytest.approx([0.9, project.compute_exact_accuracy("linf", 4 / 255)])
    assert continuous == pytest.approx(
        [project.compute_exact_accuracy("linf", n / 255) for n in (0.9, 4.9)]
    )
    assert quantized != continuous


def test_jpeg_is_the_real_codec_with_the_identitys_gradient():
    pixels = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=40)
    images = (torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255).requires_grad_()
    actual = jpeg(nn.Identity(), quality=40)(images)
    assert ((actual[0].permute(1, 2, 0) * 255).round().detach().numpy() == Image.open(file)).all()
    assert (torch.autograd.grad(actual.sum(), images)[0] == 1).all()


def test_bit_depth_gaussian_noise_and_resize_pad_follow_their_options():
    gray = torch.full((200, 1, 20, 20), 0.5)
    levels = bit_depth(nn.Identity(), bits=2)(torch.rand(1, 3, 9, 9)).unique()
    assert levels.tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert gaussian_noise(nn.Identity(), sigma=0.1)(gray).std() == pytest.approx(0.1, rel=0.02)
    sides = resize_pad(nn.Identity(), smallest=0.5)(2 * gray).mean((1, 2, 3)).sqrt()
    assert [sides.min(), sides.mean(), sides.max()] == pytest.approx([0.5, 0.75, 1], abs=0.04)


def test_an_image_passes_through_a_chain_in_the_order_listed():
    transforms = [lambda x: x + 1, lambda x: x * 10, lambda x: x - 3]
    defenses = [
        Defense(lambda model, transform=transform: InputDefense(model, transform))
        for transform in transforms
    ]
    assert chain(nn.Identity(), of=defenses)(torch.ones(1)).item() == 17


def test_random_defense_is_independent_of_batch_size(project):
    defenses = [{"use": "chain", "of": [{"use": "gaussian-noise", "sigma": 0.02}, "resize-pad"]}]
    grid = {"defenses": defenses, "attacks": [{"use": "bim", "eps": 0.01, "steps": 2}]}
    small_batches, large_batches = (project.run(**grid, batch_size=n, out=str(n)) for n in (7, 64))
    assert small_batches["value"].tolist() == pytest.approx(large_batches["value"].tolist())
    assert 0 < get_value(small_batches, attack="bim") < get_value(small_batches, attack="none")


def test_transferred_input_is_computed_once_for_all_defenses(project):
    attacked_rows = []

    def record_rows(target, inputs, eps):
        attacked_rows.extend(inputs.sum((1, 2, 3)).tolist())
        return (inputs + eps * target.evaluate(inputs).gradient.sign()).clamp(0, 1)

    attacks = [{"use": record_rows, "eps": 0.05, "transfer": "undefended"}]
    defense = {"use": "bit-depth", "bits": 2}
    shared = project.run(attacks=attacks, defenses=["none", defense])
    assert len(attacked_rows) == len(set(attacked_rows)) >= 36
    expected = project.run(attacks=attacks, defenses=[defense])
    assert list(select_rows(shared, defense="bit-depth")["value"]) == list(expected["value"])
