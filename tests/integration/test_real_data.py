"""Published results, on real images and weights."""

import numpy as np
import pandas as pd
import pytest

import harness
from harness.storage.store import Store
from support.helpers import get_value, select_rows
from support.skip_policy import SLOW


def list_cifar10(data, **options):
    return [{"use": "cifar10", "root": data / "cifar10", **options}]


def list_resnet20(data):
    return [{"use": "cifar-resnet", "weights": data / "weights" / "resnet20-12fca82f.th"}]


def list_robust_cnn(data):
    normalize = {"mean": np.array([125.3, 123.0, 113.9]), "std": np.array([63.0, 62.1, 66.7])}
    scaled = {name: (values / 255).tolist() for name, values in normalize.items()}
    weights = data / "weights" / "cifar_cnn_a_adv.model"
    return [{"use": "small-cnn", "weights": weights, "normalize": scaled}]


@SLOW
def test_resnet20_on_cifar10(project, data_directory):
    [row] = project.run(
        datasets=list_cifar10(data_directory), models=list_resnet20(data_directory)
    ).itertuples()
    assert (row.value, row.n) == (0.9173, 10_000)


@pytest.mark.parametrize(
    "model",
    ["resnet18", pytest.param({"use": "timm", "name": "timm/resnet18.a1_in1k"}, marks=SLOW)],
)
def test_pretrained_resnet18_on_imagenet(project, data_directory, model):
    datasets = [{"use": "imagenet", "root": data_directory / "imagenet"}]
    assert project.run(datasets=datasets, models=[model])["value"].tolist() == [0.8]


def test_pgd_stays_above_the_certified_bound_and_matches_foolbox(project, data_directory):
    rows = project.run(
        datasets=[{"use": "arrays", "path": data_directory / "cifar10_verified200.npz"}],
        models=list_robust_cnn(data_directory),
        attacks=[{"use": "pgd", "eps": 2 / 255}],
    )
    assert get_value(rows, attack="none") == 0.7
    assert 0.485 <= get_value(rows, attack="pgd") <= 0.535


def read_success_indicators(directory):
    store = Store(directory)
    [variant] = store.read_manifest()["subjects"]
    cells = pd.DataFrame(store.read_summary(variant["summary"])["cells"])
    return np.concatenate([store.read_records(key)["fooled"] for key in cells["key"]])


def test_success_indicators_agree_between_batch_sizes(project, data_directory):
    eps = {"linf": [2 / 255, 8 / 255], "l2": [0.5]}
    attacks = [{"use": name, "eps": eps} for name in ("fgsm", "bim", "pgd", "deepfool")]
    for size in (1, 7, 256):
        grid = {
            "datasets": list_cifar10(data_directory, limit=36),
            "models": list_robust_cnn(data_directory),
            "attacks": attacks,
        }
        harness.run(grid, out=str(size), batch_size=size, quiet=True)
    size_1, size_7, size_256 = (
        read_success_indicators(project.directory / name) for name in ("1", "7", "256")
    )
    assert len(size_1) > 400
    assert size_1.tolist() == size_7.tolist() == size_256.tolist()


def test_deterministic_attacks_give_foolboxs_accuracy_on_resnet20(project, data_directory):
    pytest.importorskip("foolbox")
    pairs = {"fgsm": "FGSM", "bim": "LinfBasicIterativeAttack"}
    eps = [0.001, 0.003]
    attacks = [{"use": name, "eps": eps} for name in pairs]
    attacks += [
        {"use": "foolbox", "name": name, "label": name, "eps": eps} for name in pairs.values()
    ]
    rows = project.run(
        datasets=list_cifar10(data_directory, limit=24),
        models=list_resnet20(data_directory),
        attacks=attacks,
    )
    for builtin_name, foolbox_name in pairs.items():
        assert (
            select_rows(rows, attack=builtin_name)["value"].tolist()
            == select_rows(rows, attack=foolbox_name)["value"].tolist()
        )


def test_auto_is_within_the_published_bounds_and_raises_no_flag(project, data_directory):
    rows = project.run(
        datasets=[{"use": "arrays", "path": data_directory / "cifar10_verified200.npz"}],
        models=list_robust_cnn(data_directory),
        attacks=[{"use": name, "eps": 2 / 255} for name in ("fgsm", "pgd", "auto")],
    )
    assert 0.485 <= get_value(rows, attack="auto") <= 0.5
    assert set(rows["flags"]) == {""}
