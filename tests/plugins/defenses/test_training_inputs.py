"""The inputs that each training defense passes to the model's optimization steps."""

import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close
from torchvision.transforms import v2

from harness import magnitude
from harness_dda.bank import Bank

_generator = torch.Generator().manual_seed(0)
PIXELS = torch.randint(64, 192, (3, 8, 8), dtype=torch.uint8, generator=_generator)
IMAGE = PIXELS / 255
GRADIENT_SIGN = torch.randn(3, 8, 8, generator=_generator).sign()
BATCH_SIZE = 4


@pytest.fixture
def record_inputs(project):
    """Return a function that trains on `count` copies of `IMAGE` and returns the model's inputs."""
    batches = []

    class RecordingModel(nn.Module):
        """Linear, with a loss gradient along `GRADIENT_SIGN` and a robustness radius of 0.52."""

        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(0.01))

        def forward(self, images):
            if self.training and len(images) >= BATCH_SIZE:  # excludes attack and probe passes
                batches.append(images.detach().clone())
            logit = self.scale * ((images - IMAGE) * GRADIENT_SIGN).sum((1, 2, 3)) - 1
            return nn.functional.pad(logit[:, None], (1, 0))

    def record_inputs(defense, count=64):
        project.save_data("train.npz", images=PIXELS.expand(count, -1, -1, -1), labels=[0] * count)
        project.save_data(images=255 - PIXELS[None], labels=[0])
        rows = project.run(
            datasets=[{"use": "arrays", "path": "data.npz", "train_path": "train.npz"}],
            models=[RecordingModel()],
            train={"epochs": 1, "batch_size": BATCH_SIZE, "lr": 1e-6, "precision": "float32"},
            defenses=[defense],
        )
        assert rows["status"].tolist() == ["ok"], rows["error"].tolist()
        assert len(batches) == count // BATCH_SIZE
        return torch.cat(batches)

    return record_inputs


def assert_all_close(actual, expected):
    assert_close(actual, torch.as_tensor(expected).expand_as(actual))


def test_standard_trains_on_clean_images(record_inputs):
    assert_all_close(record_inputs("standard"), IMAGE)


def test_standard_applies_the_recipes_augmentation(record_inputs):
    inputs = record_inputs({"use": "standard", "train": {"augment": "shift"}}, count=128)
    padded = nn.functional.pad(IMAGE, [1] * 4)
    crops = torch.stack([padded[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)])
    assert_close(inputs.unique(dim=0), crops.unique(dim=0))


@pytest.mark.parametrize(
    ("defense", "reference"),
    [
        ("randaugment", v2.RandAugment()),
        ({"use": "randaugment", "operations": 1, "magnitude": 25}, v2.RandAugment(1, 25)),
        ("autoaugment", v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)),
        ({"use": "autoaugment", "policy": "svhn"}, v2.AutoAugment(v2.AutoAugmentPolicy.SVHN)),
    ],
)
def test_augmented_inputs_have_torchvisions_distribution(record_inputs, defense, reference):
    actual = record_inputs(defense, count=640)
    expected = torch.stack([reference(PIXELS) for _ in range(640)]) / 255
    distances = [(255 * (x - IMAGE)).round().abs().sum((1, 2, 3)) for x in (actual, expected)]
    assert stats.ks_2samp(*distances).statistic < 0.1


@pytest.mark.parametrize(
    ("options", "norm", "eps"),
    [({"eps": 0.1}, "linf", 0.1), ({"norm": "l2"}, "l2", 0.5)],
)
def test_dda_noise_adds_independent_random_signs_of_norm_eps(record_inputs, options, norm, eps):
    deltas = record_inputs({"use": "dda-noise", "share": 1} | options) - IMAGE
    assert_all_close(magnitude(deltas, norm), eps)
    assert_all_close(deltas.abs(), deltas.max())
    assert len(deltas.sign().unique(dim=0)) == len(deltas)
    assert abs(deltas.sign().mean()) < 0.05


def test_dda_noise_defaults_to_eps_0_3_on_half_of_the_images(record_inputs):
    sizes = magnitude(record_inputs("dda-noise", count=400) - IMAGE, "linf")
    assert_all_close(sizes[sizes > 1e-6], 0.3)
    assert (sizes > 1e-6).float().mean() == pytest.approx(0.5, abs=0.08)


def test_dda_adds_the_perturbations_of_its_bank(record_inputs):
    signs = torch.randn(4, 3, 8, 8).sign()
    Bank(0.1 * signs, "linf", 0.1).save("bank.safetensors")
    deltas = record_inputs({"use": "dda", "bank": "bank.safetensors", "share": 1}) - IMAGE
    assert_all_close(deltas.abs(), 0.1)
    assert_close(deltas.sign().unique(dim=0), signs.unique(dim=0))


@pytest.mark.parametrize("defense", [{"use": "dda-noise"}, {"use": "dda", "bank": "a.safetensors"}])
def test_share_is_the_fraction_of_perturbed_images(record_inputs, defense):
    Bank(0.1 * GRADIENT_SIGN[None], "linf", 0.1).save("a.safetensors")
    deltas = record_inputs(defense | {"share": 0.25}, count=400) - IMAGE
    assert (magnitude(deltas, "linf") > 1e-6).float().mean() == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attack": "fgsm", "eps": 0.1},
        {"attack": {"use": "deepfool", "steps": 1}},
        {"attack": {"use": "foolbox", "name": "FGSM"}},
    ],
    ids=str,
)
def test_adversarial_training_uses_the_worst_case_input(record_inputs, options):
    inputs = record_inputs({"use": "adversarial-training"} | options)
    assert_all_close(inputs, IMAGE + options.get("eps", 8 / 255) * GRADIENT_SIGN)


def test_adversarial_training_uses_the_output_of_a_query_attack(record_inputs):
    defense = {"use": "adversarial-training", "attack": {"use": "square", "queries": 10}}
    deltas = record_inputs(defense) - IMAGE
    assert_all_close(deltas.abs(), 8 / 255)
    assert (deltas.sign() * GRADIENT_SIGN).mean() > 0.03


@pytest.mark.parametrize(
    "defense", [{"use": "trades"}, {"use": "adversarial-training", "clean_share": 0.5}], ids=str
)
def test_each_batch_has_both_clean_and_adversarial_inputs(record_inputs, defense):
    clean, adversarial = record_inputs(defense).unflatten(0, (-1, 2, BATCH_SIZE)).unbind(1)
    assert_all_close(clean, IMAGE)
    # The KL divergence of TRADES has a maximum on each side of the clean input.
    projections = ((adversarial - IMAGE) * GRADIENT_SIGN).mean((2, 3, 4))
    assert_all_close(projections.abs(), 8 / 255)
    assert (projections < 0).any() == (defense["use"] == "trades")


def test_chain_trains_through_the_preceding_input_defense(record_inputs):
    defenses = ["gaussian-noise", {"use": "adversarial-training", "attack": "fgsm", "eps": 0.1}]
    noise = record_inputs({"use": "chain", "of": defenses}) - (IMAGE + 0.1 * GRADIENT_SIGN)
    assert noise.std() == pytest.approx(0.05, rel=0.05)
    assert abs((noise * GRADIENT_SIGN).mean()) < 0.005
