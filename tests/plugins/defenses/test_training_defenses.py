import pytest
import torch
from scipy import stats
from torch import nn
from torchvision.transforms import v2

from harness import Attack, BadInput, Batch, Target
from harness_attacks.pgd import fgsm
from harness_classification.augmentations import flip, shift
from harness_classification.task import classification
from harness_defenses.adversarial_training import adversarial_training, trades
from harness_defenses.augmentation import augment_in_groups
from support.helpers import get_value, select_rows

DIGITS = {"datasets": ["digits"], "models": ["small-cnn"]}
FAST_PGD = {"use": "pgd", "steps": 3, "relative_step_size": 0.5}


def test_adversarial_training_and_trades_are_more_robust_than_standard(project):
    robust = [
        {"use": n, "attack": FAST_PGD, "eps": 0.15} for n in ("adversarial-training", "trades")
    ]
    rows = project.run(
        datasets=[{"use": "digits", "limit": 200}],
        models=["small-cnn"],
        train={"epochs": 12, "batch_size": 64, "lr": 5e-3, "schedule": "cosine"},
        defenses=["standard", *robust],
        attacks=[{"use": "apgd", "eps": 0.15}],
    )
    baseline = get_value(rows, defense="standard", attack="apgd")
    for name in ("adversarial-training", "trades"):
        assert get_value(rows, defense=name, attack="none") > 0.85
        assert get_value(rows, defense=name, attack="apgd") > baseline + 0.08


@pytest.mark.parametrize(
    "defense",
    [
        "randaugment",
        "autoaugment",
        "dda-noise",
        {"use": "standard", "train": {"augment": "Shift"}},
        {"use": "adversarial-training", "attack": {"use": "deepfool", "steps": 1}},
        {"use": "adversarial-training", "attack": {"use": "square", "queries": 2}},
        {"use": "adversarial-training", "attack": {"use": "foolbox", "name": "FGSM"}},
        {
            "use": "chain",
            "of": ["gaussian-noise", {"use": "adversarial-training", "attack": "fgsm"}],
        },
    ],
    ids=str,
)
def test_each_training_defense_learns_the_digits(project, defense):
    train = {"epochs": 4, "batch_size": 64, "lr": 0.01, "limit": 640}
    assert get_value(project.run(**DIGITS, train=train, defenses=[defense])) > 0.4


class FakeTraining:
    """A `Training` whose `fit` returns the loss function instead of training."""

    task = classification()

    def fit(self, model, loss):
        return loss

    def target(self, model, batch):
        return Target.of(self.task, model, batch.truth, batch.ids)

    def task_loss(self, model, batch):
        return self.task.loss(model(batch.inputs), batch.truth)


def create_attack(function):
    return Attack("linf", 0.1, "", function, False)


@pytest.fixture
def batch():
    return Batch(
        list(range(6)), list("abcdef"), torch.rand(6, 1, 2, 2) / 2 + 0.2, torch.arange(6) % 2
    )


def test_clean_share_of_one_half_matches_dda_equation_3(batch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    attack = create_attack(lambda *arguments: fgsm(*arguments, norm="linf"))
    actual = adversarial_training(model, FakeTraining(), attack=attack, clean_share=0.5)(
        model, batch
    )
    weight = model[1].weight.detach()
    adversarial = batch.inputs + 0.1 * (weight[1 - batch.truth] - weight[batch.truth]).sign().view(
        6, 1, 2, 2
    )
    logits = model(torch.cat([batch.inputs, adversarial]))
    torch.testing.assert_close(actual.mean(), nn.CrossEntropyLoss()(logits, batch.truth.repeat(2)))


def test_trades_loss_is_cross_entropy_plus_weighted_kl(batch):
    model, attack_losses = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), []

    def add_eps(target, inputs, eps):
        attack_losses.append(target.loss(inputs + eps))
        return inputs + eps

    actual = trades(model, FakeTraining(), attack=create_attack(add_eps), beta=3)(model, batch)
    clean, perturbed = model(batch.inputs).softmax(1), model(batch.inputs + 0.1).softmax(1)
    divergence = (clean * (clean / perturbed).log()).sum(1)
    torch.testing.assert_close(attack_losses[0], divergence)
    torch.testing.assert_close(actual, 3 * divergence - clean[range(6), batch.truth].log())


