"""The bound certifiers and `ibp-training` in a grid."""

import pytest
import torch
from torch import nn

from harness.config.yaml_loader import read_yaml_file
from support.helpers import get_value, select_rows
from support.project import ROOT


class Composed(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images):
        return self.after(self.model(self.before(images)))


def test_each_certifier_gives_the_exact_accuracy_of_a_linear_model(project):
    budgets = {"linf": [0.01, 0.03], "l2": [0.06, 0.15]}
    certifiers = [{"use": name, "eps": budgets} for name in ("ibp", "crown", "alpha-crown")]
    model = Composed(project.model, after=nn.Softmax(1))
    rows = project.run(models=[model], certifiers=certifiers).query("eps > 0")
    assert len(rows) == 16 and rows["value"].nunique() >= 3
    for row in rows.itertuples():
        assert row.value == project.compute_exact_accuracy(row.norm, row.eps)


def branch_on_data(images):
    return images if images.sum() > 0 else -images


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"before": nn.Tanh()}, "does not support aten.tanh in Tanh 'before'"),
        ({"before": lambda x: x * x}, "aten.mul with an operand that depends on the input"),
        ({"before": lambda x: x.half().float()}, "to torch.float16"),
        ({"before": lambda x: x + 1e-9 * torch.rand(1)}, "aten.rand"),
        ({"before": branch_on_data}, "torch.export cannot trace the model"),
        ({"after": lambda y: y * (1 + torch.compiler.is_exporting())}, "differs from the model's"),
    ],
)
def test_an_unsupported_model_skips_the_cell_with_the_cause(project, parts, reason):
    rows = project.run(
        models=[Composed(project.model, **parts)], certifiers=[{"use": "crown", "eps": 0.01}]
    )
    assert rows[["attack", "status"]].to_numpy().tolist() == [["none", "ok"]]
    report = (project.output_directory / "report.md").read_text().replace("\\", "")
    assert reason in report.partition("## Skipped")[2]


def test_a_model_that_loses_precision_is_not_certified(project):
    """Adding 2**18 rounds pixels to 1/32, so a change of 0.02 can flip them by more than that."""
    model = Composed(project.model, before=lambda x: x + 2**18 - 2**18)
    budget = {"eps": 0.02}
    rows = project.run(
        models=[model], attacks=[{"use": "fgsm"} | budget], certifiers=[{"use": "ibp"} | budget]
    )
    assert set(rows["status"]) == {"ok"}
    assert not select_rows(rows, attack="certified")["value"].any()


def test_a_large_model_is_skipped(project):
    model = Composed(project.model, before=nn.ReLU())
    project.run(models=[model], certifiers=[{"use": "crown", "eps": 0.01, "max_relus": 47}])
    assert "has 48 ReLUs" in (project.output_directory / "report.md").read_text()


def test_ibp_training_makes_a_model_certifiable(project):
    rows = project.run(
        datasets=[{"use": "digits", "limit": 100}],
        models=[{"use": "small-cnn", "width": 8, "hidden": 32}],
        train={"epochs": 8, "batch_size": 64, "lr": 1e-2},
        defenses=["standard", {"use": "ibp-training", "eps": 0.05}],
        certifiers=[{"use": "ibp", "eps": 0.05}],
    )
    assert get_value(rows, defense="standard", attack="certified") < 0.2
    assert get_value(rows, defense="ibp-training", attack="certified") > 0.5


def test_ibp_training_follows_the_statistics_of_batch_norm(project):
    def create_network():
        layers = nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(72, 10))

    rows = project.run(
        datasets=[{"use": "digits", "limit": 100}],
        models=[create_network],
        train={"epochs": 6, "batch_size": 64, "lr": 2e-2},
        defenses=[{"use": "ibp-training", "eps": 0.1}],
        certifiers=[{"use": "ibp", "eps": 0.1}],
    )
    assert get_value(rows, attack="certified") > 0.5


def test_bounds_on_the_competition_network(project, data_directory):
    """Of the first 12 images, an attack breaks all that `alpha-crown` leaves."""
    model = dict(read_yaml_file(ROOT / "benchmarks/grids/certified.yaml")["models"][0])
    del model["only"]
    rows = project.run(
        datasets=[
            {"use": "arrays", "path": data_directory / "cifar10_verified200.npz", "limit": 12}
        ],
        models=[model | {"weights": data_directory / "weights/cifar_cnn_a_adv.model"}],
        attacks=[{"use": "apgd", "eps": "2/255"}],
        certifiers=[{"use": name, "eps": "2/255"} for name in ("crown", "alpha-crown")],
    )
    values = rows.set_index("attack")["value"]
    assert 0 < values["crown"] < values["alpha-crown"] == values["worst-case"]
