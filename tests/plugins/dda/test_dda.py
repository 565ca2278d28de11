import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from harness import BadInput, cache_folder, magnitude
from harness_dda.bank import Bank
from harness_dda.transform import DeltaAugment
from support.helpers import get_value

GRID = {"datasets": ["digits"], "models": ["small-cnn"], "train": {"epochs": 1, "limit": 256}}
UPSTREAM = {"dataset": {"use": "arrays", "path": "data.npz"}, "model": "nets.py:linear"}


def load_cached_banks():
    return [Bank.load(path) for path in cache_folder("trained").glob("*/bank.safetensors")]


def create_sign_bank(*shape):
    return Bank(0.1 * torch.randn(shape).sign(), "linf", 0.1)


def test_bank_is_generated_once_without_early_stopping(project):
    dda = {"use": "dda", "upstream": UPSTREAM, "attack": "bim", "eps": 0.1, "share": [0.5, 1]}
    project.run(**GRID, seeds=[0, 1], defenses=[dda])
    [bank] = load_cached_banks()
    # Early stopping, or skipping misclassified clean samples, would leave norms below eps.
    assert bank.perturbations.shape == (40, 3, 4, 4)
    assert magnitude(bank.perturbations, "linf").flatten() == pytest.approx([0.1] * 40, abs=1e-6)


def test_an_fgsm_bank_holds_the_upstream_models_gradient_signs(project):
    project.run(**GRID, defenses=[{"use": "dda", "upstream": UPSTREAM, "eps": "8/255"}])
    errors = project.model(project.inputs).softmax(1) - torch.eye(3)[project.labels]
    expected = 8 / 255 * (errors @ project.model[1].weight).sign().view(40, 3, 4, 4)
    torch.testing.assert_close(load_cached_banks()[0].perturbations, expected)


def test_changed_upstream_images_make_a_new_bank_and_model(project):
    grid = GRID | {"defenses": [{"use": "dda", "upstream": UPSTREAM, "attack": "fgsm"}]}
    project.run(**grid)
    assert project.run(**grid, dry_run=True)["status"].item() == "done"
    project.save_data(images=255 - project.images)
    assert project.run(**grid, dry_run=True)["reason"].item() == "the model has to be trained"


def test_a_saved_bank_trains_the_same_model(project):
    grid = GRID | {"defenses": [{"use": "dda", "upstream": UPSTREAM}]}
    project.write("grid.yaml", json.dumps(grid))
    first = project.run(**grid)
    assert project.run_cli("export", "grid.yaml", "--out", ".").exit_code == 0
    saved = {"use": "dda", "bank": "digits_small-cnn_dda_seed0.bank.safetensors"}
    assert get_value(project.run(**GRID, defenses=[saved])) == get_value(first)
    first_weights, second_weights = cache_folder("trained").glob("*/weights.safetensors")
    assert first_weights.read_bytes() == second_weights.read_bytes()


def test_upstream_model_attacks_its_train_split_or_labels_other_images(project):
    project.save_data("unlabeled.npz", images=np.zeros((5, 8, 8), "uint8") + 99, labels=[700] * 5)
    upstream = {
        "dataset": {"use": "digits", "limit": 30},
        "model": "small-cnn",
        "defense": "standard",
    }
    unlabeled_upstream = upstream | {"images": {"use": "arrays", "path": "unlabeled.npz"}}
    defenses = [
        {"use": "dda", "upstream": u, "label": n}
        for n, u in enumerate([upstream, unlabeled_upstream])
    ]
    rows = project.run(**GRID, defenses=["standard", *defenses])
    assert sorted(len(bank.perturbations) for bank in load_cached_banks()) == [5, 30]
    assert len(list(cache_folder("trained").glob("*/weights.safetensors"))) == 3
    assert not rows["flags"].str.contains("seen-in-training").any()


def test_a_bank_made_of_test_images_is_flagged(project):
    project.save_data("train.npz", images=255 - project.images)
    datasets = [{"use": "arrays", "path": "data.npz", "train_path": "train.npz"}]
    rows = project.run(
        datasets=datasets, defenses=["standard", {"use": "dda", "upstream": UPSTREAM}]
    )
    assert rows["flags"].tolist() == ["", "seen-in-training"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give either a saved 'bank', or the 'upstream'"),
        ({"bank": "missing.safetensors"}, "no such bank file"),
        ({"bank": "data.npz"}, "truncated, damaged or not a safetensors"),
        ({"bank": "bank.safetensors", "eps": 0.1}, "already fixes the attack and eps"),
        ({"upstream": "resnet18"}, "a mapping with at least a 'dataset' and a 'model'"),
        ({"upstream": UPSTREAM | {"modle": 1}}, "did you mean 'model'"),
        ({"upstream": UPSTREAM | {"model": "small-cnn"}}, "nothing would train the model"),
    ],
)
def test_invalid_entries_are_rejected_before_training(project, options, message):
    create_sign_bank(1, 3, 4, 4).save("bank.safetensors")
    with pytest.raises(BadInput, match=message):
        project.run(**GRID, defenses=[{"use": "dda"} | options], dry_run=True)


def test_crop_samples_every_position_of_the_bank():
    bank = Bank(torch.rand(2, 3, 4, 5) / 10, "linf", 0.1)
    actual = DeltaAugment(bank, share=1)(torch.zeros(300, 3, 3, 3))
    crops = [bank.perturbations[..., y : y + 3, x : x + 3] for y in range(2) for x in range(3)]
    assert actual.unique(dim=0).equal(torch.cat(crops).unique(dim=0))


@given(
    st.sampled_from(["linf", "l2"]),
    st.sampled_from(["crop", "resize"]),
    st.sampled_from([(3,), (1,), (4, 3), (4, 2, 3)]),
    st.tuples(st.integers(2, 20), st.integers(2, 20)),
)
def test_each_view_gets_a_perturbation_of_the_banks_norm(norm, fit, batch_shape, size):
    raw = create_sign_bank(5, 3, 8, 8).perturbations
    bank = Bank(raw * 0.1 / magnitude(raw, norm), norm, 0.1)
    images = torch.full((*batch_shape, *size), 0.5)
    sizes = magnitude(DeltaAugment(bank, share=1, fit=fit)(images) - images, norm)
    assert (sizes <= 0.1001).all()
    assert batch_shape == (1,) or (sizes >= 0.0999).all()


def test_share_is_the_perturbed_fraction_and_the_result_is_clipped():
    actual = DeltaAugment(create_sign_bank(5, 3, 8, 8), share=0.25)(torch.ones(2000, 3, 4, 4))
    assert (actual != 1).flatten(1).any(1).float().mean() == pytest.approx(0.25, abs=0.03)
    assert actual.max() == 1


def test_delta_augment_composes_with_torchvision_transforms(tmp_path):
    Bank(torch.full((1, 3, 8, 8), 8 / 255), "linf", 8 / 255).save(tmp_path / "bank.safetensors")
    augment = DeltaAugment(tmp_path / "bank.safetensors", share=1)
    image = Image.new("RGB", (6, 4), "#646464")
    assert (np.asarray(augment(image)) == 108).all()
    assert (v2.Compose([v2.ToImage(), augment])(image) == 108).all()
    scaled = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    assert v2.Compose([*scaled, augment])(image).mean() == pytest.approx(108 / 255)
    with pytest.raises(BadInput, match="before Normalize"):
        v2.Compose([*scaled, v2.Normalize([0.5] * 3, [0.1] * 3), augment])(image)
