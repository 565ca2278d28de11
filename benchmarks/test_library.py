"""`run_attack` and `save_inputs` against their baselines, in CPU seconds on one thread."""

import itertools
import statistics
import time
from functools import partial

import numpy as np
import pytest
import torch
import torchattacks
import torchvision
from torch import nn
from torch.nn import functional as F

import harness
from harness_classification.datasets.cifar import cifar10
from harness_classification.models.small import cifar_resnet, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
EPS, STEP_SIZE = 8 / 255, 2 / 255
MODELS = {
    "small-cnn": lambda dataset: small_cnn(dataset, None).network,
    "ResNet-20": lambda dataset: cifar_resnet(dataset, None).network,
    "ResNet-18": lambda _: torchvision.models.resnet18(num_classes=10),
}


pytestmark = pytest.mark.usefixtures("use_one_thread")


def time_interleaved(functions, round_count, reduce=statistics.median):
    """The CPU seconds of each function, after one round to warm up."""

    def measure_seconds(function):
        start = time.process_time()
        function()
        return time.process_time() - start

    rounds = [list(map(measure_seconds, functions)) for _ in range(1 + round_count)]
    return [reduce(seconds) for seconds in zip(*rounds[1:], strict=True)]


@pytest.mark.parametrize(
    ("name", "batch_size", "round_count"),
    [("small-cnn", 128, 30), ("ResNet-20", 128, 2), ("ResNet-18", 128, 2)],
)
def test_adversarial_training_step(data_directory, compare_times, name, batch_size, round_count):
    """Both attacks take all 10 steps on every sample."""
    dataset = cifar10(root=data_directory / "cifar10")
    images, labels = zip(*map(dataset.test.read, range(batch_size)), strict=True)
    inputs, labels = torch.tensor(np.stack(images)) / 255, torch.tensor(labels)
    model = MODELS[name](dataset)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def run_step(attack):
        perturbed = attack(inputs, labels)
        optimizer.zero_grad()
        F.cross_entropy(model(perturbed), labels).backward()
        optimizer.step()

    def run_pgd(*batch):
        return harness.run_attack(model, *batch, "pgd", EPS, steps=10, step_size=STEP_SIZE).inputs

    attacks = run_pgd, torchattacks.PGD(model, EPS, STEP_SIZE, 10)
    ours, theirs = time_interleaved([partial(run_step, attack) for attack in attacks], round_count)
    compare_times(f"A PGD-10 training step, {name}", ours, "torchattacks", theirs)


@pytest.mark.parametrize("block_count", [0, 20])
def test_overhead_per_call(record_row, block_count):
    """Against the same three passes in plain PyTorch. A ResNet-18 has 20 batch norm layers."""
    blocks = ((nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Tanh()) for _ in range(block_count))
    model = nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(48, 10)).eval()
    inputs, labels = torch.rand(8, 3, 4, 4), torch.arange(8)

    def run_passes():
        leaf = inputs.clone().requires_grad_()
        [gradient] = torch.autograd.grad(F.cross_entropy(model(leaf), labels), leaf)
        with torch.no_grad():
            model(inputs), model((inputs + EPS * gradient.sign()).clamp(0, 1))

    run_fgsm = partial(harness.run_attack, model, inputs, labels, "fgsm")
    ours, plain = time_interleaved([run_fgsm, run_passes], 100, lambda s: np.quantile(s, [0, 0.5]))
    best, median = 1000 * (ours - plain)
    record_row(modules=len(list(model.modules())), best_ms=best, median_ms=median)
    assert best < 5


@pytest.mark.parametrize(
    ("dataset", "model", "limit"),
    [
        ("cifar10", "small-cnn", 100),
        ("cifar10", "small-cnn", 5000),
        ("kitti2015", "small-stereo", 4),
    ],
)
def test_saving_inputs(data_directory, record_row, tmp_path, dataset, model, limit):
    """The worst case: a one-step attack on a small network."""
    counter, scenes = itertools.count(), {"test_scenes": "1-4", "train_scenes": "5"}
    entry = {"use": dataset, "root": data_directory / dataset, "limit": limit, "pictures": False}

    def run_grid(saves_inputs):
        grid = {
            "datasets": [entry | scenes if dataset == "kitti2015" else entry],
            "models": [{"use": model, "train": {"epochs": 1, "limit": 2}}],
            "attacks": [{"use": "fgsm", "eps": EPS, "save_inputs": saves_inputs}],
        }
        harness.run(grid, out=tmp_path / str(next(counter)), quiet=True, debug=True)

    saved, unsaved = time_interleaved([partial(run_grid, True), partial(run_grid, False)], 2)
    megabytes = sum(path.stat().st_size for path in (tmp_path / "0").rglob("*.npz")) / 1e6
    record_row(dataset=dataset, limit=limit, megabytes=megabytes, saved=saved, unsaved=unsaved)
    assert saved < 2 * unsaved