def test_training_attack_keeps_batch_norm_statistics_and_is_validated(batch):
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(4), nn.Linear(4, 2))
    attack = create_attack(lambda *arguments: fgsm(*arguments, norm="linf"))
    adversarial_training(model, FakeTraining(), attack=attack)(model, batch)
    assert (model[1].num_batches_tracked, model.training) == (1, True)
    invalid_attack = create_attack(lambda target, inputs, eps: inputs + 2 * eps)
    with pytest.raises(Exception, match="exceeds eps"):
        adversarial_training(model, FakeTraining(), attack=invalid_attack)(model, batch)


def test_attack_and_eps_lists_are_swept(project):
    entry = {"use": "adversarial-training", "label": "at", "attack": ["fgsm", "pgd"]}
    cells = project.run(**DIGITS, defenses=[entry | {"eps": ["2/255", 0.1]}], dry_run=True)
    assert cells["defense"].tolist() == [
        f"at(attack={attack}, eps={eps})" for attack in ("fgsm", "pgd") for eps in ("2/255", 0.1)
    ]


def test_training_eps_and_norm_are_part_of_the_cache_key(project):
    grid = DIGITS | {"train": {"epochs": 1, "limit": 64}}
    entry = {"use": "adversarial-training", "attack": "fgsm"}
    project.run(**grid, defenses=[entry])
    variants = [{"eps": "8/255"}, {"attack": {"use": "FGSM", "eps": 8 / 255}}, {"norm": "l2"}]
    defenses = [entry | change | {"label": n} for n, change in enumerate(variants)]
    cells = project.run(**grid, defenses=defenses, dry_run=True)
    assert cells["status"].tolist() == ["done", "done", "to run"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "did you mean 8/255"),
        ({"attack": "pdg"}, "did you mean 'pgd'"),
        ({"attack": []}, "each attack is a name"),
        ({"attack": {"use": "pgd", "step": 3}}, "did you mean 'steps'"),
        ({"attack": {"use": "pgd", "step_size": 2}}, "did you mean 2/255"),
        ({"attack": {"use": "pgd", "goal": "next"}}, "takes no 'goal'"),
        ({"attack": {"use": "pgd", "eps": 0.1}, "eps": 0.2}, "given twice"),
        ({"train": {"augment": "flop"}}, "did you mean 'flip'"),
    ],
)
def test_invalid_entries_are_rejected_before_training(project, options, message):
    with pytest.raises(BadInput, match=message):
        project.run(**DIGITS, defenses=[{"use": "adversarial-training"} | options], dry_run=True)


@pytest.mark.parametrize(
    ("policies", "reference"),
    [([v2.RandAugment(1)] * 2, v2.RandAugment()), ([v2.AutoAugment()], v2.AutoAugment())],
)
def test_grouped_augmentation_has_torchvisions_distribution(policies, reference):
    image = torch.randint(30, 200, (3, 16, 16), dtype=torch.uint8)
    batches = [augment_in_groups(image.expand(128, -1, -1, -1) / 255, policies) for _ in range(10)]
    grouped = torch.cat([batch[::2] for batch in batches])
    per_image = torch.stack([reference(image) for _ in range(640)]) / 255
    changes = [(actual - image / 255).abs().mean((1, 2, 3)) for actual in (grouped, per_image)]
    assert stats.ks_2samp(*changes).statistic < 0.1
    assert len(batches[0].unique(dim=0)) > 15


def test_flip_and_shift_are_sampled_per_image():
    image = torch.rand(1, 3, 8, 8)
    batch = Batch([], [], image.expand(300, -1, -1, -1), None)
    assert flip(batch).inputs.unique(dim=0).equal(torch.cat([image, image.flip(3)]).unique(dim=0))
    padded = nn.functional.pad(image, [1] * 4)
    crops = torch.cat([padded[..., y : y + 8, x : x + 8] for y in range(3) for x in range(3)])
    assert shift(batch).inputs.unique(dim=0).equal(crops.unique(dim=0))


def test_a_training_failure_names_its_cause(project):
    rows = project.run(**DIGITS, train={"lr": 1e30, "optimizer": "sgd"}, defenses=["standard"])
    assert "try a lower lr" in select_rows(rows, status="failed")["error"].item()
