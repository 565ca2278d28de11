"""Checkpoints, datasets and adapted models beside plain PyTorch, as ratios of CPU time."""

import time
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from harness import Dataset, Model, Sample, Split
from harness.checkpoints.loading import apply_checkpoint, read_checkpoint
from harness.data.conversion import to_dataset
from harness.data.subset import select_subset
from harness.models.adapters import BackwardAdapter
from harness.models.modes import freeze_model
from harness.models.wrappers import FunctionModule
from harness_classification.datasets.image_folder import image_folder
from harness_classification.models.onnx.component import onnx_model

NETWORKS = {"small": ("test_resnet", 32), "large": ("resnet18", 224)}
SAMPLE_COUNTS = {"small": 100, "large": 5000}
pytestmark = pytest.mark.parametrize("size", NETWORKS)


def compare_cpu_time(ours, baseline, max_ratio):
    seconds = np.zeros((3, 2))
    for index in np.ndindex(seconds.shape):
        start_time = time.process_time()
        (ours, baseline)[index[1]]()
        seconds[index] = time.process_time() - start_time
    actual, reference = seconds.min(0)
    print(f"{1000 * actual:.1f} ms, {actual / reference:.2f} times the baseline")
    assert actual <= max_ratio * reference


def create_network(size):
    name, side = NETWORKS[size]
    return freeze_model(timm.create_model(name)), torch.rand(4, 3, side, side, requires_grad=True)


def read_samples(dataset):
    return list(select_subset(dataset.test, "").read_batches(100, torch.device("cpu")))


def test_prefixed_checkpoint_against_torch_load(tmp_path, size):
    network, path = create_network(size)[0], tmp_path / "weights.pt"
    torch.save({"state_dict": network.state_dict(prefix="model.module.")}, path)

    def load_with_torch():
        state = torch.load(path)["state_dict"]
        network.load_state_dict({k.removeprefix("model.module."): v for k, v in state.items()})

    compare_cpu_time(
        lambda: apply_checkpoint(Model(network), read_checkpoint(path), path), load_with_torch, 3
    )


def test_checkpointed_gradient_against_backward(size):
    network, inputs = create_network(size)
    model = FunctionModule(lambda x: checkpoint(network, x, use_reentrant=True))
    adapter = BackwardAdapter(model, unfreezes_weights=False)
    compare_cpu_time(
        lambda: torch.autograd.grad(adapter(inputs).sum(), inputs),
        lambda: model(inputs).sum().backward(),
        1.5,
    )


def test_onnx_gradient_against_the_original_network(tmp_path, size):
    (network, inputs), path = create_network(size), Path(tmp_path, "net.onnx")
    torch.onnx.export(network, (inputs,), path, dynamo=False)
    dataset = Dataset("classification", Split(["0"], lambda _: Sample(inputs[0], 0)))
    converted = onnx_model(dataset, path=path).network
    compare_cpu_time(*(lambda m=m: m(inputs).sum().backward() for m in (converted, network)), 1.5)


def test_loader_against_iterating_it(size):
    count = SAMPLE_COUNTS[size]
    loader = data.DataLoader(
        data.TensorDataset(torch.rand(count, 3, 32, 32), torch.arange(count) % 10), 100
    )
    compare_cpu_time(
        lambda: read_samples(to_dataset(loader, "classification")), lambda: list(loader), 8
    )


def test_label_file_against_torchvisions_sorted_directory(tmp_path, size):
    (directory := tmp_path / "cat").mkdir()
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="uint8"))
    names = [f"{index}.png" for index in range(SAMPLE_COUNTS[size])]
    for name in names:
        image.save(directory / name)
    (labels := tmp_path / "labels.txt").write_text("\n".join(f"{name} cat" for name in names))

    def read_with_torchvision():
        transform = torchvision.transforms.ToTensor()
        return list(data.DataLoader(torchvision.datasets.ImageFolder(tmp_path, transform), 100))

    compare_cpu_time(
        lambda: read_samples(image_folder(root=directory, labels=labels)),
        read_with_torchvision,
        1.5,
    )
